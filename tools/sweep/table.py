"""Reads a table of runs for `forecast` from a CSV file, as programs and spreadsheets save it. Imports no JAX."""

import contextlib
import csv
import io
import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from longstride.data.base.errors import InputError
from longstride.data.base.units import parse_count

MAX_BYTES = 4_000_000
_MOST_TITLE_LINES = 20
_READ = re.compile(r"parameters|tokens|lr|batch_size|loss|(loss|weight)\..+")
_DECIMAL = re.compile(r"\+?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)
_COUNTS = (1e3, 1e24)
"""Smaller counts are refused: they may be meant as millions, or use a point to separate thousands."""


def read_table(path: Path, needed: Sequence[str]) -> list[dict[str, float]]:
    """Reads the rows below the first line that names every `needed` column. `weight.` matches `weight.NAME`."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(f"{path}: a table of runs has at most {MAX_BYTES:,} bytes. Is this the right file?")
        lines = io.StringIO(content.decode("utf-8-sig"), newline=None).readlines()
        above, delimiter, names = _find_header(lines, needed, path)
        reader = csv.reader(lines[above:], delimiter=delimiter, skipinitialspace=True, strict=True)
        rows = [(above + reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Give a sweep's folder, or a CSV file.") from error
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path} is not a CSV file in UTF-8: {error}. Save it as one.") from error
    if twice := [name for name, count in Counter(names).items() if count > 1 and _READ.fullmatch(name)]:
        raise InputError(f"{path}: two columns are named {twice[0][:80]}. Rename one.")
    found = []
    for line, row in rows:
        if any(row) and list(map(_name, row)) != names:  # Files joined by `cat` repeat their header.
            if any(row[len(names) :]) or any(names[len(row) :]):
                raise InputError(f"{path}, line {line}: this row has {len(row)} cells, and the header {len(names)}.")
            cells = ((name, cell) for name, cell in zip(names, row, strict=False) if _READ.fullmatch(name))
            found.append({name: _number(name, cell, f"{path}, line {line}") for name, cell in cells})
    return found


def _find_header(lines: Sequence[str], needed: Sequence[str], path: Path) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines[:_MOST_TITLE_LINES], 1):
        for delimiter in ",;\t|":
            names = list(map(_name, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])))
            if all(any(want in (name, name.partition(".")[0] + ".") for name in names) for want in needed):
                if any(re.fullmatch(r"[\d\s.,;|e+-]*\d\s*", above) for above in lines[: number - 1]):
                    raise InputError(f"{path}: there are numbers above the header, on line {number}. Put it first.")
                return number, delimiter, names
    wanted = ", ".join(want + "NAME" * want.endswith(".") for want in needed)
    raise InputError(f"{path}: no header row has the columns {wanted}. It starts {''.join(lines[:1])[:80]!r}.")


def _name(cell: str) -> str:
    kind, dot, rest = cell.strip("\ufeff \t\xa0").partition(".")
    return kind.lower() + dot + rest


def _number(name: str, text: str, where: str) -> float:
    """A loss of `nan` or `inf` is that of a run that diverged."""
    if name.startswith("loss") and text.lower() in ("nan", "inf"):
        return math.inf
    value, is_count = float(text) if _DECIMAL.fullmatch(text) else math.nan, name in ("parameters", "tokens")
    if is_count and math.isnan(value):
        with contextlib.suppress(ValueError):
            value = parse_count(text)
    least, most = _COUNTS if is_count else (0 if name.startswith("weight.") else 1e-12, 1e12)
    if not least <= value <= most:
        like = (
            "a count of 1,000 or more, like 125000000 or 125M"
            if is_count
            else "a positive number with no comma, like 2.5"
        )
        raise InputError(f"{where}: {name[:80]} is {text[:80]!r}. It must be {like}.")
    return value
