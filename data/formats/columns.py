"""Searches sorted integers where they lie in a file, so that no index is ever loaded whole."""

import functools
import itertools
import struct
from bisect import bisect_left
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from longstride.data.base.errors import InputError
from longstride.data.base.files import ShardStore

_PAGE = 32
_PAGES_KEPT = 32768
INDEX_CHUNK = 1 << 20
"""Entries of an index that are in memory at once, when all of it is read."""


@dataclass(frozen=True, eq=False, slots=True)
class Column:
    store: ShardStore
    name: str
    offset: int
    length: int
    top: int
    """About the largest value."""
    code: Literal["q", "I"] = "q"
    """The type of its entries, as `struct` spells it."""


class Columns:
    """Searches columns. A memory-mapped file is bisected; any other is read in small pages, which are cached."""

    def __init__(self) -> None:
        self._page = functools.lru_cache(maxsize=_PAGES_KEPT)(_read_page)

    def between(self, column: Column, low: int, high: int) -> tuple[int, list[int]]:
        """Returns the index of the first value in [low, high), and all such values."""
        entries = (
            column.store.mapped_integers(column.name, column.offset, column.length) if column.code == "q" else None
        )
        if entries is None:
            first = self._search(column, low)
            values = self._scan(column, first, high)
        else:
            first = bisect_left(entries, low)
            values = entries[first : bisect_left(entries, high, first)].tolist()
        if values and (values[0] < low or values[-1] >= high or values != sorted(values)):
            where = column.store.location(column.name)
            place = column.offset + struct.calcsize(column.code) * first
            raise InputError(f"{where} is damaged: its entries after byte {place:,} are out of order.")
        return first, values

    def _search(self, column: Column, value: int) -> int:
        """Finds the first entry that is at least `value`, by interpolation search. Bisection bounds the worst case."""
        low, high = 0, -(-column.length // _PAGE)
        low_value, high_value = 0, column.top
        probes = itertools.count()
        while low < high:
            probe = next(probes)
            if probe < 4 or probe % 2:
                ahead = (value - low_value) * (high - low) // max(1, high_value - low_value)
                guess = min(low + max(ahead, 0), high - 1)
            else:
                guess = (low + high) // 2
            page = self._page(column, guess)
            if page[-1] < value:
                low, low_value = guess + 1, page[-1]
            elif page[0] >= value:
                high, high_value = guess, page[0]
            else:
                return guess * _PAGE + bisect_left(page, value)
        return min(low * _PAGE, column.length)

    def _scan(self, column: Column, place: int, high: int) -> list[int]:
        values: list[int] = []
        while place < column.length:
            rest = self._page(column, place // _PAGE)[place % _PAGE :]
            values += rest[: bisect_left(rest, high)]
            if rest[-1] >= high:
                break
            place += len(rest)
        return values


def read_array(store: ShardStore, name: str, offset: int, dtype: str, count: int) -> NDArray[np.int64]:
    return np.frombuffer(store.read(name, offset, count * np.dtype(dtype).itemsize), dtype).astype(np.int64)


def never_falls(values: NDArray[np.int64], lowest: int, highest: int) -> bool:
    return not len(values) or bool(lowest <= values[0] and values[-1] <= highest and (values[1:] >= values[:-1]).all())


def _read_page(column: Column, number: int) -> memoryview:
    count, width = min(_PAGE, column.length - number * _PAGE), struct.calcsize(column.code)
    content = column.store.read(column.name, column.offset + width * _PAGE * number, width * count)
    return memoryview(bytes(content)).cast(column.code)
