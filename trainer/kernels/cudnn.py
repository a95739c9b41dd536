"""cuDNN's flash attention. Only a private JAX module takes packed documents, and only this file touches it."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax._src.cudnn import fused_attention_stablehlo as fused

from longstride.data.base.errors import InputError
from longstride.trainer.config.model import ModelConfig
from longstride.trainer.kernels import cudnn_limits
from longstride.trainer.kernels.kept import ATTENDED

KEPT_AS = {"dot_product_attention_fwd_wrapper": ATTENDED}
"""The softmax's statistics are inside JAX's own gradient rule, so they are kept by the primitive that makes them."""


def generation(device: Any) -> int | None:
    """The major compute capability of an NVIDIA GPU."""
    return int(float(device.compute_capability)) if device.platform in ("gpu", "cuda") else None


def obstacle(model: ModelConfig, device: Any, documents: bool) -> str | None:
    """Why cuDNN cannot run such attention on this device, or None if it can."""
    if (major := generation(device)) is None:
        return "it needs an NVIDIA GPU"
    try:
        fused.check_cudnn_version()
    except (RuntimeError, SystemError):  # Some versions fail to translate their own error.
        return "JAX finds no cuDNN library"
    return cudnn_limits.obstacle(model, major, documents)


def causal(q: Array, k: Array, v: Array, window: int | None = None, sharpness: float | None = None) -> Any:
    """With `sharpness`, the logits are multiplied by it, and their logsumexp is returned too: [rows, heads, seq]."""
    scale, mask = q.shape[-1] ** -0.5 * (sharpness or 1), fused.MaskType.CAUSAL
    return fused.dot_product_attention(
        q, k, v, scale=scale, mask_type=mask, sliding_window_length=window, return_residual=bool(sharpness)
    )


def widened(q: Array, v: Array) -> Array:
    """Pads the values with zeros to the width of the queries."""
    return jnp.pad(v, [(0, 0)] * 3 + [(0, q.shape[3] - v.shape[3])]) if v.shape[3] < q.shape[3] else v


def for_packed_calls(q: Array, keys_or_values: Array) -> Array:
    """Gives keys or values the queries' width, and before jax 0.12.1 their number of heads: JAX's offsets assume so."""
    if q.size >= 2**31:
        raise InputError(f"cuDNN takes under 2^31 query elements, not {q.size:,}. Raise train.microbatches.")
    keys_or_values = widened(q, keys_or_values)
    if jax.__version_info__ < (0, 12, 1):
        return jnp.repeat(keys_or_values, q.shape[2] // keys_or_values.shape[2], axis=2)
    return keys_or_values


class Segments(NamedTuple):
    """Where each row's documents lie, with one slot for each document. A slot that is not used holds -1."""

    lengths: Array
    """[rows, slots]"""
    offsets: Array
    """[rows, slots + 1]"""

    @classmethod
    def of(cls, ordinals: Array, slots: int) -> Self:
        """Slot n takes the positions whose ordinal is n. All others are left out."""
        is_in = ordinals[:, None] == jnp.arange(slots)[:, None]
        lengths, starts = is_in.sum(axis=-1, dtype=jnp.int32), is_in.argmax(axis=-1).astype(jnp.int32)
        offsets = jnp.pad(jnp.where(lengths > 0, starts, -1), [(0, 0), (0, 1)], constant_values=-1)
        return cls(jnp.where(lengths > 0, lengths, -1), offsets)

    def by_token(self, statistics: Array, ordinals: Array) -> Array:
        """cuDNN's statistics as [rows, seq, heads]. They come as [rows x slots, heads, place in the segment], and the
        slots that are used come first."""
        slots = jnp.cumsum(self.lengths.ravel() > 0).reshape(self.lengths.shape) - 1
        slot, start = (jnp.take_along_axis(x, ordinals, axis=1, mode="clip") for x in (slots, self.offsets))
        return statistics.at[slot, :, jnp.arange(ordinals.shape[1]) - start].get(mode="clip")

    def by_slot(self, statistics: Array) -> Array:
        """The reverse of `by_token`."""
        lengths, places = self.lengths.ravel(), jnp.arange(statistics.shape[1])
        used = (jnp.cumsum(lengths > 0) > jnp.arange(len(lengths))[:, None]).argmax(axis=1)
        rows, starts = used // self.lengths.shape[1], self.offsets[:, :-1].ravel()[used]
        found = statistics.at[rows[:, None], starts[:, None] + places].get(mode="clip")
        return jnp.where((places < lengths[used, None])[..., None], found, 0).swapaxes(1, 2)


def packed(
    q: Array,
    k: Array,
    v: Array,
    queries: Segments,
    keys: Segments | None = None,
    window: int | None = None,
    statistics: bool = False,
    sharpness: float = 1,
) -> Any:
    """Causal attention within each segment. Given `keys`, each segment of queries sees the whole of its slot's keys.

    Positions outside the segments are left unwritten, in the result and in the gradients. With `statistics`, the log
    of each softmax's denominator is returned too.
    """
    return fused.dot_product_attention(
        q,
        k,
        v,
        q_seqlen=queries.lengths,
        kv_seqlen=(keys or queries).lengths,
        q_offsets=queries.offsets,
        kv_offsets=(keys or queries).offsets,
        scale=q.shape[-1] ** -0.5 * sharpness,
        mask_type=fused.MaskType.PADDING if keys else fused.MaskType.PADDING_CAUSAL,
        sliding_window_length=window,
        return_residual=statistics,
    )


def with_statistics(
    ordinals: Array, slots: int, q: Array, k: Array, v: Array, window: int | None, sharpness: float = 1
) -> tuple[Array, Array]:
    """`packed` for the segments whose ordinals are below `slots`, and each query's logsumexp: [rows, seq, heads]."""
    segments = Segments.of(ordinals, slots)
    out, statistics = packed(q, k, v, segments, window=window, statistics=True, sharpness=sharpness)
    return out, segments.by_token(statistics, ordinals)
