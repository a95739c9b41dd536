"""Causal attention within documents."""

import jax
import jax.numpy as jnp
from jax import Array

from longstride.trainer.model.precision import Precision


def reference(precision: Precision, q: Array, k: Array, v: Array, segment_ids: Array) -> Array:
    """The definition, with all of its [seq, seq] scores in memory."""
    rows, seq, _, head_dim = q.shape
    grouped = q.reshape(rows, seq, k.shape[2], -1, head_dim)
    scores = precision.einsum("bqhgd,bkhd->bhgqk", grouped, k) * head_dim**-0.5
    visible = jnp.tri(seq, dtype=bool) & (segment_ids[:, :, None] == segment_ids[:, None, :])
    weights = jax.nn.softmax(jnp.where(visible[:, None, None], scores, -jnp.inf))
    return precision.einsum("bhgqk,bkhd->bqhgd", weights, v).reshape(q.shape).astype(q.dtype)
