"""The `extensions:` section, and the options that a config hands to what an extension has registered."""

import contextlib
import json
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from longstride.data.base.extensions import Registry
from longstride.data.base.schema import SecretOptions, Section, resolve_location

CALLBACKS = Registry("callback", redefinable=True)


class Hashable(dict[str, Any]):
    """A dict that can be hashed, so that a config that holds one can be a static argument of a jitted function."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


def _option(value: Any) -> Any:
    """An option has no declared type, so a text that JSON reads as a number or a boolean becomes one."""
    if not isinstance(value, str | int | float):
        raise ValueError("an option is a number, true, false or a text")
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        if isinstance(read := json.loads(str(value)), int | float):
            return read
    return value


def _module(name: str) -> str:
    if not name.endswith(".py") and not all(map(str.isidentifier, name.split("."))):
        raise ValueError(f"{name[:80]!r} is neither the name of a module nor the path of a .py file")
    return resolve_location(name) if name.endswith(".py") else name


Options = Annotated[dict[str, Annotated[bool | int | float | str, BeforeValidator(_option)]], AfterValidator(Hashable)]


class ExtensionsConfig(Section):
    modules: tuple[Annotated[str, AfterValidator(_module)], ...] = ()
    """Module names or .py files to import when a command is given this config. A checkpoint records a hash of their
    code, so a resume after an edit needs `--accept-changes`."""
    callbacks: dict[str, SecretOptions[Options]] = {}
    """The registered callbacks to run, by name, each with its options."""
