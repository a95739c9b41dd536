"""fp8 with current scaling: each tensor is scaled by its own largest magnitude, so there is no state."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

FORWARD, BACKWARD = jnp.float8_e4m3fn, jnp.float8_e5m2
CUBLAS_CALL = "__cublas$lt$matmul$f8"
"""The name of a real fp8 matmul in a compiled program."""
SCALE = "scale"
"""The name under which a layer always keeps its scales, so that the backward pass need not look for them again."""
_EXPONENT = 0x7F800000
_SMALLEST_SCALE = 2.0**-60  # The product of two is still a normal float32.


class Scaled(NamedTuple):
    """Stands for `values * scale`."""

    values: Array
    scale: Array


def quantize(x: Array, dtype: type) -> Scaled:
    # One kernel makes the tensor and finds its maximum. Without the barrier XLA would pass float32 between two.
    x, largest = lax.optimization_barrier((x, jnp.abs(x).max()))
    return scale_down(x, largest, dtype)


def scale_down(x: Array, largest: Array, dtype: type) -> Scaled:
    """`largest` is the largest magnitude in `x`, or in each slice along its first axis.

    A scale is a power of two. So a value rounds the same whatever else is in its tensor, unless it is nearly too small
    to be held, and the mesh and the microbatches hardly change the result. A tensor that is not finite gets an infinite
    scale, which makes every matmul with it NaN.
    """
    limit = float(jnp.finfo(dtype).max)
    exact = jnp.maximum(largest.astype(jnp.float32) / limit, _SMALLEST_SCALE)
    scale = checkpoint_name(2 * (exact.view(jnp.uint32) & _EXPONENT).view(jnp.float32), SCALE)
    scaled = x.astype(jnp.float32) * lax.expand_dims(1 / scale, range(scale.ndim, x.ndim))
    # A tensor that is computed again may round a little differently, and e4m3 overflows to NaN.
    return Scaled(jnp.clip(scaled, -limit, limit).astype(dtype), scale)
