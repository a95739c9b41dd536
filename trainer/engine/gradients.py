"""The loss of a global batch and its gradient, on a mesh: what `nnx.grad` of `Transformer.loss` gives, but faster."""

from dataclasses import replace
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from longstride.data.batch import Batch
from longstride.trainer.config import Config
from longstride.trainer.costs.memory import LayerGroup, Remat, row_chunks
from longstride.trainer.engine import head, mtp, qk_clip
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
from longstride.trainer.model.mtp import later_batches
from longstride.trainer.model.params import Params, flatten, nest, param_specs
from longstride.trainer.model.random import Key
from longstride.trainer.parallel.axes import AXES, BATCH_AXES, passes

EVERYWHERE = PartitionSpec()
Rows = tuple[list[Batch], list[Array], Array]
"""The batches of the model and of each MTP module; their tokens' weights in the loss; each token's place in the
batch."""
Sums = tuple[Array, Arrays, list[list[Any]]]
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
    """Returns the mean loss over all the batch's targets, its gradients, and each token's statistics as [rows, seq].

    For a weight that is not trained, the gradient holds its counts. With QK-clip, each stack's gradients also hold its
    heads' largest logits. `key`, two uint32s, seeds the dropout. `scale` is float16's loss scale, and is divided out
    again. `crowded` may be false only for a batch that has no `attention.crowded_rows`.
    """
    spec, turns = replace(training_spec(config, mesh), crowded=crowded), passes(mesh.shape, config.train.microbatches)
    sharding, stored, probes = spec.sharding, slots.stored_weights(config.model), qk_clip.probes(config)
    specs = nest(flatten(param_specs(spec)) | dict.fromkeys(probes, sharding.spec(("layers", "heads"))))
    groups = remat or step_memory(config, mesh, batch.tokens.shape).remat(usable_memory(config, mesh))

    def on_device(params: Params, rows: Rows, key: Array, scales: Array) -> tuple[Array, Params, TokenStats]:
        outer, loops = gather_outer(spec, params), _loops(spec, params, groups, accumulates=turns > 1)

        def context(batches: list[Batch], _: Any, places: Array) -> Context:
            keys = Key(*key).fold(sharding.own_tokens(places.ravel())) if config.model.dropout else None
            return context_of(spec, batches[0])._replace(dropout_keys=keys, extra_scales=scales)

        def add(sums: Sums, rows: Rows) -> tuple[Sums, TokenStats]:
            contexts = tuple(context(*chunk) for chunk in _chunks(rows, row_chunks(mesh.shape, len(rows[2]))))
            sums, stats = _add_microbatch(spec, outer, loops, sums, rows, contexts)
            return sums, stats if config.divergence.replay_every else stats._replace(witness=None)

        d_outer = {path: jnp.zeros(array.shape) for path, array in outer.items()}
        sums = jnp.float32(0), d_outer, [[loop.start() for loop in each] for each in loops]
        parts = jax.tree.map(lambda array: array.reshape(turns, -1, array.shape[1]), rows)
        (loss, d_outer, carries), stats = add(sums, rows) if turns == 1 else lax.scan(add, sums, parts)
        own = scatter_outer(spec, d_outer)
        for loop, carry in zip(chain(*loops), chain(*carries), strict=True):
            own |= flatten(loop.finish(carry))
        split, others = flatten(specs), tuple(axis for axis in AXES if axis != "tensor")
        largest = {path: sharding.max(own.pop(path), others) for path in probes}
        gradients = {path: sharding.sum_copies(x, split[path], not stored[path].trained) for path, x in own.items()}
        stats = jax.tree.map(lambda array: array.reshape(rows[2].shape), stats)
        return sharding.sum(loss, (*BATCH_AXES, "context")), nest(gradients | largest), stats

    batches, depth = [batch, *later_batches(config.model, batch)], config.model.mtp_depth
    of_mtp = scale * config.model.mtp.weight if config.model.mtp else 0
    weights = [
        each.loss_mask * ((of_mtp / depth if n else scale) / jnp.maximum(each.loss_mask.sum(), 1))
        for n, each in enumerate(batches)
    ]
    places = jnp.arange(batch.tokens.size, dtype=jnp.uint32).reshape(batch.tokens.shape)
    run = on_each_device(on_device, mesh, (specs, TOKENS, EVERYWHERE, EVERYWHERE), (EVERYWHERE, specs, TOKENS))
    rows = padded(spec, (batches, weights, places))
    loss, gradients, stats = run(nest(flatten(params) | probes), rows, key, extra_scales(scale, batch.segment_ids))
    stats = jax.tree.map(lambda array: array[:, : places.shape[1]], stats)
    stats = stats if stats.mtp_loss is None else stats._replace(mtp_loss=stats.mtp_loss / of_mtp)
    return loss / scale, jax.tree.map(lambda scaled: scaled / scale, gradients), stats


