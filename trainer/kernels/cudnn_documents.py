"""Attention within the documents of packed rows, by cuDNN, however many documents a row holds.

One call takes the first `cap` segments of each row. For rows with more, a loop calls the same kernel again for the next
`cap`, and so on. The host has to wait for the device to learn whether such a loop goes on, so the usual program has no
loop, and only a batch that needs it gets the one that does.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from longstride.trainer.kernels import cudnn, cudnn_chunks
from longstride.trainer.kernels.kept import ATTENDED

T = TypeVar("T")


@dataclass(frozen=True)
class Kernel:
    cap: int
    window: int | None = None
    chunk: int | None = None
    """How many queries one backward call takes, or None for all of them."""

    def __call__(self, ordinals: Array, q: Array, k: Array, v: Array) -> Array:
        """Positions outside segments 0 to `cap - 1` hold garbage, both in the result and in the gradients."""
        if self.chunk:
            return cudnn_chunks.attend(self.chunk, self.cap, self.window, ordinals, q, k, v)
        return cudnn.packed(q, k, v, cudnn.Segments.of(ordinals, self.cap), window=self.window)  # type: ignore[no-any-return]


def attend(kernel: Kernel, q: Array, k: Array, v: Array, segment_ids: Array, crowded: bool = True) -> Array:
    """`crowded` is whether a row may hold more segments than the cap. The result is as wide as the queries."""
    k, v = (cudnn.for_packed_calls(q, x) for x in (k, v))
    return (partial(_with_loop, kernel) if crowded else kernel)(ordinals(segment_ids), q, k, v)


def ordinals(segment_ids: Array) -> Array:
    """Numbers each row's segments from 0. Its padding counts as one, so that every position of a result is written."""
    return jnp.cumsum(jnp.diff(segment_ids, axis=1, prepend=segment_ids[:, :1]) != 0, axis=1)


def over_all_segments(cap: int, crowded: bool, ordinals: Array, call: Callable[[Array], T]) -> T:
    """Covers every segment with `call`, whose [rows, seq, ...] results are valid only for ordinals 0 to `cap - 1`."""
    return _fill_in(cap, ordinals, call(ordinals), call) if crowded else call(ordinals)


def _fill_in(cap: int, ordinals: Array, first: T, call: Callable[[Array], T]) -> T:
    """`first`, with the positions past each row's first `cap` segments taken from further calls."""

    def turn(state: tuple[Array, T]) -> tuple[Array, T]:
        shifted, so_far = state

        def pending(new: Array, old: Array) -> Array:
            return jnp.where(jnp.expand_dims(shifted >= 0, range(2, new.ndim)), new, old)

        return shifted - cap, jax.tree.map(pending, call(shifted), so_far)

    return lax.while_loop(lambda state: state[0][:, -1].max() >= 0, turn, (ordinals - cap, first))[1]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_loop(kernel: Kernel, ordinals: Array, q: Array, k: Array, v: Array) -> Array:
    return _fill_in(kernel.cap, ordinals, kernel(ordinals, q, k, v), lambda shifted: kernel(shifted, q, k, v))


def _forward(kernel: Kernel, ordinals: Array, q: Array, k: Array, v: Array) -> tuple[Array, tuple[Any, ...]]:
    first, pullback = jax.vjp(partial(kernel, ordinals), q, k, v)
    out = checkpoint_name(_fill_in(kernel.cap, ordinals, first, lambda shifted: kernel(shifted, q, k, v)), ATTENDED)
    # The whole result serves the first call's backward pass as well as its own does, which then need not be kept.
    return out, (jax.tree.map(lambda kept: out if kept is first else kept, pullback), q, k, v, ordinals)


def _backward(kernel: Kernel, kept: tuple[Any, ...], d_out: Array) -> tuple[Array | None, ...]:
    pullback, q, k, v, ordinals = kept

    def call(shifted: Array) -> Any:
        return jax.vjp(partial(kernel, shifted), q, k, v)[1](d_out)

    return None, *_fill_in(kernel.cap, ordinals, pullback(d_out), call)


_with_loop.defvjp(_forward, _backward)
