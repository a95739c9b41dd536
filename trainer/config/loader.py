"""Turns a file or a dict, with what it `extends` and any overrides, into a checked config; and writes one back."""

import difflib
import typing
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from longstride.data.base import durable
from longstride.data.base.errors import InputError
from longstride.data.base.extensions import import_extensions
from longstride.data.base.redaction import map_texts, redact, without_credentials
from longstride.data.base.schema import WITH_SECRETS, sections_in
from longstride.trainer.config import Config
from longstride.trainer.config.private import keep_secrets, restore_secrets
from longstride.trainer.config.yaml_text import MAX_DEPTH, as_parsed, parse_yaml, read_yaml

MAX_EXTENDS = 16
_MAX_PROBLEMS_SHOWN = 10
_UNION_MEMBERS = ("function-", "constrained-", "literal[")
"""How pydantic names the types that a key may have, in the place of an error."""
Overrides = Sequence[str] | Mapping[str, Any]
S = TypeVar("S", bound=BaseModel)


def load_config(source: str | Path | Mapping[str, Any], overrides: Overrides = ()) -> Config:
    """Loads and checks a config from a YAML file, a shipped config's name or a dict, and imports its extensions.

    `overrides` is a list of `key=value` strings, or a dict. In a dict, a dotted key replaces its value as on the
    command line, and nested dicts are merged as in a file. A file with no `run.dir` gets `runs/<the file's name>`.
    """
    if isinstance(source, Mapping):
        given, where = as_parsed(source, "config"), "config"
        values = apply_overrides(_bases(given.pop("extends", None), where, Path(), ()), given)
    else:
        values, where = read_values(str(source)), str(source)
    config = validate(Config, apply_overrides(values, overrides), where)
    import_extensions(config.extensions.modules)
    config.optimizer.find_schedule()
    return config


def read_values(source: str) -> dict[str, Any]:
    """A file merged with all that it extends, as it was typed: unchecked, and with its paths still relative."""
    path = find_config(source, Path())
    return _merge({"run": {"dir": f"runs/{path.stem}"}}, _read_with_bases(path, ()))


def with_overrides(config: Config, overrides: Sequence[str]) -> Config:
    return validate(Config, apply_overrides(_dump_whole(config), overrides), "config")


def dump_config(config: Config) -> str:
    """Every key with its resolved value, as YAML that loads to an equal config. It holds the secrets too."""
    return _yaml(_dump_whole(config))


def save_config(config: Config, path: Path, header: str = "") -> None:
    """Writes a config that may be shared. Loaded from this path by this user, it has its secrets again."""
    shared = config.model_dump(mode="json")
    keep_secrets(path, shared, _dump_whole(config))
    durable.write_bytes(path, (header + _yaml(shared)).encode())


def shipped_configs() -> dict[str, Path]:
    folder = Path(str(resources.files("longstride.configs")))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_config(name: str, beside: Path, skip: Path | None = None) -> Path:
    path = beside / Path(name).expanduser()
    shipped = shipped_configs()
    try:
        if path.exists() and not path.is_dir() and path.resolve() != skip:
            return path
    except (OSError, ValueError) as error:
        raise InputError(f"{name[:200]}: this cannot be the path of a config: {error}") from error
    if found := shipped.get(name.removesuffix(".yaml")):
        return found
    if (path / "config.yaml").is_file():
        raise InputError(f"{name} is a folder. Did you mean {path / 'config.yaml'}?")
    raise InputError(
        f"{name}: there is no such config file.{_suggest(name, list(shipped))} Shipped configs: {', '.join(shipped)}."
    )


def apply_overrides(values: dict[str, Any], overrides: Overrides) -> dict[str, Any]:
    """Set each `a.b=value`. A value in brackets or quotes is YAML; any other is taken as it was typed.

    In a dict, a dotted key replaces its value in the same way, and a nested dict is merged as a file's would be.
    """
    if isinstance(overrides, Mapping):
        for key, value in as_parsed(overrides, "overrides").items():
            if not all(names := key.split(".")) or len(names) > MAX_DEPTH:
                raise InputError(f"{redact(key)[:200]!r} is not a config key. Write one like train.length.")
            values = _replaced(values, names, value, key) if len(names) > 1 else _merge(values, {key: value})
        return values
    for override in overrides:
        key, equals, text = override.partition("=")
        names, text = key.strip().split("."), text.strip()
        if not equals or not all(names) or len(names) > MAX_DEPTH:
            raise InputError(
                f"{redact(key)[:200]!r} is not an override. Write key=value, like train.length='200 steps'."
            )
        is_yaml = text[:1] in ("{", "[", '"', "'") or text in ("", "~", "null")
        values = _replaced(values, names, parse_yaml(text, f"override {key}") if is_yaml else text, key)
    return values


def validate(kind: type[S], values: Any, where: str) -> S:
    try:
        return kind.model_validate(_without_nulls(kind, values))
    except ValidationError as error:
        problems = list(dict.fromkeys(_explain(kind, details) for details in error.errors()))
        shown = problems[:_MAX_PROBLEMS_SHOWN]
        if len(problems) > len(shown):
            shown.append(f"and {len(problems) - len(shown)} more problems.")
        # The cause is dropped because pydantic quotes the input, which may be a credential.
        raise InputError("\n".join(f"{where}: {problem}" for problem in shown)) from None


