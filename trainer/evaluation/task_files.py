"""Reads the rows of a task: JSON, CSV, Parquet, Arrow or plain lines, in one file or in a folder of them.

The readers of `data prepare` are not used, because they need an extra and require a header above every table.
"""

import contextlib
import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from longstride.data.base.errors import InputError, MissingPathError, import_extra
from longstride.data.base.units import format_bytes

MAX_FILE_BYTES = 64 << 20
_ENDINGS = (".parquet", ".arrow", ".jsonl", ".csv", ".tsv", ".json", ".txt")
"""Of a folder's files, only those with the first of these endings are read. The others repeat or describe them."""
_SPLIT = re.compile(r"(?<![a-z])(train|dev|val|test)(?:id|idation|elopment|s)?(?![a-z])")
_GAP = re.compile(r"(?:[\s,\ufeff]+|//.*|```\w*)*+")
"""What may stand between JSON objects, with the comments and Markdown fences that people leave."""
_MOST_TITLE_ROWS = 20
_MMLU_COLUMNS = ["question", "a", "b", "c", "d", "answer"]
Rows = Iterator[tuple[str, Any]]


class Row(NamedTuple):
    where: str
    fields: dict[str, Any]
    is_table: bool
    """Whether the row is from a CSV or TSV file, where every value is text."""


def read_rows(path: Path, contexts: Collection[str], keep_spaces: bool) -> list[Row]:
    """Reads all rows. A table's header is the first row that has one of the lower-case names in `contexts`."""
    rows, room = [], MAX_FILE_BYTES
    for file in _files(path):
        room -= len(content := _read(file, room))
        is_table = _ending(file) in (".csv", ".tsv")
        if content.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
            found = _columns(file, content)
        elif is_table:
            found = _table(file, _text(file, content), contexts, keep_spaces)
        else:
            found = _objects(file, _text(file, content))
        for where, fields in _with_labels(file, list(found)):
            rows.append(Row(f"{file}, {where}", fields, is_table))
    if not rows:
        raise InputError(f"{path} must hold examples, and it has none.")
    return rows


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = sorted(file for file in path.glob("[!.]*") if file.is_file())
    files = next(filter(None, ([file for file in found if _ending(file) == ending] for ending in _ENDINGS)), None)
    if files is None:
        raise InputError(f"The task {path} is a folder with no file of examples in it ({', '.join(_ENDINGS)}).")
    splits = {split[-1]: file.name for file in files if (split := _SPLIT.findall(file.name.lower()))}
    if len(splits) > 1:
        raise InputError(f"The task {path} holds several splits, such as {' and '.join(splits.values())}. Name one.")
    return files


