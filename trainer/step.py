"""One training step: a pure function of the state and a batch, compiled as one program."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from longstride.data.base.units import format_bytes
from longstride.data.batch import Batch
from longstride.trainer.checkpoint.format.fingerprint import fingerprint
from longstride.trainer.config import Config
from longstride.trainer.costs.memory import Remat
from longstride.trainer.distributed.gauges import GAUGE_MASKS
from longstride.trainer.engine import qk_clip
from longstride.trainer.engine.extras import next_state
from longstride.trainer.engine.gradients import loss_and_gradients
from longstride.trainer.engine.training_spec import compiler_options, step_memory, training_spec, usable_memory
from longstride.trainer.metrics.expert_load import ExpertLoad
from longstride.trainer.model.attention import crowded_rows
from longstride.trainer.model.compute_spec import ComputeSpec
from longstride.trainer.model.params import Params
from longstride.trainer.model.random import Key
from longstride.trainer.parallel.axes import AXES
from longstride.trainer.parallel.mesh import batch_sharding
from longstride.trainer.state import (
    TrainState,
    abstract_state,
    adjust_loss_scale,
    apply_gradients,
    state_shardings,
    without_frozen,
)

log = logging.getLogger(__name__)
LayerNorms = dict[str, dict[str, Array]]
"""Norms by kind (gradient, weight or update), and then by top-level weight name. A stack has one for each layer."""


class StepMetrics(NamedTuple):
    """What a step reports. Every device holds the same values."""

    loss: Array
    grad_norm: Array
    """The norm before clipping."""
    targets: Array
    skipped: Array
    loss_scale: Array
    batch_hash: Array
    requests: Array
    """The bitwise OR of all devices' requests, so that hosts learn of each other's without a round trip."""
    crowded_rows: Array
    """How many rows have too many documents for one call of cuDNN."""
    recomputed: Array
    """The FLOPs that activation checkpointing (`model.remat`) repeated, as a share of the model's FLOPs."""
    row_losses: Array
    """Each row's loss, summed over its targets. The host knows which source a row came from."""
    row_targets: Array
    largest_logit: Array
    """The output layer's largest logit at a scored position."""
    expert_load: ExpertLoad | None = None
    row_witnesses: Array | None = None
    """With `divergence.replay_every`, a checksum of each row's results that does not depend on where it ran."""
    layer_norms: LayerNorms | None = None
    """A separate program measures these: see run/diagnostics.py."""
    mtp_loss: Array | None = None
    largest_attention_logit: Array | None = None
    """With QK-clip, the largest attention logit before clipping."""


def step_function(
    config: Config, mesh: Mesh, remat: Remat | None = None, crowded: bool = True
) -> Callable[[TrainState, Batch, Array, Array], tuple[TrainState, StepMetrics, Params]]:
    """Returns `step(state, batch, lr, requests) -> (state, metrics, gradients)`, for use under `jit`.

    With `crowded=False` the step is faster on a GPU, but correct only for a batch that `has_crowded_rows` clears.
    """
    scales_loss = config.model.compute_dtype == "float16"

    def step(state: TrainState, batch: Batch, lr: Array, requests: Array) -> tuple[TrainState, StepMetrics, Params]:
        key = jnp.stack(Key(*state.key).fold(state.step))
        scale = state.loss_scale if scales_loss else 1.0
        memory = step_memory(config, mesh, batch.tokens.shape)
        kept = remat or memory.remat(usable_memory(config, mesh))
        loss, gradients, by_token = loss_and_gradients(config, mesh, state.params, batch, key, scale, kept, crowded)
        norm = optax.tree.norm(without_frozen(config, gradients))
        state = apply_gradients(config, mesh, state, gradients, norm, lr)
        moves = jnp.isfinite(norm) & (lr > 0)
        params, load = next_state(config, state.params, gradients, moves)
        params, largest_attention_logit = qk_clip.clip(config, params, gradients, moves)
        state = state._replace(params=params)
        if scales_loss:
            state = adjust_loss_scale(config.optimizer, state, jnp.isfinite(norm))
        metrics = StepMetrics(
            loss=loss,
            grad_norm=norm,
            targets=batch.loss_mask.sum(),
            skipped=~jnp.isfinite(norm),
            loss_scale=jnp.float32(scale),
            batch_hash=fingerprint(jnp.stack(batch, dtype=jnp.int32)),
            requests=_combined(requests),
            crowded_rows=jnp.int32(crowded_rows(training_spec(config, mesh), batch.segment_ids)),
            recomputed=jnp.float32(memory.recomputed(kept)),
            row_losses=by_token.loss.sum(axis=1, where=batch.loss_mask),
            row_targets=batch.loss_mask.sum(axis=1),
            largest_logit=by_token.largest_logit.max(where=batch.loss_mask, initial=-jnp.inf),
            expert_load=load,
            row_witnesses=None if by_token.witness is None else by_token.witness.sum(axis=1),
            mtp_loss=None if by_token.mtp_loss is None else by_token.mtp_loss.sum(),
            largest_attention_logit=largest_attention_logit,
        )
        return state._replace(step=state.step + 1), metrics, gradients

    return step