def validate_stored(kind: type[S], values: Any, where: str) -> S:
    """Like `validate`, for a stored config. A credential in one of its URLs is dropped, and not refused."""
    return validate(kind, map_texts(values, without_credentials), where)


def _dump_whole(config: Config) -> dict[str, Any]:
    return config.model_dump(mode="json", context=WITH_SECRETS)


def _yaml(values: dict[str, Any]) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def _read_with_bases(path: Path, chain: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in chain or len(chain) >= MAX_EXTENDS:
        route = " -> ".join(step.name for step in (*chain, path))
        raise InputError(f"{path}: extends goes in a circle, or through more than {MAX_EXTENDS} files: {route}")
    values = restore_secrets(path, read_yaml(path))
    if not isinstance(values, dict):
        found = "is empty" if values is None else "holds no keys"
        raise InputError(f"{path} {found}. A config has sections such as `model:` and `data:`.")
    bases = _bases(values.pop("extends", None), str(path), path.parent, (*chain, path.resolve()))
    # A bare `model:` line is an empty section, not a wish to drop the base's.
    return _merge(bases, {key: {} if value is None else value for key, value in values.items()})


def _bases(extends: Any, where: str, folder: Path, chain: tuple[Path, ...]) -> dict[str, Any]:
    """The merged files that `extends` names. `chain` has the files that led here, ending with the one that extends."""
    merged: dict[str, Any] = {}
    for base in extends if isinstance(extends, list) else filter(None, [extends]):
        if not isinstance(base, str):
            raise InputError(f"{where}: extends takes a path or a shipped name, or a list of them.")
        found = find_config(base, folder, skip=chain[-1] if chain else None)
        merged = _merge(merged, _read_with_bases(found, chain))
    return merged


def _merge(base: dict[str, Any], top: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in top.items():
        below = merged.get(key)
        merged[key] = _merge(below, value) if isinstance(below, dict) and isinstance(value, dict) else value
    return merged


def _replaced(values: Any, names: list[str], value: Any, key: str) -> Any:
    if not names:
        return value
    name, rest = names[0], names[1:]
    if isinstance(values, list):
        if not name.isdecimal() or int(name) >= len(values):
            raise InputError(f"override {key}: {name!r} is not a place in a list of {len(values)}, counted from 0.")
        return [_replaced(item, rest, value, key) if i == int(name) else item for i, item in enumerate(values)]
    group = values if isinstance(values, dict) else {}
    return group | {name: _replaced(group.get(name), rest, value, key)}


def _without_nulls(annotation: Any, values: Any) -> Any:
    """`null` removes a named entry that a base file made, such as a source, and resets a whole section."""
    if not isinstance(values, dict):
        return values
    section = next(sections_in(annotation), None)
    if section is None:
        return values
    if typing.get_origin(annotation) is dict:
        return {name: _without_nulls(section, value) for name, value in values.items() if value is not None}
    kinds = {name: field.annotation for name, field in section.model_fields.items()}
    return {
        name: _without_nulls(kinds.get(name), value)
        for name, value in values.items()
        if not (value is None and kinds.get(name) in list(sections_in(kinds.get(name))))
    }


def _explain(root: type[BaseModel], details: ErrorDetails) -> str:
    names = [str(name) for name in details["loc"] if not str(name).startswith(_UNION_MEMBERS)]
    key = ".".join(names)
    if details["type"] == "extra_forbidden":
        return f"unknown key {key}.{_suggest_key(root, names)}"
    if details["type"] == "missing":
        return f"{key} is missing."
    if details["type"] == "value_error":
        message = str(details["ctx"]["error"]).rstrip(".")
    elif details["type"] in ("model_type", "dict_type"):
        message = "this must be a group of keys, like {name: value}"
    else:
        value = details["input"]  # A group is not spelt out, since it may hold a credential.
        got = "nothing" if value is None else "a group" if isinstance(value, dict | list) else redact(repr(value))[:80]
        message = f"{details['msg'].replace('Input should', 'this should').split(', unable')[0]}, but it is {got}"
    end = "" if message.endswith("?") else "."
    return f"{key}: {message}{end}" if key else f"{message}{end}"


def _suggest_key(root: type[BaseModel], names: list[str]) -> str:
    section = root
    for name in names[:-1]:
        if name in section.model_fields:
            section = next(sections_in(section.model_fields[name].annotation), section)
    wrong, prefix = names[-1], "".join(f"{name}." for name in names[:-1])
    if elsewhere := [key for key in _all_keys(root, "") if f".{key}".endswith(f".{wrong}")]:
        nested = f" In a file, nest it under `{wrong.split('.')[0]}:`." if "." in wrong else ""
        return f" Did you mean {' or '.join(elsewhere[:3])}?{nested}"
    known = list(section.model_fields)
    initials = "".join(word[:1] for word in wrong.split("_"))
    close = difflib.get_close_matches(wrong.lower(), known, n=1) or [name for name in known if name == initials]
    return f" Did you mean {prefix}{close[0]}?" if close else f" The keys here are: {', '.join(known)}."


def _all_keys(section: type[BaseModel], prefix: str) -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        if field.annotation in (inner := list(sections_in(field.annotation))):
            yield from _all_keys(inner[0], f"{prefix}{name}.")


def _suggest(name: str, known: list[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1)
    return f" Did you mean {close[0]}?" if close else ""
