"""The output layer and the loss, a chunk of tokens at a time. A fused kernel runs unless an extension replaces
either."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from longstride.trainer.engine.layer_weights import Arrays
from longstride.trainer.kernels import cross_entropy
from longstride.trainer.kernels.cross_entropy import Softmax, TokenStats
from longstride.trainer.model import slots, vocabulary
from longstride.trainer.model.compute_spec import ComputeSpec
from longstride.trainer.model.part_module import PartModule


def softmax_of(spec: ComputeSpec) -> Softmax:
    return Softmax(spec.precision, spec.sharding, spec.model.vocab_size, spec.loss_chunk)


def logits_of(spec: ComputeSpec, outer: Arrays) -> Callable[[Array], Array]:
    """A function from hidden states to float32 logits, for this device's part of the vocabulary."""
    table = outer[slots.output_table(spec.model)]
    if slots.OUTPUT not in slots.outer_slots(spec.model):
        return partial(cross_entropy.local_logits, softmax_of(spec), table)
    return lambda hidden: vocabulary.head_logits(spec, PartModule(spec, slots.OUTPUT, outer), hidden, table)


def loss_and_gradients(
    spec: ComputeSpec, hidden: Array, outer: Arrays, labels: Array, weights: Array, d_outer: Arrays
) -> tuple[Array, Array, Arrays, TokenStats]:
    """Returns the weighted sum of the cross-entropies, the gradient of `hidden`, `d_outer` with the output layer's
    gradients added, and each token's statistics. The gradients are those of `model.loss` and the z-loss."""
    model, softmax, table = spec.model, softmax_of(spec), slots.output_table(spec.model)
    has_output = slots.OUTPUT in slots.outer_slots(model)
    if model.loss == "cross_entropy" and not has_output:
        fused = partial(cross_entropy.fused_gradients, softmax, model.z_loss, outer[table])
        loss, d_hidden, d_table, stats = cross_entropy.in_chunks(
            softmax, fused, d_outer[table], hidden, labels, weights
        )
        return loss, d_hidden, d_outer | {table: d_table}, stats
    own = {
        path: outer[path].astype(jnp.float32) for path in (table, *(slots.OUTPUT.weights(model) if has_output else ()))
    }

    def minimized(x: Array, own: Arrays, label: Array, weight: Array) -> tuple[Array, TokenStats]:
        output = PartModule(spec, slots.OUTPUT, own) if has_output else None
        logits = vocabulary.head_logits(spec, output, x, own[table])
        stats = TokenStats(vocabulary.cross_entropy(logits, label), logits.max(axis=1))
        return jnp.sum(weight * vocabulary.objective(model)(logits, label)), stats

    def differentiated(totals: Arrays, x: Array, label: Array, weight: Array) -> tuple[Arrays, Array, TokenStats]:
        (d_x, d_own), stats = jax.grad(minimized, argnums=(0, 1), has_aux=True)(x, own, label, weight)
        return jax.tree.map(jnp.add, totals, d_own), d_x, stats

    start = {path: d_outer[path] for path in own}
    loss, d_hidden, totals, stats = cross_entropy.in_chunks(softmax, differentiated, start, hidden, labels, weights)
    return loss, d_hidden, d_outer | totals, stats
