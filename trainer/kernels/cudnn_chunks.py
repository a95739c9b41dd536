"""Packed attention whose backward pass takes a chunk of queries at a time.

On Hopper, cuDNN's deterministic backward pass needs a [queries, keys] matrix of workspace for every head and every
document that a row might hold: 138 GB for a row of Llama 3 8B. But given the whole softmax's result and statistics, the
gradients are a sum over blocks of scores, as in ring attention. So each chunk of queries takes two small calls: one for
the keys within the chunk, and one for the earlier keys, which only the chunk's first document can see.
"""

from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from longstride.trainer.kernels import cudnn
from longstride.trainer.kernels.cudnn import Segments
from longstride.trainer.kernels.cudnn_limits import FEWEST_SLOTS, MOST_UNROLLED, WHOLE_ROW
from longstride.trainer.kernels.kept import ATTENDED

_LEFT_OUT = -1


class _Queries(NamedTuple):
    """What the backward pass has for each query, along axis 1."""

    q: Array
    out: Array
    statistics: Array
    d_out: Array


@partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def attend(chunk: int, slots: int, window: int | None, ordinals: Array, q: Array, k: Array, v: Array) -> Array:
    """As `cudnn.packed`, for the segments whose ordinals are below `slots`."""
    return cudnn.packed(q, k, v, Segments.of(ordinals, slots), window=window)  # type: ignore[no-any-return]


def _forward(
    chunk: int, slots: int, window: int | None, ordinals: Array, q: Array, k: Array, v: Array
) -> tuple[Array, Any]:
    out, statistics = (checkpoint_name(x, ATTENDED) for x in cudnn.with_statistics(ordinals, slots, q, k, v, window))
    return out, (ordinals, q, k, v, out, statistics)


def backward(chunk: int, slots: int, window: int | None, kept: Any, d_out: Array) -> tuple[Array | None, ...]:
    ordinals, q, k, v, out, statistics = kept
    seq, before = q.shape[1], window or 0

    def padded(x: Array, value: int = 0) -> Array:
        """To whole chunks, with room for a window before the first."""
        return jnp.pad(x, [(0, 0), (before, -seq % chunk), *[(0, 0)] * (x.ndim - 2)], constant_values=value)

    queries, keys = _Queries(*map(padded, (q, out, statistics, d_out))), (padded(k), padded(v))
    ordinals = padded(jnp.where((ordinals >= 0) & (ordinals < slots), ordinals, _LEFT_OUT), _LEFT_OUT)
    places = jnp.arange(ordinals.shape[1])

    def turn(totals: Any, start: Any) -> tuple[Any, Array]:
        here, is_unrolled = partial(_part, start, chunk), isinstance(start, int)
        is_first = (ordinals == _part(start, 1, ordinals)) & (ordinals != _LEFT_OUT)
        is_earlier = is_first & (places < start)
        goes_on = is_first & is_earlier.any(axis=1, keepdims=True)
        document, within = jnp.where(goes_on, 0, _LEFT_OUT), jnp.where(goes_on & bool(window), _LEFT_OUT, ordinals)
        d_q, *d_keys = _gradients(here(queries), here(keys), slots, here(within), None, window)
        totals = _add(totals, start, d_keys)
        if is_unrolled and start == before:
            return totals, d_q
        if window:  # Only a causal call takes a window. So it takes the earlier queries too, with zero gradients.
            reach = partial(_part, start - window, window + chunk)
            pulling = reach(queries)._replace(d_out=_only(reach(places[None] >= start), reach(queries.d_out)))
            more, *d_keys = _gradients(pulling, reach(keys), FEWEST_SLOTS, reach(document), None, window)
            return _add(totals, start - window, d_keys), d_q + more[:, window:]
        earlier = _part(0, start if is_unrolled else len(places), (keys, jnp.where(is_earlier, 0, _LEFT_OUT)))
        with nullcontext() if is_unrolled else jax.named_scope(WHOLE_ROW):
            more, *d_keys = _gradients(here(queries), earlier[0], FEWEST_SLOTS, here(document), earlier[1], None)
        return _add(totals, 0, d_keys), d_q + more

    starts, totals = range(before, len(places), chunk), [jnp.zeros(x.shape, jnp.float32) for x in keys]
    if len(starts) > MOST_UNROLLED:
        totals, stacked = lax.scan(turn, totals, jnp.array(starts))
        d_q = lax.collapse(stacked.swapaxes(0, 1), 1, 3)
    else:
        parts = []
        for start in starts:
            totals, part = turn(totals, start)
            parts.append(part)
        d_q = jnp.concatenate(parts, axis=1)
    return None, d_q[:, :seq], *(x[:, before : before + seq].astype(k.dtype) for x in totals)


attend.defvjp(_forward, backward)


def _gradients(
    queries: _Queries, keys: Any, slots: int, ordinals: Array, key_ordinals: Array | None, window: int | None
) -> list[Array]:
    """What one block of scores adds to the gradients of q, k and v, with zeros for the positions that are left out."""
    segments, key_segments = Segments.of(ordinals, slots), None
    if key_ordinals is not None:
        key_segments = Segments.of(key_ordinals, slots)
    call = partial(cudnn.packed, queries=segments, keys=key_segments, window=window, statistics=True)
    (out, statistics), pullback = jax.vjp(call, queries.q, *keys)
    # The whole softmax's result and statistics take the place of this block's, whose forward pass then never runs.
    whole = {id(out): queries.out, id(statistics): segments.by_slot(queries.statistics)}
    assert whole.keys() <= set(map(id, jax.tree.leaves(pullback))), "JAX has changed what cuDNN's gradient keeps"
    pullback = jax.tree.map(lambda kept: whole.get(id(kept), kept), pullback)
    d_q, d_k, d_v = pullback((queries.d_out, jnp.zeros_like(statistics)))
    has_keys = (ordinals if key_ordinals is None else key_ordinals) != _LEFT_OUT
    return [_only(ordinals != _LEFT_OUT, d_q), _only(has_keys, d_k), _only(has_keys, d_v)]


def _part(start: Array | int, size: int, arrays: Any) -> Any:
    return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size, 1, allow_negative_indices=False), arrays)


def _add(totals: list[Array], start: Array | int, parts: list[Array]) -> list[Array]:
    sums = (_part(start, part.shape[1], total) + part for total, part in zip(totals, parts, strict=True))
    return [lax.dynamic_update_slice_in_dim(total, new, start, 1) for total, new in zip(totals, sums, strict=True)]


def _only(wanted: Array, x: Array) -> Array:
    return jnp.where(wanted[..., None, None], x, 0)
