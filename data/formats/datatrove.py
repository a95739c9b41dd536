"""datatrove's `.ds`: bare tokens, with document ends in `.ds.index` and `tokenizer|width` in `.ds.metadata`."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from longstride.data.base.errors import InputError
from longstride.data.formats.columns import INDEX_CHUNK, Column, never_falls, read_array
from longstride.data.formats.raw import bare_layout
from longstride.data.formats.shard import Candidate, Format, Index, Layout, check_size, damaged

_TYPES = {2: "uint16", 4: "uint32"}


def probe(file: Candidate) -> Layout | None:
    if not file.name.endswith(".ds"):
        return None
    store, size, declared = file.store, file.size, file.config.dtype
    tokenizer, dtype = _read_metadata(file)
    if not (index := file.beside(".ds.index")):
        return bare_layout(file, dtype or declared)._replace(tokenizer=tokenizer)
    documents, spare = divmod(file.entries[index].size, 8)
    if spare:
        damaged(store, index, "its size is not a multiple of 8 bytes")
    tokens = int.from_bytes(store.read(index, 8 * documents - 8, 8), "little") if documents else 0
    dtype = dtype or declared or ("uint32" if size > 3 * tokens else "uint16")
    check_size(store, file.name, size, tokens * np.dtype(dtype).itemsize, f"{store.location(index)}, for {dtype},")
    return Layout(dtype, tokens, documents=documents, tokenizer=tokenizer)


def check_indexes(files: Sequence[Candidate]) -> None:
    """Refuses a source in which only some shards have an index. datatrove writes it last, so they may be cut short."""
    shards = [file for file in files if file.name.endswith(".ds") and file.size and file.config.boundaries == "auto"]
    bare = [file.where for file in shards if not file.beside(".ds.index")]
    if 0 < len(bare) < len(shards):
        raise InputError(
            f"{bare[0]}.index is missing, though other shards have theirs. Is the copy complete? "
            "To read it as it is, give the source an eos_id and `boundaries: separator`."
        )


def _read_metadata(file: Candidate) -> tuple[str | None, str | None]:
    if not (name := file.beside(".ds.metadata")):
        return None, None
    content = bytes(file.store.read(name, 0, min(file.entries[name].size, 4096)))
    line = next(iter(content.decode("utf-8-sig", errors="replace").splitlines()), "").strip()
    tokenizer, bar, width = line.rpartition("|")
    if not bar:  # Early versions wrote only the name.
        return line or None, None
    if width.strip() not in ("2", "4"):
        damaged(file.store, name, f"it gives {width[:20]!r} bytes a token, not 2 or 4")
    return tokenizer.strip() or None, _TYPES[int(width)]


class DatatroveIndex(Index):
    @functools.cached_property
    def _ends(self) -> Column:
        return Column(self.store, self.name, 0, self.shard.documents or 0, self.shard.tokens)

    def starts_between(self, first: int, stop: int) -> list[int]:
        return self.columns.between(self._ends, first, stop)[1]

    def ends(self) -> Iterator[NDArray[np.int64]]:
        documents, previous = self._ends.length, 0
        for first in range(0, documents, INDEX_CHUNK):
            ends = read_array(self.store, self.name, 8 * first, "<i8", min(INDEX_CHUNK, documents - first))
            if not never_falls(ends, previous, self.shard.tokens):
                damaged(self.store, self.name, "its document ends are out of order")
            yield ends
            previous = int(ends[-1])


FORMAT = Format("datatrove", ".ds", probe, (".ds.index", ".ds.metadata"), DatatroveIndex, check_indexes)