def _loops(spec: ComputeSpec, params: Params, remat: Remat, accumulates: bool) -> list[Loops]:
    """The layer loops of the model, and then of each MTP module. Leading dense layers are too few for a pipeline, so
    each stage takes its own microbatch through them."""
    (*leading, main), keeps = loop_ranges(spec.model), remat[0].keeps
    loops: Loops = [LayerLoop(spec, params, each, (LayerGroup(each, keeps),), accumulates) for each in leading]
    is_staged = spec.sharding.size("pipeline") > 1
    loops.append(
        Pipeline(spec, params, main, remat) if is_staged else LayerLoop(spec, params, main, remat, accumulates)
    )
    of_mtp: list[Loops] = [[mtp.MtpLoop(spec, params, s, keeps, accumulates)] for s in slots.mtp_slots(spec.model)]
    return [loops, *of_mtp]


def _add_microbatch(
    spec: ComputeSpec, outer: Arrays, loops: list[Loops], sums: Sums, rows: Rows, contexts: tuple[Context, ...]
) -> tuple[Sums, TokenStats]:
    """One forward and one backward pass, whose loss and gradients are added to `sums`."""
    (loss, d_outer, carries), (batches, weights, _), modules = sums, rows, slots.mtp_slots(spec.model)
    carries = [list(each) for each in carries]

    def both_passes(depth: int, before: Any, d_outer: Arrays) -> tuple[Array, TokenStats, Any, Arrays]:
        """Runs the model at depth 0, and otherwise an MTP module on the hidden states `before` it. Deeper modules run
        between the forward and backward passes. Returns the loss, each token's statistics, and the gradients."""
        slot = modules[depth - 1].final_norm if depth else slots.FINAL_NORM
        norm, own = {path: outer[path] for path in slot.weights(spec.model)}, carries[depth]
        tokens, residuals = jnp.split(batches[depth].tokens, len(contexts)), {}

        def normed(x: Hidden, norm: Arrays) -> Array:
            return jnp.concatenate([final_norm(spec, x, norm, c, slot) for x, c in zip(x, contexts, strict=True)])

        x = tuple(vocabulary.embed(spec, outer["embedding"], chunk) for chunk in tokens)
        if depth:
            x, unjoin = mtp.join(spec, modules[depth - 1], outer, x, before, contexts)
        for n, loop in enumerate(loops[depth]):
            x, residuals[n], own[n] = loop.forward(x, contexts, own[n])
        hidden, pullback = jax.vjp(jax.checkpoint(normed, prevent_cse=False), x, norm)
        added, d_hidden, d_outer, stats = head.loss_and_gradients(
            spec, hidden, outer, batches[depth].labels.ravel(), weights[depth].ravel(), d_outer
        )
        if depth < len(modules):
            _, deeper, d_more, d_outer = both_passes(depth + 1, hidden, d_outer)
            shares = deeper.loss * weights[depth + 1].ravel() + (0 if deeper.mtp_loss is None else deeper.mtp_loss)
            d_hidden, stats = d_hidden + d_more, stats._replace(mtp_loss=shares)
        d_x, d_norm = pullback(d_hidden)
        for n, loop in reversed(list(enumerate(loops[depth]))):
            d_x, own[n] = loop.backward(d_x, residuals[n], contexts, own[n])
        d_x, d_before, d_join = unjoin(d_x) if depth else (d_x, None, {})
        d_outer = d_outer | {path: d_outer[path] + each for path, each in (d_norm | d_join).items()}
        for chunk, d_chunk in zip(tokens, d_x, strict=True):
            d_outer["embedding"] = vocabulary.add_embedding_gradient(spec, d_outer["embedding"], chunk, d_chunk)
        checksums = (lax.bitcast_convert_type(d.astype(jnp.float32), jnp.uint32).sum(axis=-1) for d in d_x)
        witness = jnp.concatenate([spec.sharding.gather_tokens(checksum) for checksum in checksums])
        return added, stats._replace(witness=witness), d_before, d_outer

    added, stats, _, d_outer = both_passes(0, None, d_outer)
    return (loss + added, d_outer, carries), stats


def _chunks(rows: Rows, count: int) -> list[Rows]:
    return [jax.tree.map(lambda array, n=n: jnp.split(array, count)[n], rows) for n in range(count)]
