"""Resolves the paths, globs and URLs that a user names to the list of files to read."""

import glob
import logging
import os
import posixpath
import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

from longstride.data.base.errors import FaultError, InputError, MissingPathError
from longstride.data.base.paths import split_glob, walk
from longstride.data.base.schema import is_url, resolve_location
from longstride.data.base.storage import open_location, stamp_of
from longstride.data.prepare.config import Format, InputConfig

log = logging.getLogger(__name__)

_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_EXTENSIONS: dict[Format, tuple[str, ...]] = {
    "jsonl": (".jsonl", ".ndjson", ".json"),
    "csv": (".csv",),
    "tsv": (".tsv", ".tab"),
    "parquet": (".parquet", ".pq"),
    "arrow": (".arrow", ".feather"),
    "array_record": (".array_record", ".arrayrecord"),
    "warc": (".warc", ".wet"),
    "text": (".txt", ".text", ".md", ".rst"),
    "html": (".html", ".htm", ".xhtml"),
}
_KNOWN = ", ".join(extension for extensions in _EXTENSIONS.values() for extension in extensions)
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+$")
_DESCRIPTION = re.compile(
    r"(dataset_\w+|state|index|manifest|_?metadata|stats|croissant|config|tokenizer\w*|special_tokens_map)\.json"
    r"|dataset_statistics\.txt|cache-[0-9a-f]{8,}\w*\.arrow"
)
_CARD = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog|data\w*card|\w+sums)([._-]\w+)?\.(md|rst|txt)"
)
_MAX_DEPTH = 100
Info = dict[str, Any]


class InputFile(NamedTuple):
    location: str
    name: str
    """Its path from the folder that holds all the inputs, which stays the same when they are moved."""
    source: str
    format: Format
    size: int
    stamp: str
    """Changes when the file does."""
    modified: str = ""
    """A sign of change for stores that report neither an ETag nor an mtime."""


class InputListing(NamedTuple):
    files: list[InputFile]
    ignored: list[str]


def list_inputs(
    inputs: Sequence[str], config: InputConfig, own: Sequence[Path] = (), is_data: Callable[[InputFile], bool] = bool
) -> InputListing:
    """Lists the inputs in the order given, and a folder's files in path order. Paths in `own` are skipped.

    A CSV or TSV file among files of other formats is skipped too, unless `is_data` accepts it.
    """
    roots = [root for given in inputs for root in _expand(given, config, own)]
    top = posixpath.commonpath(["/" + posixpath.dirname(info["name"]).lstrip("/") for _, info in roots])
    files: dict[str, InputFile] = {}
    ignored, found = [], []
    for filesystem, root in roots:
        is_folder = root["type"] == "directory"
        base = _printable(posixpath.basename(root["name"]))
        entries = _walk(filesystem, root["name"], {str(path) for path in own}) if is_folder else [root]
        for info in sorted(entries, key=lambda info: os.fsencode(info["name"])):
            path = info["name"]
            name = _printable(posixpath.relpath("/" + path.lstrip("/"), top))
            kind = format_of(path) if config.format == "auto" else config.format
            if is_folder and not (kind and _is_wanted(info, root["name"], config.include)):
                ignored.append(name)
                continue
            if kind is None:
                raise InputError(
                    f"{name}: its name does not tell its format. Known endings: {_KNOWN}, compressed or not.\n"
                    f"Say which it is with input.format={', '.join(_EXTENSIONS)}."
                )
            location = path if "file" in filesystem.protocol else filesystem.unstrip_protocol(path)
            if location in files:
                log.warning("%s is named twice, and is read once.", name)
                continue
            source = base if is_folder else posixpath.splitext(_uncompressed(base))[0]
            stamp = next((str(info[key]) for key in ("ETag", "etag", "mtime") if key in info), "")
            files[location] = InputFile(
                location, name, source, kind, info["size"] or 0, stamp, "" if stamp else stamp_of(info)
            )
            found += [files[location]] * (is_folder or "matched" in root)
    for file in _not_data(found, config, is_data):
        ignored.append(files.pop(file.location).name)
    if not files:
        passed = f"Passed over: {', '.join(ignored[:5])} ({len(ignored):,} in all). " if ignored else ""
        raise InputError(
            f"{', '.join(inputs[:5])}: there is no file to read. {passed}Known endings: {_KNOWN}.\n"
            "To read other files as text, set input.format=text; input.include=['*.py'] picks some by name."
        )
    return InputListing(list(files.values()), ignored)


