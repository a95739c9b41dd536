"""The gated delta rule, a linear attention, and the short convolution that goes before it.

Each head has a state, a float32 matrix that maps keys to values. A token lets the state decay, moves what it holds for
the token's key towards the token's value, and reads it with its query. The state is zero where a document starts.
`step` is the definition. `chunked` computes the same with matmuls, 64 tokens at a time (Yang et al., 2025).
"""

import operator
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from longstride.trainer.kernels.kept import DELTA_CHUNK, DELTA_SPAN, DELTA_STATES
from longstride.trainer.kernels.precision import Precision

_exact = partial(jnp.einsum, precision=lax.Precision.HIGHEST)
_matmul = partial(jnp.matmul, precision=lax.Precision.HIGHEST)


class Tokens(NamedTuple):
    """The rule's inputs. Each begins with the axes [rows, seq, key heads]. A key head serves a group of value heads."""

    q: Array
    """[..., key_head_dim], and so is `k`."""
    k: Array
    v: Array
    """[..., group, value_head_dim]"""
    log_decay: Array
    """float32 [..., group], and so is `beta`."""
    beta: Array
    """How far the state moves towards the value."""

    def zero_state(self) -> Array:
        rows, _, heads, group, width = self.v.shape
        return jnp.zeros((rows, heads, group, self.k.shape[-1], width))


def document_starts(segment_ids: Array) -> Array:
    return jnp.pad(segment_ids[:, 1:] != segment_ids[:, :-1], [(0, 0), (1, 0)], constant_values=True)


def convolve(x: Array, taps: Array, starts: Array) -> Array:
    """Convolves [rows, seq, ...] with [taps, ...], causally and within each document. The last tap is the token's
    own."""
    total, reaches = x * taps[-1], jnp.ones_like(starts)
    for back in range(1, min(len(taps), x.shape[1])):
        reaches &= ~_delayed(starts, back - 1)
        total += jnp.where(jnp.expand_dims(reaches, range(2, x.ndim)), _delayed(x, back), 0) * taps[-1 - back]
    return total


def step(state: Array, token: Tokens) -> tuple[Array, Array]:
    """The next state and the result, for one token of each row."""
    state *= jnp.exp(token.log_decay)[..., None, None]
    change = token.beta[..., None] * (token.v - _exact("rhk,rhgkv->rhgv", token.k, state))
    state += _exact("rhk,rhgv->rhgkv", token.k, change)
    return state, _exact("rhk,rhgkv->rhgv", token.q, state)


def recurrent(tokens: Tokens, starts: Array) -> Array:
    """Runs `step` along the rows, a token at a time. The result has the shape of `tokens.v`."""

    def restart_and_step(state: Array, given: tuple[Tokens, Array]) -> tuple[Array, Array]:
        return step(jnp.where(given[1][:, None, None, None, None], 0, state), given[0])

    by_position = jax.tree.map(lambda x: x.swapaxes(0, 1), (tokens, starts))
    return lax.scan(restart_and_step, tokens.zero_state(), by_position)[1].swapaxes(0, 1).astype(tokens.v.dtype)


