"""Writes Megatron's `.bin` and `.idx`, which is also our own format."""

import shutil
import struct
import tempfile
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from longstride.data import durable
from longstride.data.errors import InputError

MAGIC = b"MMIDIDX\0\0"
HEADER = struct.Struct("<9sQBQQ")
"""Magic, version, type code, sequences, documents + 1."""
TYPE_CODES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_CHUNK = 1 << 20


def dtype_for(vocab_size: int) -> str:
    return "uint16" if vocab_size <= 2**16 else "int32"


class ShardWriter:
    """Streams documents into one shard, in bounded memory. The pair appears, whole, when the writer is closed."""

    def __init__(self, prefix: str | Path, dtype: DTypeLike) -> None:
        self.prefix, self.dtype = Path(prefix), np.dtype(dtype)
        if self.dtype.name not in TYPE_CODES.values():
            raise InputError(f"A Megatron shard cannot hold {self.dtype.name}. Use uint16 or int32.")
        self.tokens = self.documents = 0
        self.prefix.parent.mkdir(parents=True, exist_ok=True)
        self._bin = self._partial(".bin").open("wb")
        self._lengths = tempfile.TemporaryFile(dir=self.prefix.parent)  # noqa: SIM115

    def add(self, tokens: ArrayLike) -> None:
        """One document, with its separator if it is to have one."""
        array = np.asarray(tokens)
        self.add_many(array, [array.size])

    def add_many(self, tokens: ArrayLike, lengths: ArrayLike) -> None:
        """Documents laid end to end, and the length of each."""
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
            if not 0 <= extreme <= np.iinfo(self.dtype).max:
                raise InputError(f"{self.prefix}: token {extreme:,} does not fit a shard of {self.dtype.name} ids.")

    def _write_index(self, index: IO[bytes]) -> None:
        code = next(code for code, name in TYPE_CODES.items() if name == self.dtype.name)
        index.write(HEADER.pack(MAGIC, 1, code, self.documents, self.documents + 1))
        self._lengths.seek(0)
        shutil.copyfileobj(self._lengths, index)
        self._lengths.seek(0)
        offset = 0
        while chunk := self._lengths.read(4 * _CHUNK):
            sizes = np.frombuffer(chunk, "<i4").astype("<i8") * self.dtype.itemsize
            ends = offset + np.cumsum(sizes)
            index.write((ends - sizes).data)
            offset = int(ends[-1])
        for first in range(0, self.documents + 1, _CHUNK):
            index.write(np.arange(first, min(first + _CHUNK, self.documents + 1), dtype="<i8").data)

    def _partial(self, suffix: str) -> Path:
        return self.prefix.with_name(f".{self.prefix.name}{suffix}{durable.PARTIAL_SUFFIX}")
