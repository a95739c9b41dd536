"""Sends tokens through the experts that they chose, at a cost that follows the tokens and not the number of experts.

The choices are sorted by expert. One batched product takes the first `capacity` of each expert's, which is nearly all
of them under an even load, and a loop takes the rest a tile at a time. Along `mesh.expert` the choices first travel to
their experts' devices by an all-to-all of fixed size, which is repeated for any that did not fit. None is dropped.

How often those loops run depends on the data, so JAX cannot differentiate them. Their backward passes compute each
turn again, and add its gradients in place.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.layout import Layout, with_layout_constraint

from longstride.trainer.config.model import ExpertsConfig
from longstride.trainer.kernels.expert_tiles import EXCHANGE_LOOP, TILE_LOOP, Tiles, exchange_size
from longstride.trainer.kernels.kept import ROUTES
from longstride.trainer.parallel.sharding import Sharding

Arrays = dict[str, Array]
Mlp = Callable[[Array, Arrays, Arrays], Array]
"""Of [experts, rows, dim], those experts' weights, and the operands that they were cast to."""


class Queues(NamedTuple):
    """Choices, queued by where they go. One for a queue that does not exist waits in none."""

    order: Array
    starts: Array
    lengths: Array
    queue: Array
    position: Array
    """Of each choice in its queue."""

    @classmethod
    def of(cls, queue: Array, count: int) -> Self:
        """By counting: a sort is dozens of kernels, which take XLA minutes to compile for a GPU."""
        is_in, numbers = queue[:, None] == jnp.arange(count), jnp.arange(len(queue))
        so_far = jnp.cumsum(is_in, axis=0, dtype=jnp.int32)
        lengths, position = (checkpoint_name(x, ROUTES) for x in (so_far[-1], (so_far * is_in).sum(axis=1) - 1))
        starts = jnp.cumsum(lengths) - lengths
        places = jnp.where(queue < count, starts[jnp.minimum(queue, count - 1)] + position, len(queue) + numbers)
        order = jnp.zeros_like(numbers).at[places].set(numbers, mode="drop", unique_indices=True)
        return cls(checkpoint_name(order, ROUTES), starts, lengths, queue, position)

    def choices(self, queues: Array, first: Array | int, size: int) -> Array:
        """[queues, size]: those at `size` positions from `first`. Past a queue's end, an index out of bounds."""
        positions = jnp.reshape(first, (-1, 1)) + jnp.arange(size)
        found = self.order.at[self.starts[queues, None] + positions].get(mode="clip")
        return jnp.where(positions < self.lengths[queues, None], found, len(self.order))

    def through(self, function: Callable[[Array, Array], Array], x: Array, first: Array | int, size: int) -> Array:
        """Applies `function` to the [queues, size, dim] tokens at those positions, and to the choices that they made.
        Returns [choices, dim], with zeros for all others."""
        count = len(self.lengths)
        choices = self.choices(jnp.arange(count), first, size)
        is_taken = (self.position >= first) & (self.position < first + size) & (self.queue < count)
        slots = jnp.where(is_taken, self.queue * size + self.position - first, count * size)
        tokens = _take(x, choices.ravel() // (len(slots) // len(x)), slots.reshape(len(x), -1))
        results = function(tokens.reshape(count, size, -1), choices)
        return _take(results.reshape(count * size, -1), slots, choices.reshape(-1, 1))


@dataclass(frozen=True)
class Experts:
    mlp: Mlp
    sharding: Sharding
    on_cpu: bool
    config: ExpertsConfig

    def __call__(self, x: Array, chosen: Array, weights: Arrays, operands: Arrays) -> tuple[Array, Array]:
        """`chosen` is [tokens, active], with the number of experts for no choice. Returns each choice's result as
        [tokens, active, dim], and whether it missed the first exchange."""
        sharding, own = self.sharding, len(next(iter(operands.values())))
        devices = sharding.size("expert")
        tiles = Tiles.of(self.config, len(x), devices, self.on_cpu)
        if devices == 1:
            results = self._own(x, chosen.ravel(), tiles, weights, operands)
            return results.reshape(*chosen.shape, -1), jnp.zeros(chosen.shape, bool)
        queues = Queues.of(chosen.ravel() // own, devices)
        size = exchange_size(self.config, len(x), devices)

        def exchange(x: Array, weights: Arrays, given: Any, turn: Array | int) -> Array:
            queues, experts, operands = given

            def there_and_back(tokens: Array, choices: Array) -> Array:
                wanted = sharding.exchange(_rows_of(experts, choices, own), "expert").ravel()
                arrived = sharding.exchange(tokens, "expert").reshape(len(wanted), -1)
                results = self._own(arrived, wanted, tiles, weights, operands)
                return sharding.exchange(results.reshape(tokens.shape), "expert")

            return queues.through(there_and_back, x, turn * size, size)  # type: ignore[no-any-return]

        given = queues, chosen.ravel() % own, operands
        turns = -(-sharding.max(queues.lengths.max(), ("expert",)) // size)
        results = _with_further_exchanges(exchange, x, weights, given, turns)
        return results.reshape(*chosen.shape, -1), (queues.position >= size).reshape(chosen.shape)

    def _own(self, x: Array, chosen: Array, tiles: Tiles, weights: Arrays, operands: Arrays) -> Array:
        """Through this device's experts."""
        return _grouped(self.mlp, tiles, x, weights, operands, Queues.of(chosen, len(next(iter(operands.values())))))


def _further_tiles(tiles: Tiles, queues: Queues, turn: Callable[[Any, Array, Array], Any], state: Any) -> Any:
    """Calls `turn(state, experts, choices)` for the experts that have most left, until none has any."""

    def next_turn(carry: tuple[Array, Any]) -> tuple[Array, Any]:
        done, state = carry
        experts = lax.top_k(queues.lengths - done, tiles.at_a_time)[1]
        choices = queues.choices(experts, done[experts], tiles.rows)
        return done.at[experts].add(tiles.rows), turn(state, experts, choices)

    with jax.named_scope(TILE_LOOP):
        start = jnp.full_like(queues.lengths, tiles.capacity), state
        return lax.while_loop(lambda carry: (carry[0] < queues.lengths).any(), next_turn, start)[1]


def _first_product(mlp: Mlp, tiles: Tiles, operands: Arrays, queues: Queues, x: Array, weights: Arrays) -> Array:
    return queues.through(lambda tokens, _: mlp(tokens, weights, operands), x, 0, tiles.capacity)


def _tile(x: Array, operands: Arrays, queues: Queues, experts: Array, choices: Array) -> tuple[Array, Arrays, Arrays]:
    """What `mlp` takes. A product reads only the operands, so the weights need only have their shapes."""
    own = {name: operand[experts] for name, operand in operands.items()}
    return _rows_of(x, choices // (len(queues.order) // len(x))), _unread(own), own


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _grouped(mlp: Mlp, tiles: Tiles, x: Array, weights: Arrays, operands: Arrays, queues: Queues) -> Array:
    return _grouped_forward(mlp, tiles, x, weights, operands, queues)[0]


def _grouped_forward(
    mlp: Mlp, tiles: Tiles, x: Array, weights: Arrays, operands: Arrays, queues: Queues
) -> tuple[Array, Any]:
    def turn(results: Array, experts: Array, choices: Array) -> Array:
        return results.at[choices].set(mlp(*_tile(x, operands, queues, experts, choices)), mode="drop")

    results, pullback = jax.vjp(partial(_first_product, mlp, tiles, operands, queues), x, weights)
    return _further_tiles(tiles, queues, turn, results), (pullback, x, operands, queues)


def _grouped_backward(mlp: Mlp, tiles: Tiles, kept: Any, d_results: Array) -> tuple[Any, ...]:
    pullback, x, operands, queues = kept

    def turn(totals: tuple[Array, Arrays], experts: Array, choices: Array) -> tuple[Array, Arrays]:
        tokens, weights, own = _tile(x, operands, queues, experts, choices)
        d_tokens, d_weights = jax.vjp(lambda x, w: mlp(x, w, own), tokens, weights)[1](_rows_of(d_results, choices))
        d_x = totals[0].at[choices // (len(d_results) // len(x))].add(d_tokens, mode="drop")
        sums = {name: total.at[experts].add(d_weights[name], unique_indices=True) for name, total in totals[1].items()}
        # Or XLA carries the sums in the order in which they travel, and transposes all of them twice in each turn.
        return d_x, jax.tree.map(lambda x: with_layout_constraint(x, Layout(tuple(range(x.ndim)))), sums)

    return *_further_tiles(tiles, queues, turn, pullback(d_results)), None, None


_grouped.defvjp(_grouped_forward, _grouped_backward)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_further_exchanges(exchange: Any, x: Array, weights: Arrays, given: Any, turns: Array) -> Array:
    return _exchanges_forward(exchange, x, weights, given, turns)[0]


def _exchanges_forward(exchange: Any, x: Array, weights: Arrays, given: Any, turns: Array) -> tuple[Array, Any]:
    first, pullback = jax.vjp(lambda x, weights: exchange(x, weights, given, 0), x, weights)
    return _add_turns(first, turns, lambda turn: exchange(x, weights, given, turn)), (pullback, x, given, turns)


def _exchanges_backward(exchange: Any, kept: Any, d_results: Array) -> tuple[Any, ...]:
    pullback, x, given, turns = kept

    def gradients(turn: Array) -> Any:
        return jax.vjp(lambda x, weights: exchange(x, weights, given, turn), x, _unread(given[-1]))[1](d_results)

    return *_add_turns(pullback(d_results), turns, gradients), None, None


_with_further_exchanges.defvjp(_exchanges_forward, _exchanges_backward)


def _add_turns(first: Any, turns: Array, result: Callable[[Array], Any]) -> Any:
    with jax.named_scope(EXCHANGE_LOOP):
        return lax.fori_loop(1, turns, lambda turn, total: jax.tree.map(jnp.add, total, result(turn)), first)


@jax.custom_vjp
def _take(x: Array, rows: Array, readers: Array) -> Array:
    """`readers` lists, for each row of `x`, where it goes. So the gradient is a gather too, and not a slow scatter."""
    return _rows_of(x, rows)


_take.defvjp(
    lambda x, rows, readers: (_rows_of(x, rows), readers),
    lambda readers, gradient: (_rows_of(gradient, readers).sum(axis=1), None, None),
)


def _rows_of(x: Array, rows: Array, otherwise: int = 0) -> Array:
    return x.at[rows].get(mode="fill", fill_value=otherwise, wrap_negative_indices=False)


def _unread(operands: Arrays) -> Arrays:
    return {name: jnp.zeros(operand.shape) for name, operand in operands.items()}
