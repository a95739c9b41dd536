"""Attention sinks on top of cuDNN, which does not offer them.

A sink only adds to the softmax's denominator, so it scales a head's result by `sigmoid(logsumexp - sink)`. cuDNN's
backward pass uses whatever result and denominators it is handed. If those include the sinks, it gives the gradients of
attention with sinks.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from longstride.trainer.kernels import cudnn, cudnn_chunks
from longstride.trainer.kernels.cudnn_documents import Kernel, over_all_segments
from longstride.trainer.kernels.kept import ATTENDED


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def attend(kernel: Kernel, crowded: bool, ordinals: Array, q: Array, k: Array, v: Array, sinks: Array) -> Array:
    return _forward(kernel, crowded, ordinals, q, k, v, sinks)[0]


def _forward(
    kernel: Kernel, crowded: bool, ordinals: Array, q: Array, k: Array, v: Array, sinks: Array
) -> tuple[Array, Any]:
    def call(ordinals: Array) -> tuple[Array, Array]:
        return cudnn.with_statistics(ordinals, kernel.cap, q, k, v, kernel.window)

    out, statistics = over_all_segments(kernel.cap, crowded, ordinals, call)
    out = (out * jax.nn.sigmoid(statistics - sinks)[..., None]).astype(out.dtype)
    out, statistics = (checkpoint_name(x, ATTENDED) for x in (out, jnp.logaddexp(statistics, sinks)))
    return out, (ordinals, sinks, q, k, v, out, statistics)


def _backward(kernel: Kernel, crowded: bool, kept: Any, d_out: Array) -> tuple[Array | None, ...]:
    ordinals, sinks, q, k, v, out, statistics = kept

    def call(ordinals: Array) -> Any:
        chunk, arrays = kernel.chunk or q.shape[1], (ordinals, q, k, v, out, statistics)
        return cudnn_chunks.backward(chunk, kernel.cap, kernel.window, arrays, d_out)[1:]

    pull = (d_out.astype(jnp.float32) * out).sum(axis=-1)
    d_sinks = -(jnp.exp(sinks - statistics) * pull).sum(axis=(0, 1))
    return None, *over_all_segments(kernel.cap, crowded, ordinals, call), d_sinks


attend.defvjp(_forward, _backward)
