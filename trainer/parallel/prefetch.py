"""Puts each global batch on the devices before the step wants it. A process reads only its own devices' rows."""

import functools
from collections import deque
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from longstride.data.base.errors import LongstrideError
from longstride.data.batch import Batch
from longstride.data.pipeline import Loader
from longstride.data.sampling.recipe import Recipe
from longstride.trainer.parallel.mesh import batch_sharding


class DeviceBatch(NamedTuple):
    batch: Batch
    iterator: dict[str, Any]
    """The iterator's state as of this batch, whatever has been prefetched since."""


class DevicePrefetcher:
    """Holds `depth` batches. So a batch that cannot be read is known some steps before its turn, in time for all
    processes to save and stop."""

    def __init__(self, loader: Loader, recipe: Recipe, mesh: Mesh, depth: int) -> None:
        self._loader, self._recipe, self._mesh, self._depth = loader, recipe, mesh, depth
        self._ready: deque[DeviceBatch] = deque()
        self._segment_ids: deque[np.ndarray] = deque()
        self.error: LongstrideError | None = None

    def fill(self) -> None:
        while len(self._ready) < self._depth and self.error is None:
            try:
                loaded = next(self._loader)
            except StopIteration:
                return
            except LongstrideError as error:
                self.error = error
            else:
                batch_size, _ = self._recipe.shape(loaded.step)
                self._ready.append(DeviceBatch(to_devices(loaded.batch, self._mesh, batch_size), loaded.state))
                self._segment_ids.append(loaded.batch.segment_ids)

    def take(self) -> DeviceBatch:
        self._segment_ids.popleft()
        return self._ready.popleft()

    def segment_ids(self, ahead: int) -> np.ndarray | None:
        """This process's segment ids, `ahead` batches after the one taken last. None if there is no such batch."""
        return self._segment_ids[ahead - 1] if ahead <= len(self._segment_ids) else None

    def raise_error(self) -> None:
        if self.error is not None:
            raise self.error


def local_rows(mesh: Mesh, batch_size: int) -> list[int]:
    return [row for start, (size, _) in _blocks(mesh, batch_size).items() for row in range(start, start + size)]


def to_devices(batch: Batch, mesh: Mesh, batch_size: int) -> Batch:
    """Builds the global arrays from this process's rows, which are in the order of `local_rows`."""
    sharding, blocks = batch_sharding(mesh), _blocks(mesh, batch_size)

    def place(rows: np.ndarray) -> jax.Array:
        def block(index: tuple[slice, ...] | None) -> np.ndarray:
            size, offset = blocks[(index and index[0].start) or 0]
            return rows[offset : offset + size]

        return jax.make_array_from_callback((batch_size, rows.shape[1]), sharding, block)

    return Batch(*map(place, batch))


@functools.lru_cache(maxsize=16)
def _blocks(mesh: Mesh, batch_size: int) -> dict[int, tuple[int, int]]:
    """For each run of rows that a local device holds, by its first row: its size, and its offset among local rows."""
    indices = batch_sharding(mesh).addressable_devices_indices_map((batch_size, 1)).values()
    bounds = sorted({index[0].indices(batch_size)[:2] for index in indices if index})
    return {start: (stop - start, number * (stop - start)) for number, (start, stop) in enumerate(bounds)}
