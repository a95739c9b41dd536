"""A hash of the code behind a registered name, so that a resume can tell that it has changed."""

import ast
import contextlib
import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def source_hash(value: Any, registering_file: str) -> str:
    """Hashes the files that register and define `value`, and the user's own modules that those import. The hash does
    not depend on where the files are. Installed libraries are left out, other than the package that registers."""
    waiting, contents = [Path(registering_file)], {}
    with contextlib.suppress(TypeError):  # An instance has no file.
        waiting += [file for file in [Path(inspect.getfile(value))] if not _is_installed(_root(file))]
    while waiting:
        if (file := waiting.pop().absolute()) not in contents and file.suffix == ".py" and file.is_file():
            contents[file] = file.read_bytes().replace(b"\r\n", b"\n")
            waiting += _imported_files(file, contents[file])
    texts = sorted(contents.values())
    with contextlib.suppress(OSError, TypeError):
        texts = texts or [inspect.getsource(value).encode()]  # As in a notebook.
    return hashlib.sha256(b"\0".join(texts)).hexdigest()[:16]


def _imported_files(file: Path, content: bytes) -> Iterator[Path]:
    """Each file that an import statement may mean. Nothing is imported."""
    root = _root(file)
    own_package = file.relative_to(root).parts[0]
    others = [folder for folder in map(Path, sys.path) if not _is_installed(folder)]
    for node in ast.walk(ast.parse(content)):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        prefix, level = (node.module or "", node.level) if isinstance(node, ast.ImportFrom) else ("", 0)
        for parts in (f"{prefix}.{alias.name}".strip(".").split(".") for alias in node.names):
            if level:
                folders = list(file.parents[level - 1 : level])
            else:
                folders = [] if parts[0] == "longstride" else [root] if parts[0] == own_package else others
            for path in (folder.joinpath(*parts[: count + 1]) for folder in folders for count in range(len(parts))):
                yield from (path.with_name(f"{path.name}.py"), path / "__init__.py")


def _root(file: Path) -> Path:
    """The folder that holds the file's top-level package."""
    return next(folder for folder in file.absolute().parents if not (folder / "__init__.py").exists())


def _is_installed(folder: Path) -> bool:
    return folder.is_relative_to(sysconfig.get_path("stdlib")) or any(folder.glob("*.dist-info"))
