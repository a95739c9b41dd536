"""Grouped matmuls: rows are sorted into groups, and each group is multiplied by its own matrix.

Each group starts on a new tile of rows, so a tile needs only one matrix. The rows that fill up a
group's last tile must be zero in at least one operand of each gradient. Tiles after the last group's hold anything.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from longstride.trainer.kernels.expert_tiles import LOOP_TILES
from longstride.trainer.kernels.precision import Precision

T = TypeVar("T")
_SMALL_TILE = 32
"""With fewer rows, a second loop would take longer to compile than it saves."""
Gradients = tuple[Array, list[Array]]
"""The gradient of `x`, and the float32 gradient of each stack of matrices."""


class Tiles(NamedTuple):
    first: Array
    """Each group's first tile, and then the number of tiles in use."""
    group: Array
    """Each tile's group. A tile that is not in use has the number of groups."""

    @classmethod
    def of(cls, lengths: Array, rows: int, count: int, least: int = 1) -> Self:
        """The kernel for GPUs needs at `least` one tile in each group, to write its gradient."""
        ends = jnp.cumsum(jnp.maximum((lengths + rows - 1) // rows, least))
        return cls(jnp.pad(ends, (1, 0)), (jnp.arange(count)[:, None] >= ends).sum(axis=1))


class Kernel(Protocol):
    """Multiplies `x` by each of several stacks of matrices of one shape, or if `turned` by their transposes."""

    @property
    def axis(self) -> int:
        """Along which a stack has its groups: 0 or 1."""

    def forward(self, x: Array, stacks: list[Array], tiles: Tiles, turned: bool) -> list[Array]: ...

    def backward(self, x: Array, stacks: list[Array], tiles: Tiles, turned: bool, d_ys: list[Array]) -> Gradients: ...


@dataclass(frozen=True)
class Loop:
    """The portable kernel: plain matmuls, with the stacks' matrices side by side. It never transposes one."""

    precision: Precision
    axis = 0

    def forward(self, x: Array, stacks: list[Array], tiles: Tiles, turned: bool) -> list[Array]:
        def turn(group: Array, start: Array, rows: int, ys: list[Array]) -> list[Array]:
            y = self.precision.einsum("ti,io->to", _rows([x], start, rows), _matrices(stacks, group))
            return [_put(each, part, start) for each, part in zip(ys, jnp.split(y, len(ys), axis=1), strict=True)]

        return self._each_piece(tiles, len(x), turn, [jnp.zeros((len(x), w.shape[2]), x.dtype) for w in stacks])

    def backward(self, x: Array, stacks: list[Array], tiles: Tiles, turned: bool, d_ys: list[Array]) -> Gradients:
        def turn(group: Array, start: Array, rows: int, totals: Gradients) -> Gradients:
            d_y = _rows(d_ys, start, rows)
            d_x = self.precision.einsum("to,io->ti", d_y, _matrices(stacks, group))
            parts = jnp.split(self.precision.sum_of_outer(_rows([x], start, rows), d_y), len(stacks), axis=1)
            sums = [_put(w, _rows([w], group, 1) + part, group) for w, part in zip(totals[1], parts, strict=True)]
            return _put(totals[0], d_x, start), sums

        return self._each_piece(tiles, len(x), turn, (jnp.zeros_like(x), [jnp.zeros(w.shape) for w in stacks]))

    def _each_piece(self, tiles: Tiles, length: int, turn: Callable[[Array, Array, int, T], T], state: T) -> T:
        """Much of a small matmul's cost on a CPU is fixed, so there a group's tiles go several at a time if they can.
        A GPU also takes the tiles that are not in use, which are zeros, or the host would have to wait for a count."""
        count, rows = len(tiles.group), length // len(tiles.group)

        def loop(starts: Array, pieces: Array | int, size: int, state: T) -> T:
            def body(n: Array, state: T) -> T:
                return turn(tiles.group[starts[n]], starts[n] * rows, size * rows, state)

            return lax.fori_loop(0, pieces, body, state)  # type: ignore[no-any-return]

        if not self.precision.on_cpu or rows < _SMALL_TILE or count < LOOP_TILES:
            return loop(jnp.arange(count), tiles.first[-1] if self.precision.on_cpu else count, 1, state)
        first, end = (tiles.first.at[tiles.group + n].get(mode="clip") for n in (0, 1))
        place, together = jnp.arange(count) - first, (end - first) // LOOP_TILES * LOOP_TILES
        begins = (place < together) & (place % LOOP_TILES == 0), (place >= together) & (place < end - first)
        for size, is_start in zip((LOOP_TILES, 1), begins, strict=True):
            state = loop(jnp.flatnonzero(is_start, size=count), is_start.sum(), size, state)
        return state


def linears(
    kernel: Kernel, x: Array, weights: list[Array], operands: list[Array], tiles: Tiles, outward: bool = False
) -> list[Array]:
    """`x` times each of these [groups, in, out] weights of one shape, as in `Precision.linear`. A kernel whose `axis`
    is 1 reads a weight as it was gathered, with `dim` first. That is its `out` axis if it is `outward`."""
    if kernel.axis:
        weights, operands = ([jnp.moveaxis(w, 1 + outward, 0) for w in each] for each in (weights, operands))
    return _linears(kernel, outward and kernel.axis == 1, x, weights, operands, tiles)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _linears(kernel: Kernel, turned: bool, x: Array, weights: Any, operands: Any, tiles: Tiles) -> list[Array]:
    return kernel.forward(x, operands, tiles, turned)


def _forward(kernel: Kernel, turned: bool, x: Array, weights: Any, operands: Any, tiles: Tiles) -> tuple[Any, Any]:
    return _linears.fun(kernel, turned, x, weights, operands, tiles), (x, operands, tiles)


def _backward(kernel: Kernel, turned: bool, kept: Any, d_ys: list[Array]) -> tuple[Any, ...]:
    x, operands, tiles = kept
    return *kernel.backward(x, operands, tiles, turned, d_ys), None, None


_linears.defvjp(_forward, _backward)


def _rows(arrays: list[Array], start: Array, count: int) -> Array:
    return jnp.concatenate([lax.dynamic_slice_in_dim(x, start, count, allow_negative_indices=False) for x in arrays], 1)


def _matrices(stacks: list[Array], group: Array) -> Array:
    return jnp.concatenate([_rows([stack], group, 1)[0] for stack in stacks], axis=1)


def _put(array: Array, rows: Array, start: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(array, rows.astype(array.dtype), start, 0, allow_negative_indices=False)
