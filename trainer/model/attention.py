"""Causal attention within segments, whatever the kernel. q is [rows, seq, heads, head_dim]; k and v may have fewer
heads, each of which serves a run of neighbouring query heads, and v another width. With a `window`, a query sees only
that many keys, ending with its own. `sinks` has one more logit for each head, which takes weight and has no value."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from longstride.trainer.kernels import blockwise, cudnn, cudnn_documents, cudnn_sinks, reference
from longstride.trainer.kernels.cudnn_limits import FEWEST_SLOTS, NARROW_VALUES, Call, row_slots
from longstride.trainer.kernels.kept import ATTENDED
from longstride.trainer.model.compute_spec import ComputeSpec

_SHARPNESS = 1024
"""cuDNN gives no maximum. But for n logits, `logsumexp(1024 x logits) / 1024` is at most `ln(n) / 1024` above it."""


def attend(spec: ComputeSpec, q: Array, k: Array, v: Array, segment_ids: Array, sinks: Array | None = None) -> Array:
    window, width = _window(spec, q), v.shape[3]
    if spec.attention != "cudnn":
        plain = reference.attend if spec.attention == "reference" else partial(blockwise.attend, spec.precision)
        return checkpoint_name(plain(q, k, v, segment_ids, window, sinks), ATTENDED)  # type: ignore[no-any-return]
    (rows, seq, heads, head_dim), slots = q.shape, row_slots(spec.model, spec.documents)
    whole = Call(rows, slots, seq, seq, heads, k.shape[2], head_dim)
    chunk = spec.backward_chunk or whole.chunk(spec.generation or 0, spec.deterministic, window)
    if not (spec.documents or chunk or sinks is not None):
        return cudnn.causal(q, k, _unpacked_values(q, v), window)[..., :width]  # type: ignore[no-any-return]
    kernel = cudnn_documents.Kernel(max(slots, FEWEST_SLOTS), window, chunk)
    segment_ids, crowded = (segment_ids, spec.crowded) if spec.documents else (jnp.zeros_like(segment_ids), False)
    if sinks is None:
        return cudnn_documents.attend(kernel, q, k, v, segment_ids, crowded)[..., :width]
    k, v = (cudnn.for_packed_calls(q, x) for x in (k, v))
    return cudnn_sinks.attend(kernel, crowded, cudnn_documents.ordinals(segment_ids), q, k, v, sinks)[..., :width]


def largest_logits(spec: ComputeSpec, q: Array, k: Array, v: Array, segment_ids: Array) -> Array:
    """Each head's largest unmasked attention logit, or 0 if that is larger. It costs one more forward pass."""
    (q, k, v), window = lax.stop_gradient((q, k, v)), _window(spec, q)
    if spec.attention != "cudnn":
        largest = blockwise.largest_logits(spec.precision, q, k, segment_ids, window)
    elif spec.documents:
        cap, keys = spec.model.max_documents, cudnn.for_packed_calls(q, k)

        def call(ordinals: Array) -> Array:
            return cudnn.with_statistics(ordinals, cap, q, keys, keys, window, _SHARPNESS)[1] / _SHARPNESS

        largest = cudnn_documents.over_all_segments(cap, spec.crowded, cudnn_documents.ordinals(segment_ids), call)
    else:
        largest = cudnn.causal(q, k, _unpacked_values(q, v), window, _SHARPNESS)[1].mT / _SHARPNESS
    return largest.max(axis=(0, 1), where=segment_ids[..., None] > 0, initial=0)


def crowded_rows(spec: ComputeSpec, segment_ids: Any) -> Any:
    """How many rows have more documents than one call of cuDNN takes, if cuDNN is in use. Takes NumPy or JAX arrays."""
    if not spec.caps_documents:
        return np.int32(0)
    is_padded = segment_ids.shape[1] % (spec.sharding.size("context") * spec.sharding.size("tensor")) > 0
    segments = 1 + is_padded + (segment_ids[:, 1:] != segment_ids[:, :-1]).sum(axis=1)
    return (segments > spec.model.max_documents).sum()


def _window(spec: ComputeSpec, q: Array) -> int | None:
    return spec.kind.window if spec.kind.window and spec.kind.window < q.shape[1] else None


def _unpacked_values(q: Array, v: Array) -> Array:
    return v if (q.shape[3], v.shape[3]) == NARROW_VALUES else cudnn.widened(q, v)
