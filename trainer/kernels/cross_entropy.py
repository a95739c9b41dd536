"""Cross-entropy over a vocabulary that is split along `tensor`, a chunk of tokens at a time.

A chunk's gradients are taken while its logits are at hand, so the logits are neither kept nor computed twice.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from longstride.trainer.kernels.precision import Precision
from longstride.trainer.parallel.sharding import Sharding

T = TypeVar("T")


class Softmax(NamedTuple):
    precision: Precision
    sharding: Sharding
    vocab_size: int
    """The true size, without the rows of padding."""
    chunk: int
    """The most tokens whose logits a device holds at a time."""


class TokenStats(NamedTuple):
    """Values for each token, whether or not it is scored. All but `witness` are float32."""

    loss: Array
    largest_logit: Array
    witness: Array | None = None
    """A uint32 checksum of the gradient of the token's embedding, which depends on both passes of every layer."""
    mtp_loss: Array | None = None
    """The token's share of the batch's mean loss in multi-token prediction."""


def local_logits(softmax: Softmax, table: Array, hidden: Array, dtype: str = "float32") -> Array:
    """[tokens, this device's part of the vocabulary]. Rows that pad the vocabulary can never be predicted."""
    logits = softmax.precision.einsum("td,vd->tv", hidden, table, dtype)
    if len(table) * softmax.sharding.size("tensor") == softmax.vocab_size:
        return logits
    return jnp.where(_vocabulary(softmax, table) < softmax.vocab_size, logits, -jnp.inf)


def token_losses(softmax: Softmax, logits_of: Callable[[Array], Array], hidden: Array, labels: Array) -> Array:
    def chunk_losses(chunk: tuple[Array, ...]) -> Array:
        return _normalize(softmax, logits_of(chunk[0]), chunk[1])[0].loss

    losses: Array = lax.map(chunk_losses, _chunks(softmax, hidden, labels))
    return losses.ravel()[: len(labels)]


def losses_and_misses(softmax: Softmax, logits_of: Callable[[Array], Array], hidden: Array, labels: Array) -> Array:
    """Returns [tokens, 2]: each token's loss, and 1 where another token is likelier than the label."""

    def of_chunk(chunk: tuple[Array, ...]) -> Array:
        stats, log_total, _ = _normalize(softmax, logits_of(chunk[0]), chunk[1])
        return jnp.stack([stats.loss, stats.loss > log_total - stats.largest_logit], axis=1)

    found: Array = lax.map(of_chunk, _chunks(softmax, hidden, labels))
    return found.reshape(-1, 2)[: len(labels)]


def fused_gradients(
    softmax: Softmax, z_loss: float, table: Array, d_table: Array, x: Array, label: Array, weight: Array
) -> tuple[Array, Array, TokenStats]:
    """For one chunk: `d_table` plus the output layer's gradient, and the gradient of `x`. Both include the z-loss."""
    precision = softmax.precision
    stats, log_total, probabilities = _normalize(softmax, local_logits(softmax, table, x, precision.activations), label)
    pull = weight * (1 + 2 * z_loss * log_total)
    is_label = _vocabulary(softmax, table) == label[:, None]
    d_logits = probabilities * pull[:, None] - jnp.where(is_label, weight[:, None], 0)
    d_x = precision.einsum("tv,vd->td", d_logits, table, precision.activations)
    return d_table + precision.sum_of_outer(d_logits, x), d_x, stats


def in_chunks(
    softmax: Softmax,
    gradients: Callable[[T, Array, Array, Array], tuple[T, Array, TokenStats]],
    totals: T,
    hidden: Array,
    labels: Array,
    weights: Array,
) -> tuple[Array, Array, T, TokenStats]:
    """Runs a function like `fused_gradients` on each chunk. Returns the sum of the tokens' losses times their weights,
    the gradient of `hidden`, and the last totals."""

    def add_chunk(totals: T, chunk: tuple[Array, ...]) -> tuple[T, Any]:
        totals, d_x, stats = gradients(totals, *chunk)
        return totals, (jnp.sum(chunk[2] * stats.loss), d_x, stats)

    totals, (losses, d_hidden, stats) = lax.scan(add_chunk, totals, _chunks(softmax, hidden, labels, weights))
    stats = jax.tree.map(lambda array: array.ravel()[: len(hidden)], stats)
    return losses.sum(), d_hidden.reshape(-1, hidden.shape[1])[: len(hidden)], totals, stats


def _normalize(softmax: Softmax, logits: Array, labels: Array) -> tuple[TokenStats, Array, Array]:
    """Each token's loss and log of the partition function, and this device's part of its probabilities, in float32."""
    sharding = softmax.sharding
    top = sharding.max(logits.max(axis=1).astype(jnp.float32), ("tensor",))
    exps = jnp.exp(logits - top[:, None])
    column = labels - sharding.tensor_index() * logits.shape[1]
    picked = logits.at[jnp.arange(len(labels)), column].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    total, picked = sharding.sum(jnp.stack([exps.sum(axis=1), picked]), ("tensor",))
    log_total = top + jnp.log(total)
    return TokenStats(log_total - picked, top), log_total, exps * (1 / total)[:, None]


def _vocabulary(softmax: Softmax, table: Array) -> Array:
    return softmax.sharding.tensor_index() * len(table) + jnp.arange(len(table))


def _chunks(softmax: Softmax, *arrays: Array) -> tuple[Array, ...]:
    """[tokens, ...] to [chunks, at most `softmax.chunk`, ...]. Hidden states are padded with copies, since a custom
    output layer may be undefined at zero. All else is padded with zeros."""
    tokens = len(arrays[0])
    count = -(-tokens // softmax.chunk)
    padding = -tokens % count
    padded = (jnp.pad(x, (0, padding)) if x.ndim == 1 else jnp.pad(x, [(0, padding), (0, 0)], "edge") for x in arrays)
    return tuple(array.reshape(count, -1, *array.shape[1:]) for array in padded)
