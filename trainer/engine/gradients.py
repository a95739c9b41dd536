"""The loss of a global batch and its gradient, on a mesh: what `nnx.grad` of `Transformer.loss` gives, but faster."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from longstride.data.batch import Batch
from longstride.trainer.config import Config
from longstride.trainer.costs.memory import LayerGroup, Remat, row_chunks
from longstride.trainer.engine import head
from longstride.trainer.engine.extras import extra_scales
from longstride.trainer.engine.forward import TOKENS, context_of, final_norm, loop_ranges, on_each_device, padded
from longstride.trainer.engine.layer_loop import LayerLoop
from longstride.trainer.engine.layer_passes import Hidden
from longstride.trainer.engine.layer_weights import Arrays, gather_outer, scatter_outer
from longstride.trainer.engine.pipeline import Pipeline
from longstride.trainer.engine.training_spec import step_memory, training_spec, usable_memory
from longstride.trainer.kernels.cross_entropy import TokenStats
from longstride.trainer.model import slots, vocabulary
from longstride.trainer.model.compute_spec import ComputeSpec
from longstride.trainer.model.context import Context
from longstride.trainer.model.params import Params, flatten, nest, param_specs
from longstride.trainer.model.random import Key
from longstride.trainer.parallel.axes import BATCH_AXES, passes

EVERYWHERE = PartitionSpec()
Rows = tuple[Batch, Array, Array]
"""A batch, with each token's weight in the loss and its place in the global batch."""
Sums = tuple[Array, Arrays, list[Any]]
"""The loss, the gradients of the weights outside the layers, and what each loop over layers carries."""
Loops = list[LayerLoop | Pipeline]


def loss_and_gradients(
    config: Config,
    mesh: Mesh,
    params: Params,
    batch: Batch,
    key: Array,
    scale: Array | float = 1.0,
    remat: Remat | None = None,
    crowded: bool = True,
) -> tuple[Array, Params, TokenStats]:
    """The mean over all the batch's targets, however they fall among devices and microbatches; its gradient; and each
    token's own values, [rows, seq]. In the place of a weight that is not trained, the gradient holds its counts.

    `key`, two uint32s, decides the dropout. `scale` keeps a float16 backward pass in range, and is divided out again.
    `crowded` may be false only for a batch that has no `attention.crowded_rows`.
    """
    spec, turns = replace(training_spec(config, mesh), crowded=crowded), passes(mesh.shape, config.train.microbatches)
    sharding, specs, stored = spec.sharding, param_specs(spec), slots.stored_weights(config.model)
    groups = remat or step_memory(config, mesh, batch.tokens.shape).remat(usable_memory(config, mesh))

    def on_device(params: Params, rows: Rows, key: Array, scales: Array) -> tuple[Array, Params, TokenStats]:
        outer, loops = gather_outer(spec, params), _loops(spec, params, groups, accumulates=turns > 1)

        def context(batch: Batch, _: Array, places: Array) -> Context:
            keys = Key(*key).fold(sharding.own_tokens(places.ravel())) if config.model.dropout else None
            return context_of(spec, batch)._replace(dropout_keys=keys, extra_scales=scales)

        def add(sums: Sums, rows: Rows) -> tuple[Sums, TokenStats]:
            contexts = tuple(context(*chunk) for chunk in _chunks(rows, row_chunks(mesh.shape, len(rows[1]))))
            sums, stats = _add_microbatch(spec, outer, loops, sums, rows, contexts)
            return sums, stats if config.divergence.replay_every else stats._replace(witness=None)

        d_outer = {path: jnp.zeros(array.shape) for path, array in outer.items()}
        sums = jnp.float32(0), d_outer, [loop.start() for loop in loops]
        parts = jax.tree.map(lambda array: array.reshape(turns, -1, array.shape[1]), rows)
        (loss, d_outer, carries), stats = add(sums, rows) if turns == 1 else lax.scan(add, sums, parts)
        own = scatter_outer(spec, d_outer)
        for loop, carry in zip(loops, carries, strict=True):
            own |= flatten(loop.finish(carry))
        split = flatten(specs)
        gradients = {path: sharding.sum_copies(x, split[path], not stored[path].trained) for path, x in own.items()}
        stats = jax.tree.map(lambda array: array.reshape(rows[1].shape), stats)
        return sharding.sum(loss, (*BATCH_AXES, "context")), nest(gradients), stats

    weights = batch.loss_mask * (scale / jnp.maximum(batch.loss_mask.sum(), 1))
    places = jnp.arange(weights.size, dtype=jnp.uint32).reshape(weights.shape)
    run = on_each_device(on_device, mesh, (specs, TOKENS, EVERYWHERE, EVERYWHERE), (EVERYWHERE, specs, TOKENS))
    rows = padded(spec, (batch, weights, places))
    loss, gradients, stats = run(params, rows, key, extra_scales(scale, batch.segment_ids))
    stats = jax.tree.map(lambda array: array[:, : weights.shape[1]], stats)
    return loss / scale, jax.tree.map(lambda scaled: scaled / scale, gradients), stats


