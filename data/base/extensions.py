"""What users' code has registered by name, and the two ways in which that code gets imported.

Looking a name up never imports anything on account of that name, because it may come from a checkpoint.
"""

import functools
import importlib
import importlib.util
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from importlib import metadata
from typing import Any

from longstride.data.base.errors import InputError

ENTRY_POINTS = "longstride.extensions"
REGISTERED: dict[str, dict[str, Any]] = defaultdict(dict)
"""By kind and name."""
SOURCE_HASHES: dict[tuple[str, str], str] = {}
"""Of the code that was loaded for each."""


def registered(kind: str) -> dict[str, Any]:
    _import_installed()
    return REGISTERED[kind]


def source_hash_of(kind: str, name: str) -> str | None:
    return SOURCE_HASHES.get((kind, name)) if name in registered(kind) else None


def find(kind: str, name: str, options: Mapping[str, Any], key: str, built_in: Mapping[str, Any] | None = None) -> Any:
    """A registered class or function with its options bound, which leaves one argument. `key` is for messages."""
    choices = {**(built_in or {}), **registered(kind)}
    if (found := choices.get(name)) is None:
        known = ", ".join(choices)
        raise InputError(
            f"{key}: {name[:80]!r} is not {f'one of {known}' if known else 'registered'}.\n"
            "If it is an extension's, install that package, or list its module in extensions.modules."
        )
    try:
        inspect.signature(found).bind(None, **options)
    except TypeError as error:
        raise InputError(f"{key}: the options of {name} do not fit: {error}.") from None
    return functools.partial(found, **options)


def import_extensions(modules: Iterable[str]) -> None:
    """The installed ones, and these module names and .py files, which must come from the user's own config."""
    _import_installed()
    for module in modules:
        load = _import_file if module.endswith(".py") else importlib.import_module
        _explained(f"extensions.modules: {module}", functools.partial(load, module))


@functools.cache
def _import_installed() -> None:
    for point in sorted(metadata.entry_points(group=ENTRY_POINTS), key=lambda point: point.value):
        _explained(f"The installed extension {point.name} ({point.value})", point.load)


def _import_file(path: str) -> None:
    if path not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(path, path)
        sys.modules[path] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[path])
        except BaseException:
            del sys.modules[path]
            raise


def _explained(what: str, load: Callable[[], object]) -> None:
    """Any other exception is a bug in the extension, whose author needs the traceback."""
    try:
        load()
    except (ImportError, OSError, SyntaxError) as error:
        raise InputError(f"{what} cannot be imported: {error}") from error