def chunked(precision: Precision, tokens: Tokens, starts: Array) -> Array:
    """The rule in matmuls. A row is cut into spans: of a few chunks on a GPU, and of one on a CPU, whose cache holds no
    more. The backward pass keeps only the state before each span, and recomputes one span at a time."""
    rows, seq = starts.shape
    size, spans = min(seq, DELTA_CHUNK), -(-seq // (DELTA_CHUNK if precision.on_cpu else DELTA_SPAN))
    chunks = -(-seq // (spans * size))

    def cut(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, spans * chunks * size - seq)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(rows, spans, chunks, size, *x.shape[2:]).swapaxes(0, 1)

    precision = Precision("float32", on_cpu=True) if precision.on_cpu else precision
    results = _spans(precision, tokens.zero_state(), *jax.tree.map(cut, (tokens, starts)))
    return results.swapaxes(0, 1).reshape(rows, -1, *tokens.v.shape[2:])[:, :seq]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _spans(precision: Precision, state: Array, tokens: Tokens, starts: Array) -> Array:
    return _spans_forward(precision, state, tokens, starts)[0]


def _spans_forward(precision: Precision, state: Array, tokens: Tokens, starts: Array) -> tuple[Array, Any]:
    def one(before: Array, given: tuple[Tokens, Array]) -> tuple[Array, tuple[Array, Array]]:
        after, results = _span(precision, before, *given)
        return after, (results, before)

    results, states = lax.scan(one, state, (tokens, starts))[1]
    return results, (checkpoint_name(states, DELTA_STATES), tokens, starts)


def _spans_backward(precision: Precision, kept: Any, d_results: Array) -> tuple[Array, Tokens, None]:
    def one(d_state: Array, given: Any) -> Any:
        state, tokens, starts, d_results = given
        return jax.vjp(partial(_span, precision, starts=starts), state, tokens)[1]((d_state, d_results))

    return *lax.scan(one, jnp.zeros_like(kept[0][0]), (*kept, d_results), reverse=True), None


_spans.defvjp(_spans_forward, _spans_backward)


def _span(precision: Precision, state: Array, tokens: Tokens, starts: Array) -> tuple[Array, Array]:
    """Computes one span of [rows, chunks, size, ...]. In the formulas, c is a chunk, r a row, h a key head, g one of
    its value heads, i a token and j an earlier one. What a mask hides is multiplied by exactly zero, so it cannot move
    even a bit."""
    einsum, size, times = precision.einsum, starts.shape[2], partial(_times, precision)
    q, k = (jnp.einsum("rcihk->crhik", x) for x in tokens[:2])
    v, beta = jnp.einsum("rcihgv->crhgiv", tokens.v), jnp.einsum("rcihg->crhgi", tokens.beta)
    documents = starts.cumsum(axis=2).swapaxes(0, 1)  # Number 0 goes on from the chunk before.
    visible = (documents[..., :, None] == documents[..., None, :]) & jnp.tri(size, dtype=bool)
    summed = _exact("crij,rcjhg->crhgi", visible.astype(jnp.float32), tokens.log_decay)
    decay = jnp.exp(jnp.where(visible[:, :, None, None], summed[..., :, None] - summed[..., None, :], -jnp.inf))
    of_state = jnp.where(documents[:, :, None, None] == 0, jnp.exp(summed), 0)

    # A token's change to the state depends on the changes before it in the chunk: a triangular system.
    overlaps = times(einsum("crhik,crhjk->crhij", k, k)[:, :, :, None], decay, beta[..., None])
    solved = times(_inverse(jnp.tril(overlaps, -1)), beta[..., None, :])
    written = einsum("crhgij,crhgjv->crhgiv", solved, v)
    erased = einsum("crhgij,crhjk->crhgik", times(solved, of_state[..., None, :]), k, precision.operands)

    def one_chunk(state: Array, given: Any) -> tuple[Array, tuple[Array, Array]]:
        written, erased, k, to_end, of_state = given
        changes = written - einsum("rhgik,rhgkv->rhgiv", erased, state)
        after = state * of_state[..., None, None] + einsum(
            "rhgki,rhgiv->rhgkv", times(k.mT[:, :, None], to_end), changes
        )
        return after, (state.astype(precision.operands), changes.astype(precision.operands))

    scanned: Any = lax.scan(one_chunk, state, (written, erased, k, decay[..., -1:, :], of_state[..., -1]))
    state, (states, changes) = scanned
    scores = times(einsum("crhik,crhjk->crhij", q, k)[:, :, :, None], decay)
    results = einsum("crhgik,crhgkv->crhgiv", times(q[:, :, :, None], of_state[..., None]), states)
    results += einsum("crhgij,crhgjv->crhgiv", scores, changes)
    return state, jnp.einsum("crhgiv->rcihgv", results.astype(v.dtype))


def _times(precision: Precision, *factors: Array) -> Array:
    """On a CPU, jax 0.10 would fuse each gradient's multiplication with its sum, into a very slow kernel."""
    apart = precision.on_cpu and jax.__version_info__ < (0, 11)
    return reduce(operator.mul, map(_summed_apart, jnp.broadcast_arrays(*factors)) if apart else factors)


@jax.custom_vjp
def _summed_apart(x: Array) -> Array:
    return x


_summed_apart.defvjp(lambda x: (x, None), lambda _, gradient: (lax.optimization_barrier(gradient),))


@jax.custom_vjp
def _inverse(lower: Array) -> Array:
    """Inverts the identity plus a strictly lower triangle, in float32, by recursion on the two diagonal blocks.
    `triangular_solve` is avoided because on a CPU it calls LAPACK, whose threads then spin beside XLA's."""
    size, half = lower.shape[-1], lower.shape[-1] // 2
    if size > 16 and size % 2 == 0:
        top, bottom = _inverse(jnp.stack([lower[..., :half, :half], lower[..., half:, half:]]))
        corner = -_matmul(_matmul(bottom, lower[..., half:, :half]), top)
        return jnp.block([[top, jnp.zeros_like(top)], [corner, bottom]])
    # Smaller halves are not worth cutting out. The bits in which row and column differ say which corner has an entry.
    apart = np.arange(size)[:, None] ^ np.arange(size)
    inverse: Array = jnp.eye(size) - lower * (apart == 1)
    for bit in range(1, (size - 1).bit_length()):
        inverse -= _matmul(_matmul(inverse, lower * (apart >> bit == 1)), inverse)
    return inverse


_inverse.defvjp(
    lambda lower: (_inverse(lower),) * 2,
    lambda inverse, d: (-_matmul(_matmul(inverse, d.mT), inverse).mT,),
)


def _delayed(x: Array, by: int) -> Array:
    return jnp.pad(x[:, : x.shape[1] - by], [(0, 0), (by, 0)] + [(0, 0)] * (x.ndim - 2))
