"""Cuts a validation set into batches in which each target occurs exactly once. Imports no JAX."""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from longstride.data.batch import Batch
from longstride.data.corpus.reader import RowReader
from longstride.data.corpus.source import Source
from longstride.data.corpus.spans import SpanFinder
from longstride.data.packing import Packing, Windows, pack, without_spans
from longstride.trainer.metrics.events import Record

_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Split:
    """Windows are cut as in training and read in order, but the short one at the end is kept, and padded."""

    source: Source
    seq_len: int
    packing: Packing
    max_tokens: int | None

    @property
    def windows(self) -> int:
        return -(-(self.source.tokens - 1) // self.seq_len)

    @property
    def rows(self) -> int:
        """The number of windows that are evaluated."""
        return self.windows if self.max_tokens is None else min(self.windows, -(-self.max_tokens // self.seq_len))

    def read(self, reader: RowReader, rows: Sequence[int]) -> Batch:
        """Rows past the last are all padding."""
        windows, targets = self._windows(reader, rows, self.packing.needs_boundaries)
        blanked = self._redacted.within([(self.source.name, at) for at in self._firsts(rows)], self.seq_len + 1, 0)
        return padded_after(without_spans(pack(windows, self.packing), blanked), targets)

    def documents(self, reader: RowReader) -> np.ndarray:
        """Returns [rows, seq] with the number of each target's document. A gap in a sampled set ends a document. In a
        set without document boundaries, each window counts as a document."""
        rows = range(self.rows)
        parts = (self._windows(reader, rows[n : n + _ROWS_AT_ONCE], True)[0] for n in rows[::_ROWS_AT_ONCE])
        opens = np.concatenate([part.starts[:, 1:] for part in parts if part.starts is not None])
        opens[1:, 0] |= (np.diff(self._firsts(rows)) > self.seq_len) | (not self.source.boundaries)
        return opens.cumsum(dtype=np.int32).reshape(opens.shape)

    def _firsts(self, rows: Sequence[int]) -> list[int]:
        return [row * self.windows // self.rows * self.seq_len for row in rows]

    def _windows(self, reader: RowReader, rows: Sequence[int], boundaries: bool) -> tuple[Windows, np.ndarray]:
        """Returns the windows, and the number of targets in each."""
        firsts = self._firsts(rows)
        targets = np.array([min(max(self.source.tokens - 1 - first, 0), self.seq_len) for first in firsts])
        tokens = np.zeros((len(rows), self.seq_len + 1), np.int32)
        starts = np.zeros(tokens.shape, bool)
        scored = np.zeros(tokens.shape, bool) if self.source.loss_rule else None
        for length in np.unique(targets[targets > 0]) + 1:
            alike = np.flatnonzero(targets + 1 == length)
            places = [(self.source.name, firsts[row]) for row in alike]
            read = reader.read(places, int(length), boundaries=boundaries)
            tokens[alike, :length] = read.tokens
            starts[alike, :length] = False if read.starts is None else read.starts
            if scored is not None:
                scored[alike, :length] = reader.with_scoring(
                    read, places, [self.source.name], self.packing.mask_loss
                ).scored
        return Windows(tokens, starts, scored), targets

    @functools.cached_property
    def _redacted(self) -> SpanFinder:
        return SpanFinder({self.source.name: [(0, self.source.redacted)]})

    def conditions(self) -> Record:
        """What affects the result, apart from the model and the tokenizer. It has no path, so a set may move."""
        content = hashlib.sha256(" ".join(f"{s.tokens}:{s.sample}" for s in self.source.shards).encode())
        content.update(self.source.redacted.tobytes())
        packing, rule = self.packing, self.source.loss_rule
        return {
            "split": {"content": content.hexdigest()[:16], "tokens": self.source.tokens, "windows": self.rows},
            "packing": {
                "seq_len": self.seq_len,
                "boundaries": self.source.boundary_rule if packing.needs_boundaries else None,
                "reset_positions": packing.reset_positions,
            },
            "mask": {
                "attention": packing.mask_attention,
                "loss": packing.mask_loss,
                **({"rule": str(rule)} if rule else {}),
            },
        }


def padded_after(batch: Batch, lengths: ArrayLike) -> Batch:
    """The batch with all but the first `lengths` positions of each row turned into padding."""
    valid = np.arange(batch.tokens.shape[1]) < np.reshape(lengths, (-1, 1))
    return Batch(*(array * valid for array in batch))
