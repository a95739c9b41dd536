"""The experts on a CPU: loops that take a few hundred tokens at a time through their expert's whole MLP.

XLA copies each operand of a matmul in a loop, and small copies run on one core. So the loops make few turns, and keep
the hidden layer in the cache. An expert's tokens are cut into pieces of a few tiles at most. Pieces of similar length
are paired, and each turn multiplies one pair. Shapes are static, so each number of tiles has a loop of its own.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from longstride.trainer.kernels.grouped import Tiles
from longstride.trainer.kernels.precision import Precision
from longstride.trainer.kernels.seating import Queues, Seating

T = TypeVar("T")
Arrays = dict[str, Array]
_TOGETHER = 2
_MOST_LOOPS = 6
_WORK_PER_LOOP = 2**27
"""Each loop costs compile time, so there is one loop for every so many multiplications in a projection."""


class _Turn(NamedTuple):
    """One turn of a loop: two pieces of `rows` rows each, which lie side by side in the buffers from row `start`."""

    experts: Array
    start: Array
    rows: int

    def weights(self, stacks: Arrays) -> Arrays:
        return {name: _take(stack, self.experts) for name, stack in stacks.items()}

    def read(self, buffer: Array) -> Array:
        own = lax.dynamic_slice_in_dim(buffer, self.start, _TOGETHER * self.rows, allow_negative_indices=False)
        return own.reshape(_TOGETHER, self.rows, *buffer.shape[1:])

    def write(self, buffer: Array, values: Array) -> Array:
        values = lax.collapse(values, 0, 2).astype(buffer.dtype)
        return lax.dynamic_update_slice_in_dim(buffer, values, self.start, 0, allow_negative_indices=False)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Turns:
    """All turns, shortest first. Turn n runs `experts[n]` from row `starts[n]`, with `tiles[n]` tiles a piece."""

    experts: Array
    starts: Array
    tiles: Array
    seating: Seating
    tile: int = field(metadata={"static": True})
    loops: int = field(metadata={"static": True})

    @classmethod
    def of(cls, queues: Queues, most: int, matrix_size: int) -> Self:
        """`most` bounds the total number of choices. A tile is about a quarter of an expert's mean load."""
        own = len(queues.lengths)
        tile = min(8 * math.ceil(most / own / 32), 256)
        loops = min(max(most * matrix_size // _WORK_PER_LOOP, 1), _MOST_LOOPS, math.ceil(most / tile))
        longest = loops * tile
        # Cut the queues into pieces. The spare pieces are empty, so they sort first and no loop takes them alone.
        count = _TOGETHER * math.ceil((own + most // longest) / _TOGETHER)
        first, expert = Tiles.of(queues.lengths, longest, count, least=0)
        before = (jnp.arange(count) - first[expert]) * longest
        lengths = jnp.clip(jnp.append(queues.lengths, 0)[expert] - before, 0, longest)
        # Pair them by length, and give both pieces of a pair as many tiles as the longer one needs.
        order = jnp.argsort(lengths)
        tiles = -(-lengths[order][_TOGETHER - 1 :: _TOGETHER] // tile)
        rows = jnp.repeat(tiles * tile, _TOGETHER)
        starts = jnp.cumsum(rows) - rows
        piece = jnp.where(queues.queue < own, first[queues.queue] + queues.position // longest, count)
        # Each expert pads one tile. As the pieces are sorted, the padding within pairs totals at most `longest`.
        length = most + min(own, most) * tile + (_TOGETHER - 1) * longest
        pieces = Queues(piece, queues.position % longest, lengths)
        seating = pieces.seat(starts[jnp.argsort(order)], length, 0, longest)
        return cls(expert[order].reshape(-1, _TOGETHER), starts[::_TOGETHER], tiles, seating, tile, loops)

    def buffer(self, width: int) -> Array:
        return jnp.zeros((len(self.seating.choice), width))

    def tokens(self, turn: _Turn, x: Array) -> Array:
        """This turn's rows of `x`. Padding rows read the last token, which is harmless as their gate is zero."""
        return _take(x, turn.read(self.seating.choice)[..., 0] // self.seating.row.shape[1])

    def each(self, do: Callable[[_Turn, T], T], state: T) -> T:
        def body(rows: int, n: Array, state: T) -> T:
            return do(_Turn(self.experts[n], self.starts[n], rows), state)

        for tiles in range(1, self.loops + 1):
            begin, end = (self.tiles < tiles).sum(), (self.tiles <= tiles).sum()
            state = lax.fori_loop(begin, end, partial(body, tiles * self.tile), state)
        return state


@dataclass(frozen=True)
class CpuExperts:
    precision: Precision
    hidden: Callable[[Array, Array, Array], Array]

    def __call__(self, x: Array, queues: Queues, gates: Array, weights: Arrays, operands: Arrays, most: int) -> Array:
        """The [tokens, dim] sum of each token's experts, without `down_bias`."""
        turns = _Turns.of(queues, most, math.prod(operands["gate"].shape[1:]))
        weights, operands = ({k: v for k, v in each.items() if k != "down_bias"} for each in (weights, operands))
        return _mlps(self, x, turns.seating.dispatch_gates(gates), weights, operands, turns)

    def inward(self, x: Array, weights: Arrays) -> list[Array]:
        both = jnp.stack([weights["gate"], weights["up"]], axis=2)  # Unlike a concatenation, XLA fuses this.
        results = jnp.split(self._linear(x, lax.collapse(both, 2)), 2, axis=-1)
        if "gate_bias" in weights:
            return [y + weights[name][:, None] for y, name in zip(results, ("gate_bias", "up_bias"), strict=True)]
        return results

    def outward(self, gate_and_up: list[Array], gates: Array, down: Array) -> Array:
        gate, up = gate_and_up
        hidden = self.hidden(*(lax.collapse(each, 0, 2) for each in (gate, up, gates)))
        return self._linear(hidden.reshape(gate.shape), down)

    def _linear(self, x: Array, weight: Array) -> Array:
        return self.precision.linear(x, weight, (self.precision.cast(x), self.precision.cast(weight)))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _mlps(mlp: CpuExperts, x: Array, gates: Array, weights: Arrays, operands: Arrays, turns: _Turns) -> Array:
    return _forward(mlp, x, gates, weights, operands, turns)[0]


def _forward(mlp: CpuExperts, x: Array, gates: Array, _: Arrays, operands: Arrays, turns: _Turns) -> tuple[Array, Any]:
    def do(turn: _Turn, buffers: Any) -> Any:
        own = turn.weights(operands)
        inner = mlp.inward(turns.tokens(turn, x), own)
        return jax.tree.map(turn.write, buffers, (inner, mlp.outward(inner, turn.read(gates), own["down"])))

    width, dim = operands["down"].shape[1:]
    inner, results = turns.each(do, ([turns.buffer(width)] * 2, turns.buffer(dim)))
    # `hidden` gives these names too, but activation checkpointing cannot see a name inside a loop.
    inner = [*map(checkpoint_name, inner, ("gate", "up"))]
    return turns.seating.combine(results).astype(x.dtype), (x, gates, operands, turns, inner)


def _backward(mlp: CpuExperts, kept: Any, d_y: Array) -> tuple[Any, ...]:
    x, gates, operands, turns, inner = kept

    def add(experts: Array, total: Array, gradient: Array) -> Array:
        return total.at[experts].add(gradient, mode="drop", wrap_negative_indices=False)

    def do(turn: _Turn, state: Any) -> Any:
        # Nothing reads the results of these two forward passes, so XLA drops their matmuls.
        own = turn.weights(operands)
        _, from_outward = jax.vjp(mlp.outward, [*map(turn.read, inner)], turn.read(gates), own["down"])
        _, from_inward = jax.vjp(mlp.inward, turns.tokens(turn, x), own)
        d_inner, d_gates, d_down = from_outward(turns.tokens(turn, d_y))
        d_x, d_own = from_inward(d_inner)
        totals = jax.tree.map(partial(add, turn.experts), state[1], d_own | {"down": d_down})
        return jax.tree.map(turn.write, state[0], (d_x, d_gates)), totals

    zeros = {name: jnp.zeros(stack.shape) for name, stack in operands.items()}
    (d_x, d_gates), d_weights = turns.each(do, ((turns.buffer(x.shape[1]), jnp.zeros_like(gates)), zeros))
    return turns.seating.combine(d_x).astype(x.dtype), d_gates, d_weights, None, None


_mlps.defvjp(_forward, _backward)


def _take(x: Array, indices: Array) -> Array:
    return x.at[indices].get(mode="clip", wrap_negative_indices=False).astype(jnp.float32)
