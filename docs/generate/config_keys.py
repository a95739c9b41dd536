"""The reference of config keys, from the config's types."""

import typing

from markdown import attribute_docstrings, one_line, table
from pydantic import TypeAdapter

from longstride.data.base import schema
from longstride.data.base.units import format_bytes
from longstride.trainer.config import Config, checkpoint, cluster
from longstride.trainer.config.changes import on_resume

INTRODUCTION = """\
# Config keys

[Config files](config-files.md) explains files, overrides and the kinds of value. `data prepare` has
[settings of its own](prepare-settings.md). The last column says whether a key may differ when a run resumes:

| May change | Meaning |
| --- | --- |
| yes | Freely. |
| by effect | Freely, if the batches read so far and the current learning rate stay the same. |
| no | Only with `--accept-changes`, and never if it changes an array's shape or dtype. |
"""
_PAGES = {
    **dict.fromkeys(("run", "train", "divergence"), "concepts/runs"),
    **dict.fromkeys(("model", "optimizer"), "concepts/model"),
    "mesh": "concepts/parallelism",
    "log": "guides/tracking",
    "xla": "concepts/gpus",
    "checkpoint": "concepts/checkpoints",
    "eval": "concepts/evaluation",
    "cluster": "guides/plan-a-run",
    "data": "concepts/data",
    "launch": "concepts/supervision",
    "extensions": "reference/extensions",
}
_KINDS = {
    schema._count: "count",
    schema._bytes: "size",
    schema._seconds: "time",
    schema._length: "length",
    schema._run_length: "length, or tokens per parameter",
    schema._part_length: "length or percentage",
    schema._interval: "length, time or `never`",
    schema._progress: "length or `never`",
    schema._cadence: "length, time, `auto` or `never`",
    schema.resolve_location: "path or URL",
    schema._local_path: "path",
    schema._storage_options: "fsspec options",
    checkpoint._milestones: "length, or a count of steps",
    cluster._rate: "size/s",
}
_PLAIN = {bool: "boolean", int: "whole number", float: "number", str: "text"}
_BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


def render():
    parts = [INTRODUCTION]
    for name, field in Config.model_fields.items():
        parts.append(f"## `{name}`\n")
        if page := _PAGES.get(name):
            parts.append(f"Explained in [{page}.md](../{page}.md).\n")
        rows = [(*row, on_resume(row[0].strip("`")).value) for row in keys(field.annotation, f"{name}.")]
        parts.append(table(("Key", "Value", "Default", "Meaning", "May change"), rows))
    return "\n".join(parts)


def keys(section, prefix):
    """(key, kind of value, default, meaning) of each key in a section and in the sections within it."""
    docstrings = attribute_docstrings(section)
    for name, field in section.model_fields.items():
        key, meaning = prefix + name, docstrings.get(name, "")
        if inner := next(schema.sections_in(field.annotation), None):
            entry = {dict: ".NAME", list: ".N"}.get(typing.get_origin(field.annotation), "")
            kind = {".NAME": "groups by name", ".N": "list of groups", "": "group"}[entry]
            if meaning := meaning or one_line(inner.__doc__ or ""):
                yield f"`{key}`", kind, "", meaning
            if key != "eval.sets":  # Its entries are sources, whose keys are listed under `data`.
                yield from keys(inner, f"{key}{entry}.")
        else:
            annotation = field.rebuild_annotation()
            yield f"`{key}`", _kind(annotation), _default(field, annotation), meaning


def _kind(annotation):
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        marks = [inner for mark in arguments[1:] for inner in getattr(mark, "metadata", [mark])]
        named = [_KINDS[mark.func] for mark in marks if getattr(mark, "func", None) in _KINDS]
        bounds = {sign: getattr(mark, name) for name, sign in _BOUNDS.items() for mark in marks if hasattr(mark, name)}
        # Nothing is negative, and a count's least value is 0 or 1 as its meaning suggests.
        shown = [f"{sign} {limit:,}" for sign, limit in bounds.items() if sign != "≥" or not (named or limit == 0)]
        return ", ".join([named[0] if named else _kind(arguments[0]), *(limit.removesuffix(".0") for limit in shown)])
    if origin is typing.Literal:
        return ", ".join(f"`{choice}`" for choice in arguments)
    if origin in (list, tuple):
        return f"list of {_kind(arguments[0])}"
    if origin is dict:
        return f"{_kind(arguments[1])} by name"
    if arguments:
        return " or ".join(_kind(argument) for argument in arguments if argument is not type(None))
    return _PLAIN.get(annotation, "any")


def _default(field, annotation):
    if field.is_required():
        return "required"
    default = field.get_default(call_default_factory=True)
    if default is None or default in ((), [], {}):
        return "unset"
    if _kind(annotation).startswith("size"):
        return f"`{format_bytes(default)}`"
    shown = TypeAdapter(annotation).dump_python(default, mode="json")
    return f"`{str(shown).lower() if isinstance(shown, bool) else shown}`"
