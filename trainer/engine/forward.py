"""The forward pass alone on a mesh, for evaluation and sampling. All of it is for use under `jit`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from longstride.data.batch import Batch
from longstride.trainer.config.model import ModelConfig
from longstride.trainer.engine import head
from longstride.trainer.engine.extras import attach
from longstride.trainer.engine.layer_loop import LayerLoop
from longstride.trainer.engine.layer_weights import Arrays, gather_outer
from longstride.trainer.kernels import cross_entropy
from longstride.trainer.model import slots, vocabulary
from longstride.trainer.model.compute_spec import ComputeSpec, compute_spec
from longstride.trainer.model.context import Context, Extras
from longstride.trainer.model.params import Params, param_specs
from longstride.trainer.model.part_module import PartModule
from longstride.trainer.parallel.axes import BATCH_AXES

TOKENS = PartitionSpec(BATCH_AXES, "context")
"""How the mesh splits a [rows, seq] array."""


def token_losses(
    config: ModelConfig,
    mesh: Mesh,
    params: Params,
    batch: Batch,
    measure: Callable[..., Array] = cross_entropy.token_losses,
) -> Array:
    """Each token's loss as float32 [rows, seq], plus any axis that `measure` adds. No dropout, z-loss or mask
    applies."""
    spec = compute_spec(config, mesh)

    def on_device(params: Params, batch: Batch) -> Array:
        hidden, outer = hidden_states(spec, params, batch.tokens, context_of(spec, batch))
        losses = measure(head.softmax_of(spec), head.logits_of(spec, outer), hidden, batch.labels.ravel())
        return losses.reshape(*batch.labels.shape, *losses.shape[1:])

    losses: Array = on_each_device(on_device, mesh, (param_specs(spec), TOKENS), TOKENS)(params, padded(spec, batch))
    return losses[:, : batch.tokens.shape[1]]


def logits(config: ModelConfig, mesh: Mesh, params: Params, batch: Batch) -> Array:
    """The logits as float32 [rows, seq, vocab_size], with no dropout."""
    spec = compute_spec(config, mesh)

    def on_device(params: Params, batch: Batch) -> Array:
        hidden, outer = hidden_states(spec, params, batch.tokens, context_of(spec, batch))
        return head.logits_of(spec, outer)(hidden).reshape(*batch.tokens.shape, -1)

    run = on_each_device(on_device, mesh, (param_specs(spec), TOKENS), PartitionSpec(*TOKENS, "tensor"))
    found: Array = run(params, padded(spec, batch))
    return found[:, : batch.tokens.shape[1], : config.vocab_size]


def hidden_states(spec: ComputeSpec, params: Params, tokens: Array, context: Context) -> tuple[Array, Arrays]:
    """One device's final hidden states, and the weights outside the layers. Here `pipeline` acts as more `fsdp`."""
    outer = gather_outer(spec, params)
    x = vocabulary.embed(spec, outer["embedding"], tokens)
    for layers in loop_ranges(spec.model):
        x = LayerLoop(spec, params, layers).apply(x, context)
    return final_norm(spec, x, outer, context), outer


def final_norm(
    spec: ComputeSpec, x: Array, weights: Arrays, context: Context, slot: slots.Slot = slots.FINAL_NORM
) -> Array:
    """Applies the last norm, and then all-gathers the tokens along `tensor`."""
    extras = Extras()
    normed = PartModule(spec, slot, weights)(x, context, extras)
    return spec.sharding.gather_tokens(attach(normed, extras, weights, context))


def loop_ranges(model: ModelConfig) -> list[range]:
    """Leading dense layers have a loop of their own, so that the pattern of the others can repeat."""
    return [layers for layers in (range(model.leading_layers), range(model.leading_layers, model.layers)) if layers]


def context_of(spec: ComputeSpec, batch: Batch) -> Context:
    """The `Context` for this device's part of a batch."""
    whole = spec.sharding.whole_rows(batch.segment_ids)
    return Context.of(spec.model, batch.segment_ids, batch.positions)._replace(row_segment_ids=whole)


def on_each_device(function: Callable[..., Any], mesh: Mesh, inputs: Any, outputs: Any) -> Callable[..., Any]:
    return jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)


def padded(spec: ComputeSpec, rows: Any) -> Any:
    """Lengthen [rows, seq] arrays until the devices along `context` and `tensor` can share their tokens equally."""
    devices = spec.sharding.size("context") * spec.sharding.size("tensor")
    return jax.tree.map(lambda array: jnp.pad(array, [(0, 0), (0, -array.shape[1] % devices)]), rows)
