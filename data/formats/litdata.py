"""LitData's `chunk-*.bin` as its TokensLoader writes them, with their types in the folder's `index.json`.

A chunk holds its number of items (u32), each item's start and the last one's end in bytes (u32), and then the tokens.
"""

import functools
import json
import posixpath
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longstride.data.base.errors import InputError
from longstride.data.base.files import ShardStore
from longstride.data.formats.columns import Column, never_falls, read_array
from longstride.data.formats.shard import Candidate, Format, Index, Layout, check_size, damaged

_INDEX_FILE = "index.json"
_TORCH = {11: "uint8", 12: "int8", 13: "int16", 14: "int16", 15: "int32", 16: "int32", 17: "int64", 18: "int64"}
_NUMPY = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
_TYPES = {f"no_header_tensor:{code}": name for code, name in (_TORCH | {20: "uint16"}).items()} | {
    f"no_header_numpy:{code}": name for code, name in enumerate(_NUMPY)
}


def probe(file: Candidate) -> Layout | None:
    config, chunks = _described(file)
    if (chunk := chunks.get(posixpath.basename(file.name))) is None:
        return None
    kinds, packed = config.get("data_format"), config.get("compression") or config.get("encryption")
    dtype = _TYPES.get(str(kinds[0])) if isinstance(kinds, list) and len(kinds) == 1 else None
    if packed or dtype is None or type(chunk.get("dim")) is not int or config.get("item_loader") == "PyTreeLoader":
        found = "is compressed or encrypted" if packed else f"holds items of the kind {str(kinds)[:80]}"
        raise InputError(
            f"{file.where} is a LitData chunk that {found}. Only plain chunks that were written with "
            "item_loader=TokensLoader() are read. Write them so, or save the samples as Parquet for `data prepare`."
        )
    items = int.from_bytes(file.head[:4], "little")
    start = 4 * (items + 2)
    check_size(file.store, file.name, file.size, start + chunk["dim"] * np.dtype(dtype).itemsize, _INDEX_FILE)
    if int.from_bytes(file.head[4:8], "little") != start:
        damaged(file.store, file.name, "its first item does not follow its table of offsets")
    return Layout(dtype, chunk["dim"], start, documents=items)


def check_complete(files: Sequence[Candidate]) -> None:
    for folder, file in {posixpath.dirname(file.name): file for file in files if len(files) > 1}.items():
        for name in _described(file)[1]:
            if (chunk := posixpath.join(folder, name)) not in file.entries:
                raise InputError(f"{file.store.location(chunk)} is missing, though {_INDEX_FILE} lists it.")


def _described(file: Candidate) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    name = posixpath.join(posixpath.dirname(file.name), _INDEX_FILE)
    return _read_index(file.store, name) if name in file.entries else ({}, {})


@functools.lru_cache(maxsize=16)
def _read_index(store: ShardStore, name: str) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """Returns the settings and the chunks in an index.json. Both are empty if it is another tool's file."""
    try:
        index = json.loads(store.read_all(name) or b"")
        return dict(index["config"]), {str(chunk["filename"]): chunk for chunk in index["chunks"]}
    except (ValueError, TypeError, KeyError, RecursionError):
        return {}, {}


class LitDataIndex(Index):
    @functools.cached_property
    def _ends(self) -> Column:
        return Column(self.store, self.name, 8, self.shard.documents or 0, self.shard.size, "I")

    def starts_between(self, first: int, stop: int) -> list[int]:
        start, width = self.shard.offset, self.width
        _, ends = self.columns.between(self._ends, start + first * width, start + stop * width)
        return [(end - start) // width for end in ends]

    def ends(self) -> Iterator[NDArray[np.int64]]:
        ends = read_array(self.store, self.name, 8, "<u4", self._ends.length)
        if not never_falls(ends, self.shard.offset, self.shard.size) or ends[-1] != self.shard.size:
            damaged(self.store, self.name, "its table of offsets is out of order")
        yield (ends - self.shard.offset) // self.width


FORMAT = Format("litdata", ".bin", probe, index=LitDataIndex, check=check_complete, descriptions=(_INDEX_FILE,))
