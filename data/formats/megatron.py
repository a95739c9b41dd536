"""Megatron's `.bin` and `.idx`, as GPT-NeoX and Pythia use them too. It is also our own format.

After its header, the index holds each sequence's length in tokens (i32), each sequence's start in bytes (i64), and
each document boundary as a sequence number (i64). One byte a sequence may follow.
"""

import functools
import shutil
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from longstride.data.base import durable
from longstride.data.base.errors import InputError
from longstride.data.base.files import ShardStore
from longstride.data.formats.columns import INDEX_CHUNK, Column, never_falls, read_array
from longstride.data.formats.shard import Candidate, Format, Index, Layout, check_size, damaged

MAGIC = b"MMIDIDX\0\0"
HEADER = struct.Struct("<9sQBQQ")
"""Magic, version, type code, sequences, documents + 1."""
TYPE_CODES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16", 9: "uint32", 10: "uint64"}
_FORK_CODES = (9, 10)
"""Type codes of fairseq, PaddleNLP and MiniLLM. Megatron itself cannot read them, so they are never written."""
_FLOAT_CODES = (6, 7)


def probe(file: Candidate) -> Layout | None:
    if not (index := file.beside(".idx")):
        return None
    store, size, index_size = file.store, file.size, file.entries[index].size
    dtype, sequences, boundaries = _read_header(store, index, index_size)
    width, starts_at = np.dtype(dtype).itemsize, HEADER.size + 4 * sequences
    expected = starts_at + 8 * sequences + 8 * boundaries
    if index_size != expected + sequences:
        check_size(store, index, index_size, expected, "its header")

    def entry(offset: int, size: int) -> int:
        return int.from_bytes(store.read(index, offset, size), "little", signed=True)

    end = entry(starts_at + 8 * (sequences - 1), 8) + entry(starts_at - 4, 4) * width if sequences else 0
    check_size(store, file.name, size, end, store.location(index))
    if size % width or (sequences and entry(starts_at, 8) != 0):
        damaged(store, index, "its sequences do not start at the first token")
    if boundaries < 2 and sequences:  # Some writers record no documents at all.
        return Layout(dtype, size // width, sequences=sequences)
    if boundaries and (entry(expected - 8 * boundaries, 8), entry(expected - 8, 8)) != (0, sequences):
        damaged(store, index, f"its documents do not cover its {sequences:,} sequences")
    return Layout(dtype, size // width, documents=max(boundaries - 1, 0), sequences=sequences)


def _read_header(store: ShardStore, index: str, index_size: int) -> tuple[str, int, int]:
    header, where = bytes(store.read(index, 0, min(index_size, HEADER.size))), store.location(index)
    if header.startswith(b"TNTIDX"):
        raise InputError(
            f"{where} is the older TNTIDX index, which is not supported. Write it with --dataset-impl mmap."
        )
    if len(header) < HEADER.size or not header.startswith(MAGIC):
        damaged(store, index, "it does not start with the header of a Megatron index (MMIDIDX)")
    _, version, code, sequences, boundaries = HEADER.unpack(header)
    if version != 1:
        raise InputError(f"{where} is a Megatron index of version {version}, and only version 1 is known.")
    if code not in TYPE_CODES:
        kind = "floats" if code in _FLOAT_CODES else "an unknown type"
        raise InputError(f"{where} says that its shard holds {kind} (code {code}), not token ids.")
    return TYPE_CODES[code], sequences, boundaries


class MegatronIndex(Index):
    @functools.cached_property
    def _starts(self) -> Column:
        sequences = self.shard.sequences or 0
        return Column(self.store, self.name, HEADER.size + 4 * sequences, sequences, self.shard.size)

    @functools.cached_property
    def _boundaries(self) -> Column:
        sequences, documents = self._starts.length, self.shard.documents or 0
        return Column(self.store, self.name, HEADER.size + 12 * sequences, documents + 1, sequences + 1)

    def starts_between(self, first: int, stop: int) -> list[int]:
        sequence, offsets = self.columns.between(self._starts, first * self.width, stop * self.width)
        if not offsets:
            return []
        _, openers = self.columns.between(self._boundaries, sequence, sequence + len(offsets))
        return [offsets[opener - sequence] // self.width for opener in openers]

    def ends(self) -> Iterator[NDArray[np.int64]]:
        self._check_sequences()
        sequences, previous = self._starts.length, 0
        for first in range(1, self._boundaries.length, INDEX_CHUNK):
            numbers = self._slice(self._boundaries, first, first + INDEX_CHUNK)
            if not never_falls(numbers, previous, sequences):
                damaged(self.store, self.name, "its document boundaries are out of order")
            starts = np.append(self._slice(self._starts, previous, int(numbers[-1]) + 1), self.shard.size)
            yield starts[numbers - previous] // self.width
            previous = int(numbers[-1])

    def _check_sequences(self) -> None:
        offset = 0
        for first in range(0, self._starts.length, INDEX_CHUNK):
            starts = self._slice(self._starts, first, first + INDEX_CHUNK)
            sizes = read_array(self.store, self.name, HEADER.size + 4 * first, "<i4", len(starts)) * self.width
            ends = offset + np.cumsum(sizes)
            if len(wrong := np.flatnonzero((starts != ends - sizes) | (sizes < 0))):
                damaged(self.store, self.name, f"sequence {first + wrong[0]:,} does not follow on from the one before")
            offset = int(ends[-1])

    def _slice(self, column: Column, first: int, stop: int) -> NDArray[np.int64]:
        return read_array(self.store, self.name, column.offset + 8 * first, "<i8", min(stop, column.length) - first)


FORMAT = Format("megatron", ".bin", probe, (".idx",), MegatronIndex)


def dtype_for(vocab_size: int) -> str:
    return "uint16" if vocab_size <= 2**16 else "int32"


class ShardWriter:
    """Streams documents into one shard, in bounded memory. The .bin and .idx appear, complete, on `close`."""

    def __init__(self, prefix: str | Path, dtype: DTypeLike) -> None:
        self.prefix, self.dtype = Path(prefix), np.dtype(dtype)
        if self.dtype.name not in (name for code, name in TYPE_CODES.items() if code not in _FORK_CODES):
            raise InputError(f"A Megatron shard cannot hold {self.dtype.name}. Use uint16 or int32.")
        self.tokens = self.documents = 0
        self.prefix.parent.mkdir(parents=True, exist_ok=True)
        self._bin = self._partial(".bin").open("wb")
        self._lengths = tempfile.TemporaryFile(dir=self.prefix.parent)  # noqa: SIM115

    def add(self, tokens: ArrayLike) -> None:
        """Adds one document. No separator is added to it."""
        array = np.asarray(tokens)
        self.add_many(array, [array.size])

    def add_many(self, tokens: ArrayLike, lengths: ArrayLike) -> None:
        """Adds several documents, given their concatenated tokens and their lengths."""
        ids, sizes = np.asarray(tokens), np.asarray(lengths, np.int64)
        if sizes.sum() != ids.size or (sizes < 0).any() or (sizes >= 2**31).any():
            raise InputError(f"{self.prefix}: lengths must each be below 2^31 and add up to the {ids.size:,} tokens.")
        self._check_ids(ids)
        self._bin.write(np.ascontiguousarray(ids, self.dtype).data)
        self._lengths.write(sizes.astype("<i4").data)
        self.tokens += ids.size
        self.documents += sizes.size

    def close(self) -> None:
        if self._bin.closed:
            return
        with self._bin, self._lengths, self._partial(".idx").open("wb") as index:
            self._write_index(index)
        for suffix in (".bin", ".idx"):
            durable.sync(self._partial(suffix))
            durable.rename(self._partial(suffix), Path(f"{self.prefix}{suffix}"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure is None:
            self.close()
        else:
            self._partial(".bin").unlink(missing_ok=True)
            self._lengths.close()
            self._bin.close()

    def _check_ids(self, ids: NDArray[Any]) -> None:
        if ids.size and ids.dtype.kind not in "iu":
            raise InputError(f"{self.prefix}: token ids must be integers, not {ids.dtype}.")
        for extreme in (int(ids.min()), int(ids.max())) if ids.size else ():
            if not 0 <= extreme <= np.iinfo(self.dtype.name).max:
                raise InputError(f"{self.prefix}: token {extreme:,} does not fit a shard of {self.dtype.name} ids.")

    def _write_index(self, index: IO[bytes]) -> None:
        code = next(code for code, name in TYPE_CODES.items() if name == self.dtype.name)
        index.write(HEADER.pack(MAGIC, 1, code, self.documents, self.documents + 1))
        self._lengths.seek(0)
        shutil.copyfileobj(self._lengths, index)
        self._lengths.seek(0)
        offset = 0
        while chunk := self._lengths.read(4 * INDEX_CHUNK):
            sizes = np.frombuffer(chunk, "<i4").astype("<i8") * self.dtype.itemsize
            ends = offset + np.cumsum(sizes)
            index.write((ends - sizes).data)
            offset = int(ends[-1])
        for first in range(0, self.documents + 1, INDEX_CHUNK):
            index.write(np.arange(first, min(first + INDEX_CHUNK, self.documents + 1), dtype="<i8").data)

    def _partial(self, suffix: str) -> Path:
        return self.prefix.with_name(f".{self.prefix.name}{suffix}{durable.PARTIAL_SUFFIX}")
