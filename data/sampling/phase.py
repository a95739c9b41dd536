"""A phase is a range of steps with the same settings. This computes what each of its rows reads, in closed form."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from longstride.data.sampling.mixture import Mixture, shares
from longstride.data.sampling.permutation import Permutation, window_at
from longstride.data.sampling.schedule import Settings

LARGEST = 2**100
"""An upper bound on every count in a valid recipe."""


class Row(NamedTuple):
    source: str
    start: int
    """The index of the row's first token in the source. The row reads seq_len + 1 tokens."""
    epoch: int
    window: int


@dataclass(frozen=True)
class Phase:
    first_step: int
    tokens_before: int
    settings: Settings
    windows: dict[str, int]
    """The number of windows in each source of the data mixture, at this sequence length."""
    origins: dict[str, Fraction]
    """The epochs of each source that had been read when this data mixture began."""
    first_row: int
    """The rows that this data mixture had given before `first_step`. A new batch size or a skip does not reset it."""

    @functools.cached_property
    def _mixture(self) -> Mixture:
        return Mixture(self.settings.weights)

    @functools.cached_property
    def _cursors(self) -> dict[str, int]:
        """Each source's starting cursor, in windows. A new sequence length keeps its fraction of the epoch."""
        return {name: math.ceil(self.origins.get(name, 0) * count) for name, count in self.windows.items()}

    def is_valid(self, sources: Iterable[str]) -> bool:
        """Whether the phase, which may come from a damaged file, is possible for a run of these sources."""
        settings = self.settings
        sizes = settings.batch_size, settings.seq_len, self.first_step, *self.windows.values()
        places: list[int | Fraction] = [self.tokens_before, self.first_row, *self.origins.values()]
        return (
            set() < settings.weights.keys() == self.windows.keys() <= set(sources)
            and all(0 < weight < math.inf for weight in settings.weights.values())
            and all(0 < size < LARGEST for size in sizes)
            and all(0 <= place < LARGEST for place in places)
        )

    def rows(self, step: int, numbers: Iterable[int]) -> list[Row]:
        first, seed, seq_len = self._rows_after(step - 1), self.settings.seed, self.settings.seq_len
        rows = []
        for number in numbers:
            source, earlier = self._mixture.pick(first + number)
            epoch, turn = divmod(self._cursors[source] + earlier, self.windows[source])
            window = window_at(self.windows[source], seed, source, epoch, turn)
            rows.append(Row(source, window * seq_len, epoch, window))
        return rows

    def sources(self, step: int) -> list[str]:
        """The source of each row of a step."""
        return [self._mixture.pick(row)[0] for row in range(self._rows_after(step - 1), self._rows_after(step))]

    def readers(self, source: str, first: int, stop: int, last_step: int) -> Iterator[tuple[int, int]]:
        """The steps up to `last_step`, and their rows, that read any of a source's tokens in [first, stop)."""
        if source not in self.windows:
            return
        size, seq_len, cursor = self.windows[source], self.settings.seq_len, self._cursors[source]
        windows = np.arange(max(first - 1, 0) // seq_len, min((stop - 1) // seq_len + 1, size), dtype=np.uint64)
        begin, end = (cursor + self._counts_after(step)[source] for step in (self.first_step - 1, last_step))
        for epoch in range(begin // size, -(-end // size)):
            for turn in Permutation(size, self.settings.seed, source, epoch).inverse(windows).tolist():
                if begin <= epoch * size + turn < end:
                    row = self._mixture.row_of(source, epoch * size + turn - cursor) - self.first_row
                    yield self.first_step + row // self.settings.batch_size, row % self.settings.batch_size

    def tokens_after(self, step: int) -> int:
        return self.tokens_before + (self._rows_after(step) - self.first_row) * self.settings.seq_len

    def tokens_drawn(self, step: int) -> dict[str, int]:
        """The tokens drawn from each source within this phase."""
        before, after = self._counts_after(self.first_step - 1), self._counts_after(step)
        return {name: (after[name] - before[name]) * self.settings.seq_len for name in after}

    def epochs_after(self, step: int) -> dict[str, Fraction]:
        """Each source's cursor in epochs, skipped windows included."""
        counts = self._counts_after(step)
        moved = {
            name: Fraction(self._cursors[name] + rows, self.windows[name]) for name, rows in counts.items() if rows
        }
        return self.origins | moved

    def followed_by(self, step: int, settings: Settings, windows: Mapping[str, int]) -> "Phase":
        """The phase that takes over after `step`, with each source going on from its cursor."""
        old = self.settings
        if (shares(old.weights), old.seq_len) == (shares(settings.weights), settings.seq_len):
            origins, first_row = self.origins, self._rows_after(step)
        else:
            origins, first_row = self.epochs_after(step), 0
        return Phase(step + 1, self.tokens_after(step), settings, dict(windows), origins, first_row)

    def _rows_after(self, step: int) -> int:
        return self.first_row + (step + 1 - self.first_step) * self.settings.batch_size

    def _counts_after(self, step: int) -> dict[str, int]:
        return self._mixture.counts(self._rows_after(step))
