"""OLMo's and Dolma's `.npy`: bare tokens, with each document's start and end in a `.csv.gz` beside them."""

import array
import csv
import functools
import gzip
import io
import zlib
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from longstride.data.base.errors import InputError, MissingPathError
from longstride.data.base.files import ShardStore
from longstride.data.formats.raw import bare_layout, unknown_width
from longstride.data.formats.shard import Candidate, Format, Index, Layout, check_size, damaged

MAX_SIDECAR_BYTES = 128 * 10**6
"""The limit on a source's sidecars in total. They cannot be searched in place, so they are loaded into memory."""
_MAX_LINE = 1 << 17
_TYPES = {1: "uint8", 2: "uint16", 4: "uint32", 8: "uint64"}


def probe(file: Candidate) -> Layout | None:
    """Recognizes a Dolma shard. Zeros after the last document, which a killed writer leaves, are ignored."""
    if not (index := file.beside(".csv.gz")):
        return None
    store, name, size = file.store, file.name, file.size
    declared: str | None = file.config.dtype
    last = min(size, np.dtype(declared).itemsize if declared else 8)
    zero_tail = not any(store.read(name, size - last, last))
    if declared and file.config.boundaries != "auto" and not zero_tail:
        return bare_layout(file, declared)
    ends = read_ends(store, index)
    tokens = int(ends[-1]) if len(ends) else 0
    if declared is None:
        if zero_tail or not tokens or size % tokens or size // tokens not in _TYPES:
            reason = f"has {size:,} bytes for the {tokens:,} tokens in its sidecar" + " and ends in zeros" * zero_tail
            raise unknown_width(file, reason)
        declared = _TYPES[size // tokens]
    used = tokens * np.dtype(declared).itemsize
    if used > size or not zero_tail or any(store.read(name, used, min(size - used, 256))):
        check_size(store, name, size, used, f"{store.location(index)}, for {declared},")
    return Layout(declared, tokens, documents=len(ends))


def check_sidecars(files: Sequence[Candidate]) -> None:
    total_size = sum(file.entries[index].size for file in files if (index := file.beside(".csv.gz")))
    if total_size > MAX_SIDECAR_BYTES and files[0].config.boundaries == "auto":
        raise InputError(
            f"{files[0].config.path} has {total_size:,} bytes of .csv.gz sidecars, and at most {MAX_SIDECAR_BYTES:,} "
            "are loaded. Give it a dtype, an eos_id and `boundaries: separator`, which finds the same documents."
        )


def read_ends(store: ShardStore, index: str) -> NDArray[np.int64]:
    if (content := store.read_all(index)) is None:
        raise MissingPathError(f"{store.location(index)} is missing.")
    ends = array.array("q", [0])
    try:
        with gzip.open(io.BytesIO(content), "rt", encoding="utf-8-sig", errors="replace", newline="") as text:
            rows = csv.reader(iter(lambda: text.readline(_MAX_LINE), ""))
            for row in rows:
                if any(map(str.strip, row)):
                    ends.append(_parse_end(row, ends[-1], f"{store.location(index)}, line {rows.line_num:,}"))
    except (OSError, EOFError, zlib.error, csv.Error) as error:
        damaged(store, index, f"it is not a whole gzipped CSV file ({error})")
    return np.frombuffer(ends, np.int64)[1:]


def _parse_end(row: list[str], previous: int, where: str) -> int:
    try:
        start, end = map(int, row[:2])
    except ValueError:
        raise InputError(
            f"{where}: {','.join(row)[:60]!r} does not begin with start,end as whole numbers. "
            "A sidecar is comma-separated and has no header row."
        ) from None
    if not previous == start <= end < 2**63:
        raise InputError(f"{where}: a document from {start:,} to {end:,} does not follow on from token {previous:,}.")
    return end


class DolmaIndex(Index):
    @functools.cached_property
    def _ends(self) -> NDArray[np.int64]:
        return read_ends(self.store, self.name)

    def starts_between(self, first: int, stop: int) -> list[int]:
        low, high = self._ends.searchsorted((first, stop))
        return list(self._ends[low:high].tolist())

    def ends(self) -> Iterator[NDArray[np.int64]]:
        yield read_ends(self.store, self.name)


FORMAT = Format("dolma", ".npy", probe, (".csv.gz",), DolmaIndex, check_sidecars)
