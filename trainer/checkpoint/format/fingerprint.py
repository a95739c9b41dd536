"""A 64-bit fingerprint of an array's bits that is the same on any mesh.

Each element's bits are mixed with its position, and the results are summed with wrap-around in two 32-bit lanes. So
the fingerprints of an array's pieces add up to that of the whole. For a given position the mix is a bijection, so a
change to one element always shows. It guards against faults, not against an attacker. Checkpoints store these
values: the function is part of their format and cannot change.
"""

from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Lanes = tuple[int, int]
Origin = jax.Array | np.ndarray | Sequence[Any] | None
_GOLDEN = 0x9E3779B9


def fingerprint(array: jax.Array, origin: Origin = None) -> jax.Array:
    """Two uint32 lanes, for use under `jit`. `origin` is where this piece starts in the whole array."""
    if array.dtype.itemsize > 4:
        raise TypeError(f"fingerprints cover elements of up to 32 bits, not {array.dtype}")
    # One variadic reduction reads the array once and needs no temporary; two sums are ten times slower.
    zeros = (np.uint32(0), np.uint32(0))
    lanes = lax.reduce(_terms(jnp, array, origin), zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), range(array.ndim))
    return jnp.stack(lanes)


def fingerprint_in_numpy(array: np.ndarray, origin: Origin = None) -> Lanes:
    """The same value as `fingerprint`. It is slower, but compiles nothing, so it suits small arrays."""
    with np.errstate(over="ignore"):
        first, second = (int(terms.sum(dtype=np.uint32)) for terms in _terms(np, array, origin))
    return first, second


def add(parts: Iterable[Sequence[int]]) -> Lanes:
    first = second = 0
    for part in parts:
        first, second = first + int(part[0]), second + int(part[1])
    return first % 2**32, second % 2**32


def to_hex(lanes: Sequence[int] | np.ndarray) -> str:
    return f"{int(lanes[0]):08x}{int(lanes[1]):08x}"


def _terms(xp: ModuleType, array: Any, origin: Origin) -> tuple[Any, Any]:
    """What each element adds to each lane, in NumPy or in JAX."""
    place: Any = np.uint32(_GOLDEN)
    for axis, size in enumerate(array.shape):
        # Each axis is mixed on its own, since a flat 32-bit index wraps in a large stacked array.
        index = xp.arange(size, dtype=np.uint32) + xp.uint32(0 if origin is None else origin[axis])
        mixed = _mix(index + np.uint32(_GOLDEN * (axis + 2) % 2**32))
        place = place + mixed.reshape([size if other == axis else 1 for other in range(array.ndim)])
    first = _mix(array.view(f"uint{8 * array.dtype.itemsize}").astype(np.uint32) ^ place)
    return first, _mix(first + (place << 13 | place >> 19) + np.uint32(_GOLDEN))


def _mix(x: Any) -> Any:
    """A bijection of 32-bit words in which each input bit reaches every output bit (MurmurHash3's constants)."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