def _loops(spec: ComputeSpec, params: Params, remat: Remat, accumulates: bool) -> Loops:
    """Leading dense layers are too few for a pipeline, so each stage takes its own microbatch through them."""
    *leading, main = loop_ranges(spec.model)
    loops: Loops = [LayerLoop(spec, params, each, (LayerGroup(each, remat[0].keeps),), accumulates) for each in leading]
    if spec.sharding.size("pipeline") > 1:
        return [*loops, Pipeline(spec, params, main, remat)]
    return [*loops, LayerLoop(spec, params, main, remat, accumulates)]


def _add_microbatch(
    spec: ComputeSpec, outer: Arrays, loops: Loops, sums: Sums, rows: Rows, contexts: tuple[Context, ...]
) -> tuple[Sums, TokenStats]:
    """One forward and one backward pass, whose loss and gradients are added to `sums`."""
    (loss, d_outer, carries), (batch, weights, _) = sums, rows
    norm = {path: outer[path] for path in slots.FINAL_NORM.weights(spec.model)}
    chunks, carries, residuals = _chunks(rows, len(contexts)), list(carries), {}

    def normed(x: Hidden, norm: Arrays) -> Array:
        return jnp.concatenate([final_norm(spec, x, norm, context) for x, context in zip(x, contexts, strict=True)])

    x = tuple(vocabulary.embed(spec, outer["embedding"], chunk.tokens) for chunk, _, _ in chunks)
    for n, loop in enumerate(loops):
        x, residuals[n], carries[n] = loop.forward(x, contexts, carries[n])
    hidden, pullback = jax.vjp(jax.checkpoint(normed, prevent_cse=False), x, norm)
    added, d_hidden, d_outer, stats = head.loss_and_gradients(
        spec, hidden, outer, batch.labels.ravel(), weights.ravel(), d_outer
    )
    d_x, d_norm = pullback(d_hidden)
    for n, loop in reversed(list(enumerate(loops))):
        d_x, carries[n] = loop.backward(d_x, residuals[n], contexts, carries[n])
    d_outer |= {path: d_outer[path] + d_norm[path] for path in norm}
    for (chunk, _, _), d_chunk in zip(chunks, d_x, strict=True):
        d_outer["embedding"] = vocabulary.add_embedding_gradient(spec, d_outer["embedding"], chunk.tokens, d_chunk)
    checksums = (lax.bitcast_convert_type(d.astype(jnp.float32), jnp.uint32).sum(axis=-1) for d in d_x)
    witness = jnp.concatenate([spec.sharding.gather_tokens(checksum) for checksum in checksums])
    return (loss + added, d_outer, carries), stats._replace(witness=witness)


def _chunks(rows: Rows, count: int) -> list[Rows]:
    return [jax.tree.map(lambda array, n=n: jnp.split(array, count)[n], rows) for n in range(count)]
