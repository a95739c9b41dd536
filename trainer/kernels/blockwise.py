"""Attention in plain JAX, a block of queries at a time. Inside, arrays are [rows, kv heads, positions, head_dim].

A row is cut into a few strips, and a strip reads only the keys up to its own end, which skips most of what the causal
mask hides. In a long row each strip is a loop over blocks whose weights are computed again for the backward pass, so
that memory is linear in the length. With a window, a block reads only the keys that its queries can reach.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from longstride.trainer.kernels.precision import Precision

BLOCK = 256
MAX_STRIPS = 4
MIN_STRIP = 128


def attend(
    precision: Precision,
    q: Array,
    k: Array,
    v: Array,
    segment_ids: Array,
    window: int | None = None,
    sinks: Array | None = None,
) -> Array:
    rows, seq, heads, head_dim = q.shape
    strips = min(MAX_STRIPS, -(-seq // MIN_STRIP))
    blocks = -(-seq // (strips * BLOCK))
    size = -(-seq // (strips * blocks))
    padding = [(0, 0), (0, strips * blocks * size - seq), (0, 0), (0, 0)]
    segment_ids = jnp.pad(segment_ids, padding[:2])
    k, v = (jnp.pad(x, padding).swapaxes(1, 2) for x in (k, v))
    # The query heads that share a key head lie end to end in a block, as if they were more positions.
    group = heads // k.shape[1]
    q = jnp.pad(q * head_dim**-0.5, padding).reshape(rows, strips, blocks, size, -1, group, head_dim)
    q = q.transpose(1, 2, 0, 4, 5, 3, 6).reshape(strips, blocks, rows, -1, group * size, head_dim)
    sinks = None if sinks is None else jnp.repeat(sinks, size).reshape(-1, group * size, 1)

    def strip(index: int, queries: Array) -> Array:
        end = (index + 1) * blocks * size
        keys, values = k[:, :, :end], v[:, :, :end]
        reach = min(end, size + window - 1) if window else end

        def block(part: tuple[Array, Array]) -> Array:
            queries, start = part

            def near(x: Array, axis: int) -> Array:
                first = jnp.maximum(start + size - reach, 0)
                return x if reach == end else lax.dynamic_slice_in_dim(x, first, reach, axis)

            own = lax.dynamic_slice_in_dim(segment_ids, start, size, axis=1)
            here, there = start + jnp.arange(size)[:, None], near(jnp.arange(end), 0)
            earlier = (here >= there) & (here - window < there) if window else here >= there
            visible = earlier & (own[:, :, None] == near(segment_ids[:, None, :end], 2))
            mask = jnp.tile(visible, (1, group, 1))[:, None]
            return _attend_block(precision, queries, near(keys, 2), near(values, 2), mask, sinks)

        starts = (index * blocks + jnp.arange(blocks)) * size
        if blocks == 1:
            return block((queries[0], starts[0]))[None]
        return lax.map(jax.checkpoint(block, prevent_cse=False), (queries, starts))  # type: ignore[no-any-return]

    out = jnp.stack([strip(index, queries) for index, queries in enumerate(jnp.unstack(q))])
    out = out.reshape(strips, blocks, rows, -1, group, size, v.shape[3]).transpose(2, 0, 1, 5, 3, 4, 6)
    return out.reshape(rows, -1, heads, v.shape[3])[:, :seq]


def largest_logits(precision: Precision, q: Array, k: Array, segment_ids: Array, window: int | None) -> Array:
    """Each query's largest attention logit, as [rows, seq, heads]."""
    (rows, seq, heads, head_dim), there = q.shape, jnp.arange(q.shape[1])

    def of_position(position: tuple[Array, Array, Array]) -> Array:
        queries, own, here = position
        visible = (here >= there) & (here - (window or seq) < there) & (own[:, None] == segment_ids)
        scores = precision.einsum("bhgd,bkhd->bhgk", queries.reshape(rows, k.shape[2], -1, head_dim), k)
        return scores.max(axis=-1, where=visible[:, None, None], initial=-jnp.inf).reshape(rows, heads)

    largest: Array = lax.map(of_position, (q.swapaxes(0, 1), segment_ids.T, there), batch_size=min(seq, BLOCK))
    return largest.swapaxes(0, 1) / math.sqrt(head_dim)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend_block(precision: Precision, q: Array, k: Array, v: Array, visible: Array, sinks: Array | None) -> Array:
    return _forward(precision, q, k, v, visible, sinks)[0]


def _forward(
    precision: Precision, q: Array, k: Array, v: Array, visible: Array, sinks: Array | None
) -> tuple[Array, Any]:
    """The weights are left unnormalized, since dividing the narrow result instead saves a pass over them."""
    scores = jnp.where(visible, precision.einsum("bhqd,bhkd->bhqk", q, k), -jnp.inf)
    top = scores.max(axis=-1, keepdims=True)
    weights = jnp.exp(scores - top)
    share, sunk = 1 / weights.sum(axis=-1, keepdims=True), None
    if sinks is not None:
        odds = sinks - top + jnp.log(share)
        share, sunk = share * jax.nn.sigmoid(-odds), jax.nn.sigmoid(odds)
    if precision.operands != "float32":  # They dominate the memory, and XLA would keep them in float32.
        weights = lax.optimization_barrier(weights.astype(precision.operands))
    out = precision.einsum("bhqk,bhkd->bhqd", weights, v) * share
    return out.astype(q.dtype), (q, k, v, weights, share, out, sunk)


def _backward(precision: Precision, kept: Any, d_out: Array) -> tuple[Array | None, ...]:
    q, k, v, weights, share, out, sunk = kept
    d_sinks = None if sunk is None else -jnp.sum(sunk * d_out * out, axis=(0, 3))[..., None]
    d_out = d_out * share
    d_weights = precision.einsum("bhqd,bhkd->bhqk", d_out, v)
    d_scores = weights * (d_weights - jnp.sum(d_out * out, axis=-1, keepdims=True))
    d_q = precision.einsum("bhqk,bhkd->bhqd", d_scores, k)
    d_k, d_v = precision.sum_of_outer(d_scores, q), precision.sum_of_outer(weights, d_out)
    return d_q.astype(q.dtype), d_k.astype(k.dtype), d_v.astype(v.dtype), None, d_sinks


_attend_block.defvjp(_forward, _backward)
