"""The Grain pipeline: one element is one process's rows of one step, made ahead of time in a background thread."""

import sys
from typing import Any, NamedTuple, Self

from longstride.data.batch import Batch
from longstride.data.cache.node import NodeCache
from longstride.data.config import DataConfig
from longstride.data.corpus.catalog import Catalog
from longstride.data.sampling.recipe import Recipe
from longstride.data.sampling.step_reader import RowChoice, StepReader


class Loaded(NamedTuple):
    """What a `Loader` yields: a step's number, from 1, its batch, and the state from which to resume after it."""

    step: int
    batch: Batch
    state: dict[str, Any]
    """The state of Grain's iterator after this batch. It is valid for any host count and prefetch depth."""


def state_after(step: int) -> dict[str, Any]:
    return {"next_index": step}


class _Batches:
    """Grain's random-access source. Element i is step i + 1."""

    def __init__(self, steps: StepReader, cache: NodeCache | None, last_step: int) -> None:
        self._steps, self._cache, self._last_step = steps, cache, last_step

    def __len__(self) -> int:
        return self._last_step

    def __getitem__(self, index: int) -> Batch:
        request = self._steps.request(index + 1)
        windows = self._cache.read(index + 1, request) if self._cache else self._steps.fetch(request)
        return self._steps.batch(request, windows)


class Loader:
    """A prefetching iterator of `(step, batch, state)`, up to `last_step`. A read error is raised at its own step.

    `rows(batch_size)` gives the rows that this process needs. Pass an earlier `state` to resume after that step, on any
    number of hosts.
    """

    def __init__(
        self,
        recipe: Recipe,
        catalog: Catalog,
        config: DataConfig,
        *,
        vocab_size: int,
        rows: RowChoice = range,
        state: dict[str, Any] | None = None,
        last_step: int | None = None,
    ) -> None:
        import grain  # It imports JAX, where that is installed.

        state = state or state_after(0)
        self._step: int = state["next_index"]
        last_step = sys.maxsize if last_step is None else max(last_step, self._step)
        self._steps = StepReader(recipe, catalog, config, vocab_size, rows)
        self._cache = NodeCache(self._steps, config.cache, self._step, last_step) if config.cache.dir else None
        options = grain.ReadOptions(num_threads=min(config.prefetch, 1), prefetch_buffer_size=config.prefetch)
        batches = grain.MapDataset.source(_Batches(self._steps, self._cache, last_step))
        self._iterator = iter(batches.to_iter_dataset(options))
        self._iterator.set_state(state)
        self._iterator.start_prefetch()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Loaded:
        batch = next(self._iterator)
        self._step += 1
        if self._cache:
            self._cache.consumed(self._step)
        return Loaded(self._step, batch, self._iterator.get_state())

    def stats(self) -> dict[str, float]:
        """Bytes read from the shards' store so far, and how many steps the cache holds beyond the current one."""
        ahead = max(self._cache.ready_step - self._step, 0) if self._cache else 0
        return {"bytes_fetched": self._steps.reader.files.bytes_fetched, "cached_steps": ahead}

    def close(self) -> None:
        """Stops the background threads and closes the files."""
        self._iterator.close()
        if self._cache:
            self._cache.close()
        self._steps.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
