"""Causal attention within segments, whatever the kernel. q is [rows, seq, heads, head_dim]; k and v may have fewer
heads, each of which serves a run of neighbouring query heads. With a `window`, a query sees only that many keys,
ending with its own."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from longstride.trainer.kernels import blockwise, cudnn, cudnn_documents, reference
from longstride.trainer.kernels.cudnn_limits import FEWEST_SLOTS, Call
from longstride.trainer.kernels.kept import ATTENDED
from longstride.trainer.model.compute_spec import ComputeSpec


def attend(spec: ComputeSpec, q: Array, k: Array, v: Array, segment_ids: Array) -> Array:
    window = spec.kind.window if spec.kind.window and spec.kind.window < q.shape[1] else None
    if spec.attention != "cudnn":
        kernel = reference.attend if spec.attention == "reference" else partial(blockwise.attend, spec.precision)
        return checkpoint_name(kernel(q, k, v, segment_ids, window), ATTENDED)  # type: ignore[no-any-return]
    (rows, seq, heads, head_dim), slots = q.shape, spec.model.max_documents if spec.documents else 1
    whole = Call(rows, slots, seq, seq, heads, k.shape[2], head_dim)
    chunk = spec.backward_chunk or whole.chunk(spec.generation or 0, spec.deterministic, window)
    if not (spec.documents or chunk):
        return cudnn.causal(q, k, v, window)
    packed = cudnn_documents.Kernel(max(slots, FEWEST_SLOTS), window, chunk)
    if not spec.documents:
        return cudnn_documents.attend(packed, q, k, v, jnp.zeros_like(segment_ids), crowded=False)
    return cudnn_documents.attend(packed, q, k, v, segment_ids, spec.crowded)


def crowded_rows(spec: ComputeSpec, segment_ids: Any) -> Any:
    """How many rows have more segments than one call of cuDNN, if it is in use, takes. For NumPy's arrays or JAX's."""
    if not spec.caps_documents:
        return np.int32(0)
    is_padded = segment_ids.shape[1] % (spec.sharding.size("context") * spec.sharding.size("tensor")) > 0
    segments = 1 + is_padded + (segment_ids[:, 1:] != segment_ids[:, :-1]).sum(axis=1)
    return (segments > spec.model.max_documents).sum()
