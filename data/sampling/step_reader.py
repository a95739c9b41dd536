"""Reads one process's rows of a step directly from the shards."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from longstride.data.base.errors import InputError
from longstride.data.batch import Batch
from longstride.data.config import DataConfig
from longstride.data.corpus.catalog import Catalog
from longstride.data.corpus.reader import Place, RowReader
from longstride.data.packing import Packing, Windows, pack, without_padding, without_spans
from longstride.data.sampling.exclusions import excluded_spans
from longstride.data.sampling.recipe import Recipe

RowChoice = Callable[[int], Sequence[int]]
"""From a global batch size to the rows that this process needs."""


class RowsRequest(NamedTuple):
    places: list[Place]
    length: int
    packing: Packing
    ruled: tuple[str, ...]
    """The sources whose own loss rule holds at this step."""
    step: int


class StepReader:
    def __init__(
        self, recipe: Recipe, catalog: Catalog, config: DataConfig, vocab_size: int | None, rows: RowChoice = range
    ) -> None:
        self.recipe, self.catalog, self.vocab_size = recipe, catalog, vocab_size
        self.rows = functools.cache(lambda batch_size: _checked(rows(batch_size), batch_size))
        self.reader = RowReader(catalog.sources, config, vocab_size)
        self._excluded = excluded_spans(recipe.stocks)

    def request(self, step: int) -> RowsRequest:
        phase = self.recipe.phase_at(step)
        if absent := phase.windows.keys() - self.catalog.sources.keys():
            raise InputError(f"Step {step:,} reads source {min(absent)}, which is no longer among data.sources.")
        rows = phase.rows(step, self.rows(phase.settings.batch_size))
        ruled = tuple(
            name
            for name in sorted(phase.windows)
            if (rule := self.recipe.stocks[name].loss) and rule.first_step <= step
        )
        return RowsRequest([row[:2] for row in rows], phase.settings.seq_len + 1, phase.settings.packing, ruled, step)

    def fetch(self, request: RowsRequest) -> Windows:
        windows = self.reader.read(request.places, request.length, boundaries=request.packing.needs_boundaries)
        return self.reader.with_scoring(windows, request.places, request.ruled, request.packing.mask_loss)

    def batch(self, request: RowsRequest, windows: Windows) -> Batch:
        batch, sources = pack(windows, request.packing), self.catalog.sources
        if pads := {name: s.tokenizer.eos_id for name, s in sources.items() if s.row_length and s.tokenizer}:
            batch = without_padding(batch, np.array([pads.get(name, -1) for name, _ in request.places]))
        if self._excluded:
            batch = without_spans(batch, self._excluded.within(request.places, request.length, request.step))
        return batch

    def close(self) -> None:
        self.reader.close()


def _checked(rows: Sequence[int], batch_size: int) -> list[int]:
    numbers = list(map(int, rows))
    if not numbers or min(numbers) < 0 or max(numbers) >= batch_size:
        raise InputError(f"A process must read at least one row of a batch, and its rows are 0 to {batch_size - 1}.")
    return numbers
