"""Grouped matmuls: rows are sorted into groups, and each group is multiplied by its own matrix.

Each group starts on a new tile of rows, so a tile needs only one matrix. The rows that fill up a
group's last tile must be zero in at least one operand of each gradient. Tiles after the last group's hold anything.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from longstride.trainer.kernels.precision import Precision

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
    """The kernel for any GPU: a plain matmul for each tile, with the stacks' matrices side by side. It also takes the
    tiles that are not in use, which are zeros, or the host would have to wait for a count.

    Given this kernel on a CPU, `Experts` uses `CpuExperts` instead.
    """

    precision: Precision
    axis = 0

    def forward(self, x: Array, stacks: list[Array], tiles: Tiles, turned: bool) -> list[Array]:
        rows = len(x) // len(tiles.group)

        def turn(n: Array, ys: list[Array]) -> list[Array]:
            y = self.precision.einsum("ti,io->to", _rows([x], n * rows, rows), _matrices(stacks, tiles.group[n]))
            return [_put(each, part, n * rows) for each, part in zip(ys, jnp.split(y, len(ys), axis=1), strict=True)]

        empty = [jnp.zeros((len(x), w.shape[2]), x.dtype) for w in stacks]
        return lax.fori_loop(0, len(tiles.group), turn, empty)  # type: ignore[no-any-return]

    def backward(self, x: Array, stacks: list[Array], tiles: Tiles, turned: bool, d_ys: list[Array]) -> Gradients:
        rows = len(x) // len(tiles.group)

        def turn(n: Array, totals: Gradients) -> Gradients:
            group, d_y = tiles.group[n], _rows(d_ys, n * rows, rows)
            d_x = self.precision.einsum("to,io->ti", d_y, _matrices(stacks, group))
            parts = jnp.split(self.precision.sum_of_outer(_rows([x], n * rows, rows), d_y), len(stacks), axis=1)
            sums = [_put(w, _rows([w], group, 1) + part, group) for w, part in zip(totals[1], parts, strict=True)]
            return _put(totals[0], d_x, n * rows), sums

        empty = jnp.zeros_like(x), [jnp.zeros(w.shape) for w in stacks]
        return lax.fori_loop(0, len(tiles.group), turn, empty)  # type: ignore[no-any-return]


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
