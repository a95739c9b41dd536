"""Attention as it is defined, against which the other kernels are checked."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

_einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def attend(
    q: Array, k: Array, v: Array, segment_ids: Array, window: int | None = None, sinks: Array | None = None
) -> Array:
    """Attention that holds all of its [seq, seq] scores at once, in float32."""
    weights = softmax(logits(q, k, segment_ids, window), sinks)
    return _einsum("bhgqk,bkhd->bqhgd", weights, v.astype(jnp.float32)).reshape(*q.shape[:3], -1).astype(q.dtype)


def logits(q: Array, k: Array, segment_ids: Array, window: int | None) -> Array:
    """[rows, kv heads, query heads of each, queries, keys], with minus infinity for the keys that are not seen."""
    (rows, seq, _, head_dim), q, k = q.shape, q.astype(jnp.float32), k.astype(jnp.float32)
    scores = _einsum("bqhgd,bkhd->bhgqk", q.reshape(rows, seq, k.shape[2], -1, head_dim), k) * head_dim**-0.5
    visible = jnp.tri(seq, dtype=bool) & (segment_ids[:, :, None] == segment_ids[:, None, :])
    if window:
        visible &= ~jnp.tri(seq, k=-window, dtype=bool)
    return jnp.where(visible[:, None, None], scores, -jnp.inf)


def softmax(logits: Array, sinks: Array | None) -> Array:
    """The softmax of [..., kv heads, query heads of each, queries, keys] logits, with each head's sink if it has
    one."""
    if sinks is None:
        return jax.nn.softmax(logits)
    column = jnp.broadcast_to(sinks.reshape(*logits.shape[-4:-2], 1, 1), (*logits.shape[:-1], 1))
    return jax.nn.softmax(jnp.concatenate([logits, column], axis=-1))[..., :-1]
