"""Sequence packing: turns windows of seq_len + 1 tokens and their document boundaries into a batch."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from longstride.data.batch import Batch
from longstride.data.config import DataConfig


@dataclass(frozen=True)
class Packing:
    """The effects of a document boundary. `stream` packing has none of them, and `document` packing has all three."""

    mask_attention: bool
    reset_positions: bool
    mask_loss: bool

    @classmethod
    def of(cls, config: DataConfig) -> Self:
        choices = (config.mask_attention, config.reset_positions, config.mask_loss)
        return cls(*(config.packing == "document" if choice is None else choice for choice in choices))

    @property
    def needs_boundaries(self) -> bool:
        return self.mask_attention or self.reset_positions or self.mask_loss

    def __str__(self) -> str:
        chosen = [name for name, on in vars(self).items() if on]
        return {0: "stream", 3: "document"}.get(len(chosen), f"stream with {' and '.join(chosen)}")


class Windows(NamedTuple):
    """Rows as they are read, each of shape [rows, seq + 1]."""

    tokens: NDArray[Any]
    starts: NDArray[np.bool_] | None
    """Whether each token starts a document. None if boundaries were not requested."""
    scored: NDArray[np.bool_] | None = None
    """Whether each token is scored as a label, if a source has a rule of its own for that."""


def pack(windows: Windows, packing: Packing) -> Batch:
    """Turns windows into a batch. Arrays that are the same for every batch are shared, and read-only."""
    tokens, labels = windows.tokens[:, :-1].astype(np.int32), windows.tokens[:, 1:].astype(np.int32)
    positions, segment_ids, loss_mask = _unbroken(*tokens.shape)
    if windows.scored is not None:
        loss_mask = windows.scored[:, 1:].copy()
    if windows.starts is None or not packing.needs_boundaries:
        return Batch(tokens, labels, positions, segment_ids, loss_mask)

    opens = windows.starts[:, :-1].copy()
    opens[:, 0] = True
    firsts = np.flatnonzero(opens)
    lengths = np.append(firsts[1:], opens.size) - firsts
    columns = (firsts % tokens.shape[1]).astype(np.int32)
    if packing.reset_positions:
        offsets = np.repeat(columns, lengths).reshape(tokens.shape)
        positions = np.subtract(positions[:1], offsets, out=offsets)
    if packing.mask_attention:
        numbers = np.arange(len(firsts), dtype=np.int32)
        first_of_row = np.maximum.accumulate(numbers * (columns == 0))
        segment_ids = np.repeat(numbers - first_of_row + 1, lengths).reshape(tokens.shape)
    if packing.mask_loss and windows.scored is None:
        loss_mask = ~windows.starts[:, 1:]
    return Batch(tokens, labels, positions, segment_ids, loss_mask)


@functools.lru_cache(maxsize=2)
def _unbroken(rows: int, seq: int) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.bool_]]:
    positions = np.tile(np.arange(seq, dtype=np.int32), (rows, 1))
    arrays = positions, np.ones((rows, seq), np.int32), np.ones((rows, seq), np.bool_)
    for array in arrays:
        array.flags.writeable = False
    return arrays


def without_spans(batch: Batch, spans: Iterable[tuple[int, int, int]]) -> Batch:
    """Turns spans of the windows, given as (row, first column, stop column), into padding that keeps none of the text.

    The batch's arrays are changed in place. The read-only arrays of ones that `pack` shares are copied first.
    """
    if not (spans := list(spans)):
        return batch
    tokens, labels, positions, segments, scored = batch
    segments, scored = (each if each.flags.writeable else np.ones_like(each) for each in (segments, scored))
    for row, first, stop in spans:
        before = first and first - 1
        tokens[row, first:stop] = segments[row, first:stop] = labels[row, before : stop - 1] = 0
        scored[row, before:stop] = False
    return Batch(tokens, labels, positions, segments, scored)


def without_padding(batch: Batch, pad_ids: NDArray[np.int64]) -> Batch:
    """Masks the padding of best-fit packing. `pad_ids` has each row's EOS, or -1 if its source is not padded."""
    is_pad = batch.tokens == pad_ids[:, None]
    trailing = np.logical_and.accumulate(is_pad[:, ::-1], axis=1)[:, ::-1]
    kept = np.ones(is_pad.shape, np.bool_)
    kept[:, 1:] = ~trailing[:, :-1]  # The first of them ends a document.
    return batch._replace(
        positions=batch.positions * kept, segment_ids=batch.segment_ids * kept, loss_mask=batch.loss_mask & ~is_pad
    )
