"""Reads YAML into dicts, lists and text, leaving the meaning of each scalar to the config's types."""

import itertools
import numbers
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from longstride.data.base.errors import InputError
from longstride.data.base.units import Span

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 100_000
_LOOK_ALIKES = re.compile("[\u00a0\u3000\uff1a\uff0c]")


class _Loader(yaml.SafeLoader):
    """Reads null as None, and every other scalar as text."""

    yaml_constructors = {"tag:yaml.org,2002:null": yaml.SafeLoader.construct_yaml_null}


def read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from error
    if len(content) > MAX_BYTES:
        raise InputError(f"{path}: a config has at most {MAX_BYTES:,} bytes. Is this the right file?")
    return parse_yaml(content, str(path))


def parse_yaml(content: str | bytes, where: str) -> Any:
    try:
        loader = _Loader(content)
        root = loader.get_single_node()
        _check(root, where, 0, itertools.count(1))
        return root and loader.construct_document(root)
    except RecursionError:
        raise InputError(f"{where}: a config nests at most {MAX_DEPTH} levels deep.") from None
    except yaml.MarkedYAMLError as error:
        mark, problem = error.problem_mark, ", ".join(filter(None, (error.context, error.problem)))
        hint = " Use spaces, not tabs." if "\\t" in problem else _look_alike(str(mark and mark.buffer))
        raise InputError(f"{where}, line {mark and mark.line + 1}: this is not valid YAML: {problem}.{hint}") from error
    except yaml.reader.ReaderError as error:
        if isinstance(content, str) or error.encoding == "unicode":
            raise InputError(f"{where}: this is not valid YAML: {str(error).splitlines()[0]}.") from error
        line = content.count(b"\n", 0, error.position) + 1
        raise InputError(f"{where}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from error


def as_parsed(value: Any, where: str, path: tuple[str, ...] = ()) -> Any:
    """Converts Python values to what `parse_yaml` gives for a file, so that the config's types read both alike."""
    if len(path) > MAX_DEPTH:
        raise InputError(f"{where}: a config nests at most {MAX_DEPTH} levels deep.")
    if value is None:
        return None
    if isinstance(value, str | numbers.Real | os.PathLike | Span):
        return str(value).lower() if isinstance(value, bool) else str(value)
    if isinstance(value, Mapping):
        return {str(key): as_parsed(item, where, (*path, str(key))) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_parsed(item, where, (*path, str(place))) for place, item in enumerate(value)]
    raise InputError(
        f"{where}: {'.'.join(path)} is of the type {type(value).__name__}. "
        "A config holds only text, numbers, booleans, paths, None, lists and dicts."
    )


def _look_alike(text: str) -> str:
    """A hint about a character that only looks like a space, a colon or a comma, as pasted from a web page."""
    if not (found := _LOOK_ALIKES.search(text)):
        return ""
    line = text.count("\n", 0, found.start()) + 1
    return f" Line {line} has a {unicodedata.name(found[0]).lower()}, where a plain one may be meant."


def _check(node: yaml.Node | None, where: str, depth: int, count: Iterator[int]) -> None:
    """Enforces the limits on size and depth, and refuses duplicate keys. PyYAML does neither."""
    if depth > MAX_DEPTH or next(count) > MAX_VALUES:
        limits = f"at most {MAX_VALUES:,} values and nests at most {MAX_DEPTH} levels deep"
        raise InputError(f"{where}: with its aliases written out, a config has {limits}.")
    lines: dict[str, int] = {}
    for child in node.value if isinstance(node, yaml.CollectionNode) else ():
        if isinstance(node, yaml.MappingNode):
            (key, child), line = child, child[0].start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{where}, line {line}: a key must be a plain name.")
            if (name := key.value) in lines:
                raise InputError(f"{where}, line {line}: duplicate key {name!r}; it is also on line {lines[name]}.")
            lines[name], key.tag = line, key.tag if name == "<<" else ""  # A source may be called null.
        _check(child, where, depth + 1, count)
