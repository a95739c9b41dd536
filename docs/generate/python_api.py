"""The reference of the Python API, from the signatures and docstrings of the names in the three api.py modules."""

import ast
import inspect
import textwrap

from markdown import attribute_docstrings, table
from pydantic import BaseModel

from longstride.data import api as data_api
from longstride.data.pipeline import Loaded
from longstride.data.sampling.recipe import Recipe
from longstride.tools import api as tools_api
from longstride.trainer import api as trainer_api
from longstride.trainer.checkpoint.format.stored import StoredStep
from longstride.trainer.run.outcome import Outcome

MEMBERS = {
    "Loader": ("close",),
    "Checkpointer": ("restore_latest", "save", "wait"),
    "Peers": ("of_this_job",),
    "Transformer": ("__call__", "loss"),
    "Recipe": ("tokens_after",),
    "StoredStep": ("item",),
}
"""The public methods. A class's other methods may change."""
WITH_FIELDS = ("Batch", "Loaded", "Start", "Outcome")
RETURNED = {data_api: (Recipe, Loaded), trainer_api: (Outcome, StoredStep), tools_api: ()}
"""Types that the public functions return, and that a program does not construct."""
INTRODUCTION = """# Python API

The names on this page are public: a program that uses them as described here keeps working in every later release. The
same holds for [`longstride.trainer.extensions`](extensions.md), the commands with their flags, and the config keys.
Everything else under `longstride` may change. [The Python guide](../guides/python.md) has examples.
"""


def definition(thing):
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def call(name, parameters, returns=""):
    line = f"{name}({', '.join(parameters)}){returns}"
    return line if len(line) <= 100 else f"{name}(\n" + "".join(f"    {each},\n" for each in parameters) + f"){returns}"


def signature(name, function):
    """It is taken from the source, where annotations read the same in every version of Python."""
    node = definition(function)

    def spelled(arguments, defaults):
        for argument, default in zip(arguments, [None] * (len(arguments) - len(defaults)) + defaults, strict=True):
            if argument.arg not in ("self", "cls"):
                yield ast.unparse(argument) + (f" = {ast.unparse(default)}" if default else "")

    keywords = list(spelled(node.args.kwonlyargs, node.args.kw_defaults))
    parameters = [*spelled(node.args.args, node.args.defaults), *["*"] * bool(keywords), *keywords]
    return call(name, parameters, "" if node.name == "__init__" else f" -> {ast.unparse(node.returns)}")


def heading_of(thing):
    name = thing.__name__
    if inspect.isfunction(thing):
        return signature(name, thing)
    if issubclass(thing, BaseModel):
        return f"{name}(**keys)"
    if name in ("Loader", "Checkpointer", "Transformer"):
        return signature(name, thing.__init__)
    if name == "Start":
        return call(name, ["*", *(ast.unparse(n) for n in definition(thing).body if isinstance(n, ast.AnnAssign))])
    return f"class {name}"


def entry(level, title, code, thing):
    text = ast.get_docstring(definition(thing))
    assert text, f"{title} is public, and needs a docstring."
    return f"\n{'#' * level} {title}\n\n```py\n{code}\n```\n\n{text}\n"


def describe(thing):
    name = thing.__name__
    text = entry(3, name, heading_of(thing), thing)
    if name in WITH_FIELDS and (fields := attribute_docstrings(thing)):
        text += "\n" + table(("Field", "Meaning"), [(f"`{field}`", meaning) for field, meaning in fields.items()])
    for member in MEMBERS.get(name, ()):
        method = getattr(thing, member)
        text += entry(4, f"`{name}.{member}`", signature(member, method), method)
    return text


def render() -> str:
    page = INTRODUCTION
    for module in (trainer_api, data_api, tools_api):
        page += f"\n## {module.__name__}\n"
        public = [getattr(module, name) for name in sorted(module.__all__, key=str.lower)]
        page += "".join(map(describe, [*public, *RETURNED[module]]))
    return page
