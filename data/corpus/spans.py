"""Sets of documents as spans of tokens, [start, stop), and a fast search for the spans that overlap a row."""

import base64
import zlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from longstride.data.base.errors import InputError

Spans = NDArray[np.int64]
"""[documents, 2], sorted."""


def joined(parts: Iterable[Spans]) -> Spans:
    """Returns the union of several sets, sorted and without empty or repeated spans."""
    spans = np.concatenate([np.zeros((0, 2), np.int64), *parts])
    spans = spans[np.lexsort(spans.T[::-1])]
    return spans[np.diff(spans, axis=0, prepend=-1).any(axis=1) & (spans[:, 0] < spans[:, 1])]


def without(spans: Spans, others: Spans) -> Spans:
    """Returns the spans that do not lie within any of `others`."""
    reach = np.maximum.accumulate(np.append(-1, others[:, 1]))
    return spans[reach[np.searchsorted(others[:, 0], spans[:, 0], side="right")] < spans[:, 1]]


def to_text(spans: Spans) -> str:
    """Encodes spans compactly for JSON: their gaps and lengths, split into byte planes and compressed."""
    planes = np.diff(spans.ravel(), prepend=0).astype("<i8").view(np.uint8).reshape(-1, 8).T
    return base64.b64encode(zlib.compress(planes.tobytes(), 1)).decode()


def from_text(text: str) -> Spans:
    try:
        planes = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8).reshape(8, -1)
        return np.cumsum(planes.T.copy().view("<i8"), dtype=np.int64).reshape(-1, 2)
    except (ValueError, zlib.error) as error:
        raise InputError(
            f"The documents in a run's recipe.json, or in a shard's .redacted.json, cannot be read: {error}."
        ) from error


class SpanFinder:
    """Finds the spans in a batch. For each source it takes sets of spans, each with the step from which it applies."""

    def __init__(self, sets: Mapping[str, Sequence[tuple[int, Spans]]]) -> None:
        self._tables = {name: _table(some) for name, some in sets.items() if any(len(spans) for _, spans in some)}

    def __bool__(self) -> bool:
        return bool(self._tables)

    def within(self, places: Iterable[tuple[str, int]], length: int, step: int) -> Iterator[tuple[int, int, int]]:
        """Yields (row, first column, stop column) for each overlap of a row with a span."""
        for row, (name, first) in enumerate(places):
            if table := self._tables.get(name):
                last_end, shift, buckets, reach, entries = table
                if first >= last_end:
                    continue
                low, high, stop = buckets[first >> shift], buckets[(first >> shift) + 1], first + length
                at = 3 * (bisect_right(reach, first, low, high) if high - low > 4 else low)
                while (start := entries[at]) < stop:
                    if (end := entries[at + 1]) > first and entries[at + 2] <= step:
                        yield row, start - first if start > first else 0, end - first if end < stop else length
                    at += 3


def _table(sets: Sequence[tuple[int, Spans]]) -> tuple[int, int, memoryview, memoryview, memoryview]:
    """Builds the search index: the sorted spans with their steps, and the furthest end so far at each. The source is
    cut into about as many buckets as it has spans, so a search looks at few entries however long the list is."""
    entries = np.concatenate([np.column_stack([spans, np.full(len(spans), step)]) for step, spans in sets])
    entries = entries[np.argsort(entries[:, 0], kind="stable")]
    reach = np.maximum.accumulate(entries[:, 1])
    shift = (int(reach[-1]) // len(reach)).bit_length()
    buckets = np.searchsorted(reach, np.arange((int(reach[-1]) >> shift) + 2) << shift, side="right")
    return int(reach[-1]), shift, buckets.data, reach.data, np.append(entries, np.iinfo(np.int64).max).data
