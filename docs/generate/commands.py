"""The reference of commands, from the signatures that are registered with the Typer app.

The parser that Typer builds from them is not used, because its classes differ between Typer's versions.
"""

import dataclasses
import enum
import inspect
import re
import typing

from markdown import one_line, table
from typer.models import ArgumentInfo

from longstride.tools.cli import build_app
from longstride.tools.console import JsonOption
from longstride.tools.launch.options import LaunchOptions

INTRODUCTION = """\
# Commands

`longstride COMMAND --help` prints the same text as this page. `KEY=VALUE` overrides a [config key](config-keys.md).
"""
_LAUNCH_OPTIONS = {field.name for field in dataclasses.fields(LaunchOptions)}
_FLAG_COLUMNS = ("Flag", "Default", "Meaning")


class Parameter:
    """An argument or a flag."""

    def __init__(self, parameter):
        kind, self.info = typing.get_args(parameter.annotation)
        self.name, self.default, self.kinds = parameter.name, parameter.default, typing.get_args(kind) or (kind,)
        self.is_required, self.is_argument = self.default is parameter.empty, isinstance(self.info, ArgumentInfo)
        self.is_json = parameter.annotation == JsonOption

    @property
    def spelling(self):
        if self.is_argument:
            name = self.info.metavar or self.name.upper()
            return name if self.is_required or name.startswith("[") else f"[{name}]"
        # Within Annotated, Typer holds an option's first name as its default.
        names = [name for name in (self.info.default, *(self.info.param_decls or ())) if isinstance(name, str)]
        plain = self.name.replace("_", "-")
        if bool in self.kinds:
            return ", ".join(names) or f"--{plain} / --no-{plain}"
        choices = "|".join(each.value for kind in self.kinds if isinstance(kind, enum.EnumType) for each in kind)
        return f"{', '.join(names) or f'--{plain}'} {self.info.metavar or choices or self.name.upper()}"

    @property
    def row(self):
        default = self.default.value if isinstance(self.default, enum.Enum) else self.default
        is_unset = default is None or default is False or default in ("", (), [])
        shown = "required" if self.is_required else "" if is_unset else "on" if default is True else f"`{default}`"
        limit = "" if self.info.max is None else f" At most {self.info.max:,}."
        return f"`{self.spelling}`", shown, _text(self.info.help) + limit


def render():
    commands = dict(sorted(_commands(build_app())))
    launching = [name for name, command in commands.items() if _takes_launch_options(command)]
    summaries = [
        (_link(name), _paragraphs(command)[0].partition(". ")[0].rstrip(".")) for name, command in commands.items()
    ]
    json_flag = next(each for command in commands.values() for each in _parameters(command) if each.is_json)
    shared = [each.row for each in _parameters(commands[launching[0]]) if each.name in _LAUNCH_OPTIONS]
    return "\n".join(
        [
            INTRODUCTION,
            table(("Command", "What it does"), summaries),
            *(part for name, command in commands.items() for part in _section(name, command)),
            "## JSON output\n",
            "[JSON output](json-output.md) lists the fields for each command.\n",
            table(_FLAG_COLUMNS, [json_flag.row]),
            "## Launch options\n",
            f"These flags say where the processes run, for {', '.join(map(_link, launching))}.\n",
            table(_FLAG_COLUMNS, shared),
        ]
    )


def _commands(app, prefix=""):
    for command in app.registered_commands:
        if not command.hidden:
            yield prefix + (command.name or command.callback.__name__.replace("_", "-")), command.callback
    for group in app.registered_groups:
        yield from _commands(group.typer_instance, f"{prefix}{group.name} ")


def _section(name, command):
    launches, parameters = _takes_launch_options(command), _parameters(command)
    arguments = [each for each in parameters if each.is_argument]
    flags = [each for each in parameters if not each.is_argument]
    usage = [each.spelling for each in (*arguments, *(flag for flag in flags if flag.is_required))]
    yield f"## {name}\n"
    yield f"```text\n{' '.join(['longstride', name, *usage, *['[FLAGS]'] * (len(parameters) > len(usage))])}\n```\n"
    yield from (f"{paragraph}\n" for paragraph in _paragraphs(command))
    if arguments:
        yield table(("Argument", "Meaning"), [(f"`{each.spelling}`", _text(each.info.help)) for each in arguments])
    if own := [flag.row for flag in flags if not flag.is_json and not (launches and flag.name in _LAUNCH_OPTIONS)]:
        yield table(_FLAG_COLUMNS, own)
    shared = ["[`--json`](#json-output)"] * any(flag.is_json for flag in flags)
    if shared := shared + ["the [launch options](#launch-options)"] * launches:
        yield f"It also takes {' and '.join(shared)}.\n"


def _parameters(command):
    return [each for each in map(Parameter, inspect.signature(command).parameters.values()) if not each.info.hidden]


def _takes_launch_options(command):
    return inspect.signature(command).parameters.keys() >= _LAUNCH_OPTIONS


def _link(name):
    return f"[`{name}`](#{name.replace(' ', '-')})"


def _paragraphs(command):
    return [_text(paragraph) for paragraph in inspect.getdoc(command).split("\n\n")]


def _text(text):
    """Escapes what Markdown would take for markup, except within backticks."""
    return re.sub(r"(`[^`]*`)|([<*])", lambda found: found[1] or f"\\{found[2]}", one_line(text or ""))
