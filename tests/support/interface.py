"""Describes what users' programs and scripts rely on. `python tests/support/interface.py` prints it as JSON."""

import inspect
import json
import typing

import typer.main
from pydantic import BaseModel, TypeAdapter

METHODS = {
    "Checkpointer": ("restore_latest", "save", "wait", "__enter__"),
    "Loader": ("close", "__next__"),
    "Peers": ("of_this_job",),
}
INTERNAL_CONSTRUCTORS = ("Peers", "LongstrideError")


def signatures():
    """Each public name's parameters, as [name, kind, default]. A config section's are its keys."""
    from longstride.data import api as data
    from longstride.tools import api as tools
    from longstride.trainer import api as trainer

    found = {}
    for module in (data, trainer, tools):
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            hidden = name in INTERNAL_CONSTRUCTORS or hasattr(thing, "model_fields")
            found[path] = [] if hidden else parameters(thing)
            found |= {f"{path}.{method}": parameters(getattr(thing, method)) for method in METHODS.get(name, ())}
    return found


def parameters(function):
    return [
        [p.name, p.kind.name, "required" if p.default is p.empty else _shown(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def _shown(default):
    return "a function" if callable(default) else repr(default)


def flags(command=None, path="longstride"):
    """Each command's flags, and its arguments by position, with their type, arity and default."""
    from longstride.tools.cli import build_app

    command, found, position = command or typer.main.get_command(build_app()), {path: "command"}, 0
    for parameter in command.params:
        is_argument = parameter.param_type_name == "argument"
        position += is_argument
        for name in [f"argument {position}"] if is_argument else parameter.opts + parameter.secondary_opts:
            many = parameter.multiple or parameter.nargs == -1
            default = "required" if parameter.required else getattr(parameter.default, "value", parameter.default)
            takes = "no value" if getattr(parameter, "is_flag", False) else "values" if many else "a value"
            found[f"{path} {name}"] = f"takes {takes}; {default}"
    for name, inner in getattr(command, "commands", {}).items():
        found |= flags(inner, f"{path} {name}")
    return found


def keys(section, prefix=""):
    """Each config key's default, and each word that it can be set to."""
    found = {}
    for name, field in section.model_fields.items():
        within = list(parts(field.annotation))
        if inner := next((part for part in within if isinstance(part, type) and issubclass(part, BaseModel)), None):
            found |= keys(inner, f"{prefix}{name}.")
            continue
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        if default is not None:
            default = TypeAdapter(field.rebuild_annotation()).dump_python(default, mode="json", warnings=False)
        found[prefix + name] = "required" if field.is_required() else default
        found |= {f"{prefix}{name}={part}": "allowed" for part in within if isinstance(part, str)}
    return found


def parts(annotation):
    yield annotation
    for argument in typing.get_args(annotation):
        yield from parts(argument)


def describe():
    from longstride.data.prepare.config import PrepareConfig
    from longstride.trainer.config import Config

    return {"api": signatures(), "flags": flags(), "config": keys(Config), "prepare": keys(PrepareConfig)}


if __name__ == "__main__":
    print(json.dumps(describe(), indent=1, sort_keys=True))