def _ending(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


def _read(file: Path, room: int) -> bytes:
    opener: Callable[..., Any] = gzip.open if file.suffix.lower() == ".gz" else open
    try:
        with opener(file, "rb") as stream:
            content = bytes(stream.read(room + 1))
    except (OSError, EOFError, zlib.error) as error:
        kind = MissingPathError if isinstance(error, FileNotFoundError) else InputError
        raise kind(f"The task {file} cannot be read: {error}") from error
    _check_size(file, len(content), room)
    return content


def _check_size(file: Path, size: int, room: int) -> None:
    if size > room:
        raise InputError(f"{file} is too large for a task: the limit is {format_bytes(MAX_FILE_BYTES)} in all.")


def _text(file: Path, content: bytes) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{file}, line {line:,}: this is not UTF-8. Unpack the file, or save it as UTF-8.") from error


def _columns(file: Path, content: bytes) -> Rows:
    arrow, parquet = (import_extra(module, "prepare") for module in ("pyarrow", "pyarrow.parquet"))
    try:
        if content.startswith(b"PAR1"):
            batches = parquet.ParquetFile(arrow.BufferReader(content)).iter_batches(64, use_threads=False)
        else:
            batches = arrow.ipc.open_stream(content.removeprefix(b"ARROW1\0\0"))
        size = number = 0
        for batch in batches:
            _check_size(file, size := size + batch.nbytes, MAX_FILE_BYTES)
            for fields in batch.to_pylist():
                yield f"row {(number := number + 1):,}", fields
    except (arrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{file} cannot be read as Parquet or Arrow. Is the copy complete? {error}") from error


def _objects(file: Path, text: str) -> Rows:
    """Reads JSON Lines or a JSON array. A .txt file that is not JSON has a text on each line, like LAMBADA's."""
    if _ending(file) == ".txt" and not re.match(r'[\s\[]*\{\s*"', text):
        yield from ((f"line {n:,}", {"text": line}) for n, line in enumerate(text.split("\n"), 1) if line.strip())
        return
    decoder, at, line, in_array = json.JSONDecoder(), 0, 1, False
    while (gap := _GAP.match(text, at)) and (start := gap.end()) < len(text):
        line += text.count("\n", at, start)
        if text[start] == ("]" if in_array else "["):
            at, in_array = start + 1, not in_array
            continue
        try:
            fields, at = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            problem = getattr(error, "msg", "it is nested too deeply, or has too long a number")
            raise InputError(f"{file}, line {line:,}: this is not one JSON object: {problem}.") from error
        if not isinstance(fields, dict):
            raise InputError(f"{file}, line {line:,}: this is not one JSON object, which each example must be.")
        yield f"line {line:,}", fields
        line += text.count("\n", start, at)
    if in_array:
        raise InputError(f"{file} ends within its JSON array. Is the copy complete?")


def _table(file: Path, text: str, contexts: Collection[str], keep_spaces: bool) -> Rows:
    if not text.strip():
        return
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    delimiter, names, above = _layout(file, text, contexts)
    lines = io.StringIO(text).readlines()[above:]
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=not keep_spaces, strict=True), above + 1
    try:
        for cells in reader:
            plain = [cell.strip("\ufeff \t") for cell in cells]
            if any(plain) and plain != ["```"] and [cell.lower() for cell in plain] != names:
                if any(plain[len(names) :]) or any(names[len(cells) :]):
                    raise csv.Error(f"this row has {len(cells)} cells, and the table has {len(names)} columns")
                yield f"line {line:,}", dict(zip(names, cells if keep_spaces else plain, strict=False))
            line = above + reader.line_num + 1
    except csv.Error as error:
        advice = "A cell that holds a quote, a line end or the delimiter must be quoted"
        raise InputError(f"{file}, line {line:,}: {error}. {advice}.") from error


def _layout(file: Path, text: str, contexts: Collection[str]) -> tuple[str, list[str], int]:
    """A table's delimiter, its columns' names, and the lines above its first row. MMLU's own files have no header."""
    found = []
    for delimiter in ",\t;":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        above = widest = 0
        with contextlib.suppress(csv.Error):
            for cells in itertools.islice(reader, _MOST_TITLE_ROWS):
                names = [cell.strip().lower() for cell in cells]
                if not set(names).isdisjoint(contexts):
                    found.append((len(names), -reader.line_num, delimiter, names))
                    break
                if widest < 3 and len(names) >= 6 and names[5] in _MMLU_COLUMNS[1:5]:
                    found.append(
                        (
                            len(names),
                            -above,
                            delimiter,
                            [*_MMLU_COLUMNS, *(f"column {at + 1}" for at in range(6, len(names)))],
                        )
                    )
                    break
                above, widest = reader.line_num, max(widest, sum(map(bool, names)))
    if not found:
        raise InputError(
            f"{file} has no header row that names the context, and is not laid out as MMLU is (question, four choices, "
            f"letter). It starts {text.strip()[:80]!r}. Name the columns with eval.tasks.NAME.context and its siblings."
        )
    _, before, delimiter, names = max(found)
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{file}: two columns are named {twice[0]!r}. Rename one.")
    return delimiter, names, -before


def _with_labels(file: Path, rows: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """PIQA keeps the answers for dev.jsonl in dev-labels.lst."""
    if not (beside := file.with_name(f"{file.name.partition('.')[0]}-labels.lst")).is_file():
        return rows
    if len(labels := _text(beside, _read(beside, MAX_FILE_BYTES)).split()) != len(rows):
        raise InputError(f"{beside} has {len(labels):,} answers, but {file.name} has {len(rows):,} examples.")
    return [(where, {"label": label} | fields) for (where, fields), label in zip(rows, labels, strict=True)]
