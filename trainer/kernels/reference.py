"""Attention as it is defined, against which the other kernels are checked."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax


def attend(q: Array, k: Array, v: Array, segment_ids: Array, window: int | None = None) -> Array:
    """It holds all of its [seq, seq] scores, in float32."""
    rows, seq, _, head_dim = q.shape
    einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)
    dtype, (q, k, v) = q.dtype, (x.astype(jnp.float32) for x in (q, k, v))
    scores = einsum("bqhgd,bkhd->bhgqk", q.reshape(rows, seq, k.shape[2], -1, head_dim), k) * head_dim**-0.5
    visible = jnp.tri(seq, dtype=bool) & (segment_ids[:, :, None] == segment_ids[:, None, :])
    if window:
        visible &= ~jnp.tri(seq, k=-window, dtype=bool)
    weights = jax.nn.softmax(jnp.where(visible[:, None, None], scores, -jnp.inf))
    return einsum("bhgqk,bkhd->bqhgd", weights, v).reshape(q.shape).astype(dtype)