def make_step(config: Config, mesh: Mesh, remat: Remat | None = None, crowded: bool = True) -> jax.stages.Wrapped:
    """`step(state, batch, lr, requests) -> (state, metrics)`. It donates the state."""

    def step(state: TrainState, batch: Batch, lr: Array, requests: Array) -> tuple[TrainState, StepMetrics]:
        return step_function(config, mesh, remat, crowded)(state, batch, lr, requests)[:2]

    states, everywhere = state_shardings(config, mesh), NamedSharding(mesh, PartitionSpec())
    inputs = (states, batch_sharding(mesh), everywhere, NamedSharding(mesh, PartitionSpec(AXES)))
    outputs, options = (states, everywhere), compiler_options(training_spec(config, mesh))
    return jax.jit(step, in_shardings=inputs, out_shardings=outputs, donate_argnums=0, compiler_options=options)


def trace_step(
    config: Config, mesh: Mesh, shape: tuple[int, int], remat: Remat | None = None, crowded: bool = True
) -> jax.stages.Traced:
    """Traces the step for a batch of this shape, without allocating any array."""
    ids, mask = jax.ShapeDtypeStruct(shape, "int32"), jax.ShapeDtypeStruct(shape, "bool")
    lr, requests = jax.ShapeDtypeStruct((), "float32"), jax.ShapeDtypeStruct((mesh.size,), "int32")
    step = make_step(config, mesh, remat, crowded)
    return step.trace(abstract_state(config, mesh), Batch(ids, ids, ids, ids, mask), lr, requests)


def compile_step(
    config: Config,
    mesh: Mesh,
    shape: tuple[int, int],
    compile: Callable[[jax.stages.Lowered], jax.stages.Compiled] = jax.stages.Lowered.compile,
    crowded: bool = True,
) -> tuple[jax.stages.Compiled, Remat]:
    """Compiles the step. If `remat: auto` underestimated the memory, it compiles again and keeps fewer activations."""
    memory, usable = step_memory(config, mesh, shape), usable_memory(config, mesh)
    remat = memory.remat(usable)
    while True:
        compiled = compile(trace_step(config, mesh, shape, remat, crowded).lower())
        if usable is None or (excess := sum(device_bytes(compiled)) - usable) <= 0:
            return compiled, remat
        less = memory.remat(memory.estimate(remat, usable).total - excess - usable / 100)
        if less == remat:
            return compiled, remat
        log.info(f"The step needs {format_bytes(excess)} too much memory, so it is compiled again to keep less.")
        remat = less


def has_crowded_rows(spec: ComputeSpec, batch: Batch) -> bool:
    """Whether a row has too many documents for cuDNN. It waits for the devices. On GPUs all ranks must call it."""
    return spec.caps_documents and bool(jax.jit(crowded_rows, static_argnums=0)(spec, batch.segment_ids))


def place_requests(mesh: Mesh, requests: int) -> Array:
    """The step's last argument: this process's requests, once for each of its devices."""
    sharding = NamedSharding(mesh, PartitionSpec(AXES))
    return jax.make_array_from_callback((mesh.size,), sharding, lambda _: np.full(1, requests, np.int32))


def device_bytes(compiled: jax.stages.Compiled) -> tuple[int, int]:
    """The bytes that one device needs for the step's arguments and results, and for its temporaries."""
    memory: Any = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return held, memory.temp_size_in_bytes


def _combined(requests: Array) -> Array:
    """ORs the eight request bits over all devices, as a maximum since GPUs have no OR all-reduce. Each gauge in the
    higher bits gets its maximum too."""
    masks = np.array([*(1 << np.arange(8)), *GAUGE_MASKS], np.int32)
    return (requests[:, None] & masks).max(axis=0).sum()
