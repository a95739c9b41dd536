"""A 64-bit fingerprint of an array's bits that is the same on any mesh.

Each element's bits are mixed with its position, and the results are summed with wrap-around in two 32-bit lanes. So
the fingerprints of an array's pieces add up to that of the whole. For a given position the mix is a bijection, so a
change to one element always shows. It guards against faults, not against an attacker. Checkpoints store these
values: the function is part of their format and cannot change.
"""

from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Lanes = tuple[int, int]
_GOLDEN = 0x9E3779B9


def fingerprint(array: jax.Array, origin: jax.Array | Sequence[int] | None = None) -> jax.Array:
    """Two uint32 lanes, for use under `jit`. `origin` is where this piece starts in the whole array."""
    place = jnp.uint32(_GOLDEN)
    for axis, size in enumerate(array.shape):
        # Each axis is mixed on its own, since a flat 32-bit index wraps in a large stacked array.
        index = lax.iota(jnp.uint32, size) + jnp.uint32(0 if origin is None else origin[axis])
        mixed = _mix(index + np.uint32(_GOLDEN * (axis + 2) % 2**32))
        place = place + mixed.reshape([size if other == axis else 1 for other in range(array.ndim)])
    bits = _bits(array)
    first = _mix(bits ^ place)
    second = _mix(first + (place << 13 | place >> 19) + np.uint32(_GOLDEN))
    # One variadic reduction reads the array once and needs no temporary; two sums are ten times slower.
    zero = np.uint32(0)
    lanes = lax.reduce((first, second), (zero, zero), lambda a, b: (a[0] + b[0], a[1] + b[1]), range(array.ndim))
    return jnp.stack(lanes)


def add(parts: Iterable[Sequence[int]]) -> Lanes:
    first = second = 0
    for part in parts:
        first, second = first + int(part[0]), second + int(part[1])
    return first % 2**32, second % 2**32


def to_hex(lanes: Sequence[int] | np.ndarray) -> str:
    return f"{int(lanes[0]):08x}{int(lanes[1]):08x}"


def _bits(array: jax.Array) -> jax.Array:
    if array.dtype == jnp.bool_:
        return array.astype(jnp.uint32)
    if array.dtype.itemsize > 4:
        raise TypeError(f"fingerprints cover elements of up to 32 bits, not {array.dtype}")
    return lax.bitcast_convert_type(array, jnp.dtype(f"uint{8 * array.dtype.itemsize}")).astype(jnp.uint32)


def _mix(x: jax.Array) -> jax.Array:
    """A bijection of 32-bit words in which each input bit reaches every output bit (MurmurHash3's constants)."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