def format_of(path: str) -> Format | None:
    return next((kind for kind, extensions in _EXTENSIONS.items() if ending_of(path) in extensions), None)


def ending_of(path: str) -> str:
    return "." + _SHARD_NUMBER.sub("", _uncompressed(path)).lower().rpartition(".")[2]


def _not_data(found: list[InputFile], config: InputConfig, is_data: Callable[[InputFile], bool]) -> list[InputFile]:
    """Returns the files that only describe a dataset. A README counts as data if the data has the same ending."""
    if config.format in ("text", "html"):
        return []
    names = {file: posixpath.basename(file.name).lower() for file in found}
    rest = {file for file, name in names.items() if not (_DESCRIPTION.fullmatch(name) or _CARD.fullmatch(name))}
    endings, tables = {ending_of(file.name) for file in rest}, {f for f in rest if f.format in ("csv", "tsv")}
    rest -= {file for file in tables if len(tables) < len(rest) and not is_data(file)}
    rest |= {file for file, name in names.items() if _CARD.fullmatch(name) and ending_of(name) in endings}
    return [file for file in found if file not in rest] if rest else []


def _uncompressed(name: str) -> str:
    stem, extension = posixpath.splitext(name)
    return stem if extension.lower() in _COMPRESSED else name


def _printable(path: str) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")


def _expand(given: str, config: InputConfig, own: Sequence[Path]) -> list[tuple[Any, Info]]:
    try:
        location = resolve_location(given)
    except ValueError as error:
        raise InputError(f"An input cannot be read: {error}.") from None
    filesystem, path = open_location(location, config.storage_options if is_url(location) else None)
    try:
        if glob.has_magic(path) and not filesystem.exists(path):
            folder, pattern = split_glob(path, filesystem.exists)
            matches = sorted(filesystem.glob(glob.escape(folder) + pattern))
            found = [filesystem.info(match) | {"matched": True} for match in matches if not _lies_in(match, own)]
        else:
            found = [filesystem.info(path)]
    except FileNotFoundError:
        found = []
    except OSError as error:
        raise InputError(f"{given}: cannot be read: {error.strerror or error}.") from error
    except Exception as error:  # Remote stores raise many kinds of exception.
        raise FaultError(f"{given} cannot be reached: {type(error).__name__}: {error}") from error
    if not found:
        raise MissingPathError(f"{given}: there is no such file or folder.")
    if any(info["type"] == "other" for info in found):
        raise InputError(f"{given} is a pipe or a device, which cannot be read again to resume. Save it as a file.")
    return [(filesystem, info) for info in found]


def _lies_in(path: str, others: Sequence[Path]) -> bool:
    return any(f"{path}/".startswith(f"{other}/") for other in others)


def _walk(filesystem: Any, top: str, own: set[str]) -> list[Info]:
    """Follows links. Hidden folders, and links that dangle or loop, are returned without being entered."""

    def entries(folder: str) -> dict[str, Info]:
        try:
            listed = {info["name"].rstrip("/"): info for info in filesystem.ls(folder, detail=True)}
        except OSError as error:
            raise InputError(f"{folder}: cannot be listed: {error.strerror or error}.") from error
        return {
            path: filesystem.info(path) if info.get("islink") and os.path.exists(path) else info
            for path, info in listed.items()
            if path not in own and path != folder
        }

    def enters(path: str, info: Info, above: Sequence[str]) -> bool:
        is_visible_folder = info["type"] == "directory" and not _is_hidden(path)
        return is_visible_folder and os.path.realpath(path) not in map(os.path.realpath, above)

    return [info for _, info in walk(top, entries, enters, _MAX_DEPTH)]


def _is_hidden(path: str) -> bool:
    return posixpath.basename(path).startswith(".")


def _is_wanted(info: Info, root: str, patterns: Sequence[str]) -> bool:
    relative = posixpath.relpath(info["name"], root).lower()
    included = not patterns or any(fnmatch(relative, pattern.lower()) for pattern in patterns)
    return info["type"] == "file" and included and not _is_hidden(relative)
