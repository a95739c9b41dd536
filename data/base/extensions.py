"""Registries of the things that a config chooses by name, and the import of users' extensions.

A name may come from a checkpoint, which is not trusted, so a name never decides which of the user's code is imported.
"""

import functools
import importlib
import importlib.util
import inspect
import pkgutil
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

from longstride.data.base.errors import InputError

ENTRY_POINTS = "longstride.extensions"
REGISTERED: dict[str, dict[str, Any]] = defaultdict(dict)
"""What users' code has registered, by kind and name."""
SOURCE_HASHES: dict[tuple[str, str], str] = {}
"""A hash of the source code of each registered thing, by kind and name."""


@dataclass(frozen=True)
class Registry:
    """All things of one kind, by name: Longstride's own, and those that extensions have registered."""

    kind: str
    built_in: dict[str, Any] = field(default_factory=dict)
    """A value may be given as `module:attribute`, which is imported only when it is used."""
    redefinable: bool = False
    """Whether a notebook may register a name again when its cell is run again. Not for code that gets compiled, since
    a cache may still hold the earlier program."""

    def registered(self) -> dict[str, Any]:
        _import_installed()
        return REGISTERED[self.kind]

    def all(self) -> dict[str, Any]:
        """Every entry by name, with those from extensions first."""
        return self.registered() | {name: _resolved(value) for name, value in self.built_in.items()}

    def find(self, name: str, options: Mapping[str, Any], key: str) -> Any:
        """Returns the named class or function with its options bound. Errors name the config's `key`."""
        choices = self.built_in | self.registered()
        if name not in choices:
            known = ", ".join(choices)
            raise InputError(
                f"{key}: {name[:80]!r} is not {f'one of {known}' if known else 'registered'}.\n"
                "If it is an extension's, install that package, or list its module in extensions.modules."
            )
        found = _resolved(choices[name])
        try:
            inspect.signature(found).bind(None, **options)
        except TypeError as error:
            raise InputError(f"{key}: the options of {name} do not fit: {error}.") from None
        return functools.partial(found, **options)

    def add(self, name: str, value: Any) -> None:
        earlier = REGISTERED[self.kind].get(name, value)
        in_notebook = all(getattr(each, "__module__", None) == "__main__" for each in (earlier, value))
        if name in self.built_in or not (earlier is value or (self.redefinable and in_notebook)):
            raise InputError(f"register: there is already a {self.kind} named {name!r}. Choose another name.")
        REGISTERED[self.kind][name] = value


def source_hash_of(kind: str, name: str) -> str | None:
    return SOURCE_HASHES.get((kind, name)) if name in Registry(kind).registered() else None


def _resolved(value: Any) -> Any:
    return pkgutil.resolve_name(value) if isinstance(value, str) else value


def import_extensions(modules: Iterable[str]) -> None:
    """Imports installed extensions, then these modules and .py files, which must come from the user's own config."""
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
    """Explains a failed import. Other exceptions are bugs in the extension, whose author needs the traceback."""
    try:
        load()
    except (ImportError, OSError, SyntaxError) as error:
        raise InputError(f"{what} cannot be imported: {error}") from error
