"""The loss of a global batch, its gradient, and the per-token values that evaluation needs. All for use under `jit`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from longstride.data.batch import Batch
from longstride.trainer.config import Config
from longstride.trainer.config.model import ModelConfig
from longstride.trainer.model import cross_entropy, rope, size, transformer
from longstride.trainer.model.block import Context
from longstride.trainer.model.compute_spec import ComputeSpec, compute_spec, step_memory, training_spec, usable_memory
from longstride.trainer.model.cross_entropy import TokenStats
from longstride.trainer.model.kv_cache import KeyValueCache
from longstride.trainer.model.layer_loop import LayerLoop
from longstride.trainer.model.layer_passes import Hidden
from longstride.trainer.model.layer_weights import Arrays
from longstride.trainer.model.memory import LayerGroup, Remat, row_chunks
from longstride.trainer.model.pipeline import Pipeline
from longstride.trainer.model.random import Key
from longstride.trainer.model.transformer import Params, param_specs
from longstride.trainer.parallel.axes import BATCH_AXES, passes

EVERYWHERE = PartitionSpec()
_TOKENS = PartitionSpec(BATCH_AXES, "context")
Rows = tuple[Batch, Array, Array]
"""A batch, with each token's weight in the loss and its place in the global batch."""
Sums = tuple[Array, Arrays, dict[str, Any]]
"""The loss, the gradients of the weights outside the layers, and what each stack's loop carries."""
Loops = dict[str, LayerLoop | Pipeline]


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
    token's own values, [rows, seq].

    `key`, two uint32s, decides the dropout. `scale` keeps a float16 backward pass in range, and is divided out again.
    `crowded` may be false only for a batch that has no `attention.crowded_rows`.
    """
    spec, turns = replace(training_spec(config, mesh), crowded=crowded), passes(mesh.shape, config.train.microbatches)
    sharding, specs, stored = spec.sharding, param_specs(spec), size.stored_weights(config.model)
    groups = remat or step_memory(config, mesh, batch.tokens.shape).remat(usable_memory(config, mesh))

    def on_device(params: Params, rows: Rows, key: Array, pulls: Array) -> tuple[Array, Params, TokenStats]:
        outer, loops = _outer_weights(spec, params), _loops(spec, params, groups, accumulates=turns > 1)

        def add(sums: Sums, rows: Rows) -> tuple[Sums, TokenStats]:
            chunks = _chunks(rows, row_chunks(mesh.shape, len(rows[1])))
            keys = (Key(*key).fold(sharding.own_tokens(places.ravel())) for _, _, places in chunks)
            contexts = (_context(spec, c[0], k)._replace(pulls=pulls) for c, k in zip(chunks, keys, strict=True))
            sums, stats = _add_microbatch(spec, outer, loops, sums, rows, tuple(contexts))
            return sums, stats if config.divergence.replay_every else stats._replace(witness=None)

        d_outer = {path: jnp.zeros(array.shape) for path, array in outer.items()}
        sums = jnp.float32(0), d_outer, {name: loop.start() for name, loop in loops.items()}
        parts = jax.tree.map(lambda array: array.reshape(turns, -1, array.shape[1]), rows)
        (loss, d_outer, carries), stats = add(sums, rows) if turns == 1 else lax.scan(add, sums, parts)
        own = _scatter_outer(spec, d_outer) | transformer.flatten({n: loops[n].finish(carries[n]) for n in loops})
        split = transformer.flatten(specs)
        gradients = {path: sharding.sum_copies(x, split[path], not stored[path].trained) for path, x in own.items()}
        stats = jax.tree.map(lambda array: array.reshape(rows[1].shape), stats)
        return sharding.sum(loss, (*BATCH_AXES, "context")), transformer.nest(gradients), stats

    weights = batch.loss_mask * (scale / jnp.maximum(batch.loss_mask.sum(), 1))
    places = jnp.arange(weights.size, dtype=jnp.uint32).reshape(weights.shape)
    pulls = scale / jnp.array([1, jnp.maximum((batch.segment_ids > 0).sum(), 1)], jnp.float32)
    run = _on_each_device(on_device, mesh, (specs, _TOKENS, EVERYWHERE, EVERYWHERE), (EVERYWHERE, specs, _TOKENS))
    loss, gradients, stats = run(params, _padded(spec, (batch, weights, places)), key, pulls)
    stats = jax.tree.map(lambda array: array[:, : weights.shape[1]], stats)
    return loss / scale, jax.tree.map(lambda scaled: scaled / scale, gradients), stats


def token_losses(
    config: ModelConfig,
    mesh: Mesh,
    params: Params,
    batch: Batch,
    measure: Callable[..., Array] = cross_entropy.token_losses,
) -> Array:
    """float32 [rows, seq], and any further axis that `measure` gives; with no dropout, no z-loss and no mask."""
    spec = compute_spec(config, mesh)

    def on_device(params: Params, batch: Batch) -> Array:
        losses = measure(spec, *hidden_and_table(spec, params, batch), batch.labels.ravel())
        return losses.reshape(*batch.labels.shape, *losses.shape[1:])

    run = _on_each_device(on_device, mesh, (param_specs(spec), _TOKENS), _TOKENS)
    losses: Array = run(params, _padded(spec, batch))
    return losses[:, : batch.tokens.shape[1]]


def logits(config: ModelConfig, mesh: Mesh, params: Params, batch: Batch) -> Array:
    """float32 [rows, seq, vocab_size], with no dropout."""
    spec = compute_spec(config, mesh)

    def on_device(params: Params, batch: Batch) -> Array:
        found = cross_entropy.local_logits(spec, *hidden_and_table(spec, params, batch))
        return found.reshape(*batch.tokens.shape, -1)

    run = _on_each_device(on_device, mesh, (param_specs(spec), _TOKENS), PartitionSpec(*_TOKENS, "tensor"))
    padded: Array = run(params, _padded(spec, batch))
    return padded[:, : batch.tokens.shape[1], : config.vocab_size]


def _loops(spec: ComputeSpec, params: Params, remat: Remat, accumulates: bool) -> Loops:
    """Leading dense layers are too few for a pipeline, so each stage takes its own microbatch through them."""
    loops: Loops = {}
    for name, stack in size.stacks(spec.model).items():
        given = replace(spec, model=stack.model), transformer.flatten(params[name]), stack.layers
        if name != "layers":
            loops[name] = LayerLoop(*given, (LayerGroup(range(len(stack.layers)), remat[0].keeps),), accumulates)
        elif spec.sharding.size("pipeline") > 1:
            loops[name] = Pipeline(*given, remat)
        else:
            loops[name] = LayerLoop(*given, remat, accumulates)
    return loops


def _add_microbatch(
    spec: ComputeSpec, outer: Arrays, loops: Loops, sums: Sums, rows: Rows, contexts: tuple[Context, ...]
) -> tuple[Sums, TokenStats]:
    """One forward and one backward pass, whose loss and gradients are added to `sums`."""
    (loss, d_outer, carries), (batch, weights, _) = sums, rows
    head, norm = _head(spec), {path: outer[path] for path in size.FINAL_NORM.weights(spec.model)}
    chunks, carries, residuals = _chunks(rows, len(contexts)), dict(carries), {}

    def final_norm(x: Hidden, norm: Arrays) -> Array:
        return jnp.concatenate([transformer.final_norm(spec, x, norm, c) for x, c in zip(x, contexts, strict=True)])

    x = tuple(transformer.embed(spec, outer["embedding"], chunk.tokens) for chunk, _, _ in chunks)
    for name, loop in loops.items():
        x, residuals[name], carries[name] = loop.forward(x, contexts, carries[name])
    hidden, pullback = jax.vjp(jax.checkpoint(final_norm, prevent_cse=False), x, norm)
    added, d_hidden, d_head, stats = cross_entropy.loss_and_gradients(
        spec, hidden, outer[head], batch.labels.ravel(), weights.ravel(), d_outer[head]
    )
    d_x, d_norm = pullback(d_hidden)
    for name, loop in reversed(loops.items()):
        d_x, carries[name] = loop.backward(d_x, residuals[name], contexts, carries[name])
    d_outer = d_outer | {head: d_head} | {path: d_outer[path] + d_norm[path] for path in norm}
    for (chunk, _, _), d_chunk in zip(chunks, d_x, strict=True):
        d_outer["embedding"] = transformer.add_embedding_gradient(spec, d_outer["embedding"], chunk.tokens, d_chunk)
    checksums = (lax.bitcast_convert_type(d.astype(jnp.float32), jnp.uint32).sum(axis=-1) for d in d_x)
    witness = jnp.concatenate([spec.sharding.gather_tokens(checksum) for checksum in checksums])
    return (loss + added, d_outer, carries), stats._replace(witness=witness)


def _chunks(rows: Rows, count: int) -> list[Rows]:
    return [jax.tree.map(lambda array, n=n: jnp.split(array, count)[n], rows) for n in range(count)]


def _context(spec: ComputeSpec, batch: Batch, keys: Key | None = None) -> Context:
    whole, rotation = spec.sharding.whole_rows(batch.segment_ids), rope.rotation(spec.model, batch.positions)
    return Context(batch.segment_ids, whole, rotation, keys if spec.model.dropout else None)


def hidden_and_table(
    spec: ComputeSpec, params: Params, batch: Batch, cache: KeyValueCache | None = None
) -> tuple[Array, Array]:
    """On one device: the forward pass, and the table that turns its result into logits."""
    outer, context = _outer_weights(spec, params), _context(spec, batch)._replace(cache=cache)
    x = transformer.embed(spec, outer["embedding"], batch.tokens)
    for name, stack in size.stacks(spec.model).items():  # With no backward pass, `pipeline` is just more `fsdp`.
        x = LayerLoop(replace(spec, model=stack.model), transformer.flatten(params[name]), stack.layers).apply(
            x, context
        )
    return transformer.final_norm(spec, x, outer, context), outer[_head(spec)]


def _outer_weights(spec: ComputeSpec, params: Params) -> Arrays:
    """The tables and the final norm, gathered once for all microbatches."""
    outer = transformer.flatten({name: value for name, value in params.items() if name not in size.stacks(spec.model)})
    for path, axis in _gathered_axes(spec, outer).items():
        if path == _head(spec) or (path == "embedding" and axis is not None):
            outer[path] = outer[path].astype(spec.precision.operands)
        if axis is not None:
            outer[path] = spec.sharding.gather_weight(outer[path], axis)
    return outer


def _scatter_outer(spec: ComputeSpec, gradients: Arrays) -> Arrays:
    return {
        path: gradients[path] if axis is None else spec.sharding.scatter_gradient(gradients[path], axis)
        for path, axis in _gathered_axes(spec, gradients).items()
    }


def _gathered_axes(spec: ComputeSpec, arrays: Arrays) -> dict[str, int | None]:
    return {path: spec.sharding.gathered_axis(tuple(size.stored_axes(spec.model)[path])) for path in arrays}


def _head(spec: ComputeSpec) -> str:
    return "embedding" if spec.model.tie_embeddings else "head"


def _on_each_device(function: Callable[..., Any], mesh: Mesh, inputs: Any, outputs: Any) -> Callable[..., Any]:
    return jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)


def _padded(spec: ComputeSpec, rows: Any) -> Any:
    """Lengthen [rows, seq] arrays until the devices along `context` and `tensor` can share their tokens equally."""
    devices = spec.sharding.size("context") * spec.sharding.size("tensor")
    return jax.tree.map(lambda array: jnp.pad(array, [(0, 0), (0, -array.shape[1] % devices)]), rows)
