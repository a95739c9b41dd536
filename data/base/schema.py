"""The base class of config sections, and the types of their values: counts, sizes, times, paths and secrets.

The loader hands each YAML scalar over as text and the field's type reads it, so `3e-4` is a number, `"false"` is a
boolean, and a source named `no` keeps its name. Every type dumps to something that it reads back unchanged.
"""

import enum
import os
import re
import typing
from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    SerializationInfo,
)

from longstride.data.base import units
from longstride.data.base.redaction import HIDDEN, is_secret, remember, without_credentials
from longstride.data.base.units import Span

_SCHEME = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]*(://|::)|builtin:")
_NOT_TEXT = re.compile("[\ud800-\udfff]")  # How Python spells the bytes of a name that it cannot decode.
_SECRET_OPTION = re.compile(r"secret|passw|pwd|token|key|credential|auth|connection_string|header", re.I)
_USE_ENVIRONMENT = (
    "credentials do not belong in a config, which is saved with the run. "
    "Give them in the environment (AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY for S3) or in fsspec's own config"
)
WITH_SECRETS = {"secrets": True}
"""The context of a `model_dump` that keeps secrets. Any other dump has `<hidden>` in their place."""


class OnResume(enum.Enum):
    """Whether a key may change when a run resumes. A key without a marker is `FIXED`."""

    FIXED = "no"
    FREE = "yes"
    BY_EFFECT = "by effect"


T = TypeVar("T")
MayChange = Annotated[T, OnResume.FREE]
"""Marks a key or a section that cannot change what a resumed run computes, beyond rounding."""
ByEffect = Annotated[T, OnResume.BY_EFFECT]
"""Marks a key that only affects the data recipe or the learning rate. A resume compares those, and not the key."""


class Section(BaseModel):
    """A frozen group of settings that refuses keys it does not know."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True)


def sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    """The section types inside an annotation such as `dict[str, SourceConfig]`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from sections_in(argument)


def is_url(location: str) -> bool:
    return _SCHEME.match(location) is not None


def resolve_location(location: str) -> str:
    """A URL as it is, or a path made absolute."""
    if not location.strip() or "\0" in location:
        raise ValueError("a path cannot be empty or hold a NUL character")
    if not is_url(location):
        path = os.path.abspath(os.path.expanduser(location))
        if _NOT_TEXT.search(path):
            raise ValueError(f"the path {path!r} is not UTF-8. Rename it, or if it is, set PYTHONUTF8=1")
        return path
    if without_credentials(location) != location:
        raise ValueError(f"this URL holds a credential, and {_USE_ENVIRONMENT}")
    return resolve_location(location.removeprefix("file://")) if location.startswith("file://") else location


def hide_options(options: dict[str, Any]) -> dict[str, Any]:
    """Hides the options that may be secrets. That includes every URL, since a webhook's secret is in its path."""
    texts = {name: value for name, value in options.items() if isinstance(value, str)}
    return options | {name: HIDDEN for name, value in texts.items() if is_secret(name, value) or "://" in value}


def _local_path(location: str) -> str:
    resolved = resolve_location(location)
    if is_url(resolved):
        raise ValueError(f"{resolved} is a URL, but this must be a folder on a file system")
    return resolved


def _storage_options(options: dict[str, str | bool]) -> dict[str, str | bool]:
    for name, value in options.items():
        if _SECRET_OPTION.search(name) or without_credentials(str(value)) != str(value):
            raise ValueError(f"{name} looks like a credential, and {_USE_ENVIRONMENT}")
    return {name: {"true": True, "false": False}.get(str(value).lower(), value) for name, value in options.items()}


def _remember_options(options: dict[str, Any]) -> dict[str, Any]:
    for name, value in options.items():
        remember(name, str(value))
    return options


def _dump_options(options: dict[str, Any], info: SerializationInfo) -> dict[str, Any]:
    return dict(options) if info.context == WITH_SECRETS else hide_options(options)


def _dump_secret(value: str, info: SerializationInfo) -> str:
    return value if info.context == WITH_SECRETS else HIDDEN


def _remember_url(url: str) -> str:
    remember("url", url)
    return url


def _dump_url(url: str, info: SerializationInfo) -> str:
    return url if info.context == WITH_SECRETS else without_credentials(url)


def _text(value: Any) -> str:
    if value is None:
        raise ValueError("this needs a value")
    if isinstance(value, dict | list):
        raise ValueError("this takes a single value, not a group of them")
    return str(value)


def _count(value: Any) -> Any:
    return units.parse_count(value) if isinstance(value, str) and not value.startswith("-") else value


def _size(value: Any) -> Any:
    return units.parse_size(value) if isinstance(value, str) and not value.startswith("-") else value


def _bytes(value: Any) -> int:
    return value if type(value) is int else units.parse_bytes(_text(value))


def _seconds(value: Any) -> float:
    return float(value) if type(value) in (int, float) else units.parse_seconds(_text(value))


def _length(value: Any) -> Span:
    return units.parse_span(_text(value), time=False)


def _run_length(value: Any) -> Span:
    return units.parse_length(_text(value), "tokens per parameter")


def _part_length(value: Any) -> Span:
    return units.parse_length(_text(value), "%")


def _interval(value: Any) -> Span | Literal["never"]:
    if _text(value).strip().lower() == "never":
        return "never"
    span = units.parse_span(_text(value), time=True)
    if span.amount == 0:
        raise ValueError("an interval must be above zero. To turn this off, write: never")
    return span


def _progress(value: Any) -> Span | Literal["never"]:
    if isinstance(every := _interval(value), Span) and every.unit == "seconds":
        raise ValueError("give steps or tokens, not a time, so that it falls on the same steps in every run")
    return every


def _cadence(value: Any) -> Span | Literal["never", "auto"]:
    return "auto" if _text(value).strip().lower() == "auto" else _interval(value)


_as_text = PlainSerializer(str, return_type=str)

Count = Annotated[int, Field(ge=0), BeforeValidator(_count)]
Positive = Annotated[int, Field(ge=1), BeforeValidator(_count)]
Size = Annotated[int, Field(ge=1), BeforeValidator(_size)]
"""A `Positive` that is often a multiple of 1,024, such as a length or a width. `4k` is refused as ambiguous."""
SizeOrZero = Annotated[int, Field(ge=0), BeforeValidator(_size)]
Bytes = Annotated[int, Field(ge=0), BeforeValidator(_bytes), PlainSerializer(lambda n: f"{n} B", return_type=str)]
Seconds = Annotated[float, Field(ge=0), BeforeValidator(_seconds), PlainSerializer(units.exact_seconds)]
Length = Annotated[Span, PlainValidator(_length), _as_text]
"""Steps or tokens."""
RunLength = Annotated[Span, PlainValidator(_run_length), _as_text]
PartLength = Annotated[Span, PlainValidator(_part_length), _as_text]
Interval = Annotated[Span | Literal["never"], PlainValidator(_interval), _as_text]
"""Steps, tokens, a time, or `never`."""
StepInterval = Annotated[Span | Literal["never"], PlainValidator(_progress), _as_text]
"""An `Interval` that is not a time."""
Cadence = Annotated[Span | Literal["never", "auto"], PlainValidator(_cadence), _as_text]
Location = Annotated[str, AfterValidator(resolve_location)]
"""An absolute path, an fsspec URL or `builtin:NAME`."""
LocalPath = Annotated[str, AfterValidator(_local_path)]
StorageOptions = Annotated[dict[str, str | bool], AfterValidator(_storage_options)]
"""Arguments of an fsspec file system, such as `endpoint_url` or `profile`. Never credentials."""
Secret = Annotated[str, PlainSerializer(_dump_secret)]
"""Text that may hold a secret anywhere, such as a shell command."""
SecretUrl = Annotated[str, AfterValidator(_remember_url), PlainSerializer(_dump_url)]
"""A URL that may hold a credential."""
SecretOptions = Annotated[T, AfterValidator(_remember_options), PlainSerializer(_dump_options)]
"""For a dict of options, some of which may be secrets."""
