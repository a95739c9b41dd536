"""Wraps the user's model and mesh in a few calls that take a small batch from the host, for the checks."""

import math
from functools import partial

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from longstride.data.batch import Batch
from longstride.trainer.config import Config
from longstride.trainer.config.loader import with_overrides
from longstride.trainer.engine.forward import logits, token_losses
from longstride.trainer.evaluation.generation import open_decoder
from longstride.trainer.parallel.axes import batch_parts, passes
from longstride.trainer.parallel.mesh import batch_sharding
from longstride.trainer.state import TrainState
from longstride.trainer.step import StepMetrics, make_step, place_requests

ROWS = 2


class Subject:
    """Every rank passes the same batch of `ROWS` rows, which are repeated until each device and microbatch has one."""

    def __init__(self, config: Config, mesh: Mesh, state: TrainState) -> None:
        self.config, self._mesh, self._state = config, mesh, state
        self._rows = math.lcm(ROWS, batch_parts(mesh.shape) * passes(mesh.shape, config.train.microbatches))
        self._step = make_step(config, mesh)
        # Use one all-to-all. Otherwise other tokens could push a token into a later one, which rounds differently.
        if experts := config.model.experts:
            config = with_overrides(config, [f"model.experts.exchange_capacity={experts.count}"])
        losses = partial(token_losses, config.model, mesh)
        self._losses = jax.jit(
            lambda *inputs: losses(*inputs)[:ROWS], out_shardings=NamedSharding(mesh, PartitionSpec())
        )

    def losses(self, batch: Batch) -> np.ndarray:
        """The loss of each position, scored or not."""
        return np.asarray(self._losses(self._state.params, self._spread(batch)))

    def logits_both_ways(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns one document's float32 logits from a full pass, and from decoding a token at a time."""
        model = with_overrides(self.config, ["model.compute_dtype=float32", "model.attention=auto"]).model
        row, params, everywhere = tokens[None], self._state.params, NamedSharding(self._mesh, PartitionSpec())
        batch = Batch(row, row, np.arange(len(tokens), dtype=np.int32)[None], np.ones_like(row), row >= 0)
        whole = jax.jit(lambda *inputs: logits(model, self._mesh, *inputs)[0], out_shardings=everywhere)
        decoder = open_decoder(model, self._mesh, params, len(tokens))
        return np.asarray(whole(params, self._spread(batch))), np.array([decoder.read([token]) for token in tokens])

    def step(self, batch: Batch, lr: float) -> StepMetrics:
        """Runs the same compiled step as training."""
        no_requests = place_requests(self._mesh, 0)
        self._state, metrics = self._step(self._state, self._spread(batch), np.float32(lr), no_requests)
        return StepMetrics(*jax.device_get(metrics))

    def _spread(self, batch: Batch) -> Batch:
        return Batch(*(_on_devices(array, self._rows, batch_sharding(self._mesh)) for array in batch))


def _on_devices(array: np.ndarray, rows: int, sharding: NamedSharding) -> jax.Array:
    origins = np.arange(rows) % len(array)
    return jax.make_array_from_callback(
        (rows, *array.shape[1:]), sharding, lambda index: array[origins[(index or ())[:1]]]
    )
