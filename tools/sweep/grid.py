"""Builds a sweep's grid: every combination of its variants, data mixtures and values of keys. Imports no JAX."""

import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from longstride.data.base.errors import InputError
from longstride.data.base.redaction import redact
from longstride.trainer.config.yaml_text import read_yaml

MAX_TRIALS = 2000
_PIECE = re.compile(r"""'[^']*'|"[^"]*"|.""", re.DOTALL)


class Choice(NamedTuple):
    """One value along an axis of the grid, or a combination of one value from each axis."""

    name: str
    overrides: dict[str, str]
    """The values by dotted key, as they would be typed on the command line."""


def combine(axes: Sequence[Sequence[Choice]]) -> list[Choice]:
    if not axes:
        raise InputError("There is nothing to sweep. Give --over KEY=A,B,C, --variants FILE or --mixtures N.")
    if (count := math.prod(map(len, axes))) > MAX_TRIALS:
        raise InputError(f"A sweep has at most {MAX_TRIALS:,} trials, and this would have {count:,}.")
    keys = [{key for choice in axis for key in choice.overrides} for axis in axes]
    for ours, theirs in itertools.combinations(keys, 2):
        if both := sorted(ours & theirs):
            raise InputError(f"{both[0]} is swept twice. Give all its values in one place.")
    if {"run", "run.dir"} & set().union(*keys):
        raise InputError("A sweep chooses each trial's run.dir itself, within --out.")
    return [
        Choice(
            "_".join(choice.name for choice in choices),
            {key: value for choice in choices for key, value in choice.overrides.items()},
        )
        for choices in itertools.product(*axes)
    ]


def parse_over(text: str) -> list[Choice]:
    """Parses `KEY=A,B,C`. A comma within brackets or quotes belongs to its value."""
    key, _, listed = (part.strip() for part in text.partition("="))
    values, depth = [""], 0
    for piece in _PIECE.findall(listed):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and not depth:
            values.append("")
        else:
            values[-1] += piece
    values = [value.strip() for value in values]
    if not key or not all(values):
        raise InputError(f"--over {redact(text)[:200]}: write KEY=A,B,C, like --over optimizer.lr=1e-3,2e-3,4e-3")
    if any(re.match(r"0\d\d", value) for value in values):
        raise InputError(f"--over {key}: a comma separates the values, so write numbers without one, like 1024,2048.")
    return [Choice(f"{key.rpartition('.')[2]}-{redact(value).replace(' ', '')}", {key: value}) for value in values]


def read_variants(path: Path) -> list[Choice]:
    """Reads a YAML file with each variant's keys under its name. The keys may be nested or dotted."""
    variants = read_yaml(path)
    if not (isinstance(variants, dict) and variants and all(isinstance(v, dict | None) for v in variants.values())):
        raise InputError(f"{path} must give each variant's keys under its name, like `small: {{model.dim: 256}}`.")
    return [Choice(name, dict(_typed(keys or {}, ""))) for name, keys in variants.items()]


def _typed(group: dict[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for name, value in group.items():
        if isinstance(value, dict) and value:
            yield from _typed(value, f"{prefix}{name}.")
        else:
            is_plain = isinstance(value, str) and re.fullmatch(r"(?!null$)[\w./].*(?<!\s)", value)
            yield prefix + name, value if is_plain else json.dumps(value, ensure_ascii=False)
