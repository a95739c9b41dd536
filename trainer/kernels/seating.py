"""Where each choice of an expert sits in a sorted buffer, and the gathers that carry rows there and back."""

import operator
from functools import reduce
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from longstride.trainer.kernels.kept import ROUTES


class Queues(NamedTuple):
    """The [tokens, active] choices, queued by their expert or device. A queue number out of range means no choice."""

    queue: Array
    position: Array
    lengths: Array

    @classmethod
    def of(cls, queue: Array, count: int, keep: bool = True) -> Self:
        """Counts instead of sorting, since a sort is dozens of kernels, which take XLA minutes to compile for a GPU.
        With `keep`, the backward pass reuses the result."""
        each = (queue[..., None] == jnp.arange(count)).sum(axis=1, dtype=jnp.int32)
        so_far = jnp.cumsum(each, axis=0)
        in_token = (jnp.tri(queue.shape[1], k=-1, dtype=bool) & (queue[..., None] == queue[:, None])).sum(axis=-1)
        position = jnp.take_along_axis(so_far - each, queue, axis=1, mode="clip") + in_token
        return cls(queue, *(checkpoint_name(each, ROUTES) if keep else each for each in (position, so_far[-1])))

    def seat(self, starts: Array, rows: int, first: Array | int, size: int) -> "Seating":
        """Gives rows of a buffer to `size` choices of each queue, from position `first`. A queue's rows begin at its
        entry in `starts`."""
        is_taken = (self.queue < len(self.lengths)) & (self.position >= first) & (self.position < first + size)
        numbers = jnp.arange(self.queue.size).reshape(self.queue.shape)
        row = jnp.where(is_taken, starts.at[self.queue].get(mode="clip") + self.position - first, rows + numbers)
        choice = jnp.full(rows, self.queue.size).at[row.ravel()].set(numbers.ravel(), mode="drop", unique_indices=True)
        return Seating(checkpoint_name(row, ROUTES), checkpoint_name(choice, ROUTES)[:, None])


class Seating(NamedTuple):
    """Each choice's row in a buffer, and each row's choice. An index that is out of bounds means that it has none."""

    row: Array
    choice: Array

    def dispatch(self, x: Array) -> Array:
        """Copies the [tokens, dim] activations into the buffer. A row with no choice is zeros."""
        return _sum_of_rows(x, self.choice // self.row.shape[1], self.row)

    def dispatch_gates(self, gates: Array) -> Array:
        return _sum_of_rows(gates.reshape(-1, 1), self.choice, self.row.reshape(-1, 1))

    def combine(self, results: Array) -> Array:
        return _sum_of_rows(results, self.row, self.choice // self.row.shape[1])


@jax.custom_vjp
def _sum_of_rows(x: Array, rows: Array, readers: Array) -> Array:
    """Each result is the sum of some `rows` of `x`. `readers` lists the results that each row of `x` goes into, so the
    gradient is a gather too, and not a slow scatter."""
    return reduce(operator.add, (rows_of(x, each).astype(jnp.float32) for each in rows.T)).astype(x.dtype)


_sum_of_rows.defvjp(
    lambda x, rows, readers: (_sum_of_rows.fun(x, rows, readers), (rows, readers)),
    lambda kept, gradient: (_sum_of_rows.fun(gradient, *kept[::-1]), None, None),
)


def rows_of(x: Array, rows: Array, otherwise: int = 0) -> Array:
    return x.at[rows].get(mode="fill", fill_value=otherwise, wrap_negative_indices=False)
