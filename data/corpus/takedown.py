"""Reads a list of documents that are to be taken down, and finds them in a source."""

import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from longstride.data.base.errors import InputError
from longstride.data.base.files import Files
from longstride.data.corpus import provenance
from longstride.data.corpus.reader import SourceReader
from longstride.data.corpus.source import Source
from longstride.data.corpus.spans import Spans, joined

MAX_LIST_BYTES = 2**30
_SHA256 = re.compile(r"(?:sha256:)?([0-9a-f]{64})", re.I)
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class Found(NamedTuple):
    spans: list[Spans]
    """The spans of the listed documents, for each source that was searched."""
    unmatched: list[str]
    hashes: set[str]
    """The SHA-256s of the listed documents' texts, if the sources have provenance."""


def read_list(path: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_LIST_BYTES)
    except OSError as error:
        raise InputError(f"{path}: the list of documents cannot be read: {error.strerror}.") from error
    if len(content) >= MAX_LIST_BYTES:
        raise InputError(f"{path} is too large: a list of documents has under {MAX_LIST_BYTES >> 30} GiB.")
    return content


def entries_in(content: bytes | Iterable[str], where: str) -> list[str]:
    """Parses a list with one id, URL, SHA-256 or number on each line. A line that starts with # is a comment."""
    if isinstance(content, bytes):
        codec = json.detect_encoding(content)
        content = io.StringIO(content.decode(codec, "surrogateescape" if "8" in codec else "replace"), newline=None)
    entries = [line.lstrip("\ufeff").strip() for line in content]
    if line := next((line for line, entry in enumerate(entries, 1) if _NOT_TEXT.search(entry)), None):
        raise InputError(f"{where}, line {line}: this is not UTF-8 text.")
    return list(dict.fromkeys(entry for entry in entries if entry and not entry.startswith("#")))


def canonical(name: str) -> str:
    return found[1].lower() if (found := _SHA256.fullmatch(name)) else name


def find_documents(sources: Sequence[Source], entries: list[str], where: str) -> Found:
    """Finds the listed documents and their exact copies through provenance, or by number if there is none."""
    if not entries:
        return Found([joined([]) for _ in sources], [], set())
    described = sum(map(provenance.shards_with_provenance, sources))
    if not described and len(sources) == 1:
        return _by_number(sources[0], entries, where)
    if described < sum(len(source.shards) for source in sources):
        raise InputError(f"{where} cannot be looked up: some shards of {sources[0].root} have lost their provenance.")
    tables = [provenance.table_of(source, number) for source in sources for number in range(len(source.shards))]
    names = {name for entry in entries for name in _spellings(entry)}
    hashes, matched = set[str](), set[str]()
    for table in dict.fromkeys([*tables, *provenance.left_out_tables(sources[0])]):
        with provenance.open_table(*table) as opened:
            for columns in _columns(opened, "id", "url", "sha256"):
                if found := set().union(*map(names.intersection, columns)):
                    matched |= found
                    hashes.update(row[2] for row in zip(*columns, strict=True) if row[2] and not found.isdisjoint(row))
    unmatched = [entry for entry in entries if entry not in matched and matched.isdisjoint(_spellings(entry))]
    return Found([joined(_with_hashes(source, hashes) if hashes else []) for source in sources], unmatched, hashes)


def _spellings(entry: str) -> tuple[str, ...]:
    return entry, canonical(entry), provenance.hidden_name(entry)


def _columns(table: Any, *names: str) -> Iterator[list[Any]]:
    for batch in table.iter_batches(columns=list(names)):
        yield [batch[name].to_numpy(zero_copy_only=False) for name in names]


def _with_hashes(source: Source, hashes: set[str]) -> Iterator[Spans]:
    for number, first in enumerate(source.starts[:-1]):
        with provenance.open_provenance(source, number) as table:
            for texts, offsets, lengths in _columns(table, "sha256", "offset", "tokens"):
                listed = np.fromiter(map(hashes.__contains__, texts), bool, len(texts))
                yield first + np.column_stack([offsets, offsets + lengths])[listed]


def _by_number(source: Source, entries: list[str], where: str) -> Found:
    if not source.boundaries:
        raise InputError(f"{where} lists documents, but {source.root} has no boundaries. Give it eos_id or bos_id.")
    if other := next((entry for entry in entries if not re.fullmatch("[0-9]{1,18}", entry)), None):
        raise InputError(
            f"{where} lists {other[:100]!r}, but {source.root} has no provenance in which to look that up. "
            "List its documents by number, counting from 0."
        )
    wanted, parts, passed, last_end = np.unique([int(entry) for entry in entries]), [], 0, 0
    with closing(Files()) as files:
        for _, ends in SourceReader(source, files).document_ends():
            edges, here = np.append(last_end, ends), wanted[(passed <= wanted) & (wanted < passed + len(ends))] - passed
            parts.append(np.column_stack([edges[here], edges[here + 1]]))
            passed, last_end = passed + len(ends), edges[-1]
            if passed > wanted[-1]:
                break
    return Found([joined(parts)], [entry for entry in entries if int(entry) >= passed], set())
