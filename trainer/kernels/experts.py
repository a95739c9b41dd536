"""Runs tokens through the experts that they chose, at a cost that follows the number of tokens for any routing.

A choice is a pair of a token and one of its experts. The choices are sorted by expert, go through grouped matmuls, and
are summed for each token. A choice's gate multiplies the expert's hidden layer and not its result, so the backward pass
needs no result, and both passes only have to gather rows. A CPU has its own loops: see `cpu_experts`.

Along `mesh.expert` the tokens first travel to their experts' devices, in one of two ways. Either each device
all-gathers all the tokens and picks out its own experts' choices, or an all-to-all sends each choice to one device.
A device has room for a fixed number of choices, and takes further rounds for any that did not fit, so none is dropped.
The number of rounds depends on the data, so JAX cannot differentiate that loop. Its backward pass computes each further
round again.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from longstride.trainer.config.experts import ExpertsConfig
from longstride.trainer.kernels import grouped
from longstride.trainer.kernels.cpu_experts import CpuExperts
from longstride.trainer.kernels.expert_tiles import (
    EXCHANGE_LOOP,
    GPU_TILE,
    exchange_size,
    loop_tile,
    tile_count,
)
from longstride.trainer.kernels.grouped import Kernel, Loop, Tiles
from longstride.trainer.kernels.kept import ROUTES
from longstride.trainer.kernels.seating import Queues, rows_of
from longstride.trainer.parallel.sharding import Sharding

Arrays = dict[str, Array]


@dataclass(frozen=True)
class Experts:
    config: ExpertsConfig
    kernel: Kernel
    sharding: Sharding
    hidden: Callable[[Array, Array, Array], Array]
    """The hidden layer, from the results of `gate` and `up` and from the choices' gates."""

    def __call__(self, x: Array, chosen: Array, gates: Array, weights: Arrays, operands: Arrays) -> tuple[Array, Array]:
        """`chosen` and `gates` are [tokens, active], with the number of experts for no choice. Returns the
        [tokens, dim] result, and whether each choice missed the first round."""
        devices = self.sharding.size("expert")
        if devices == 1:
            return self._own(x, chosen, gates, weights, operands, chosen.size), jnp.zeros(chosen.shape, bool)
        gathers = self.config.dispatch_among(devices) == "all_gather"
        return (self._by_all_gather if gathers else self._by_all_to_all)(x, chosen, gates, weights, operands)

    def _by_all_gather(
        self, x: Array, chosen: Array, gates: Array, weights: Arrays, operands: Arrays
    ) -> tuple[Array, Array]:
        """No rows are reordered to travel, and a further round needs no collective."""
        own, devices, here = len(operands["gate"]), self.sharding.size("expert"), lax.axis_index("expert")
        room, gather = devices * exchange_size(self.config, len(x), devices), partial(lax.all_gather, tiled=True)
        chosen, gates = (checkpoint_name(gather(each, "expert"), ROUTES) for each in (chosen, gates))
        queues = Queues.of(chosen // own, devices, keep=False)

        def one_round(inputs: Any, given: Any, turn: Array | int) -> Array:
            (x, gates, weights), (due, experts, operands) = inputs, given
            return self._own(x, jnp.where(due == turn, experts, own), gates, weights, operands, room)

        given = jnp.where(queues.queue == here, queues.position // room, -1), chosen % own, operands
        turns = checkpoint_name(-(-queues.lengths[here] // room), ROUTES)
        y = _in_rounds(one_round, False, (gather(x, "expert"), gates, weights), given, turns)
        late = queues.position.reshape(devices, len(x), -1)[here] >= room
        return lax.psum_scatter(y, "expert", tiled=True), late

    def _by_all_to_all(
        self, x: Array, chosen: Array, gates: Array, weights: Arrays, operands: Arrays
    ) -> tuple[Array, Array]:
        sharding, own, devices = self.sharding, len(operands["gate"]), self.sharding.size("expert")
        queues, size = Queues.of(chosen // own, devices), exchange_size(self.config, len(x), devices)

        def one_round(inputs: Any, given: Any, turn: Array | int) -> Array:
            (x, gates, weights), (queues, experts, operands) = inputs, given
            seating = queues.seat(jnp.arange(devices) * size, devices * size, turn * size, size)
            notes = rows_of(experts.ravel(), seating.choice, own), seating.dispatch_gates(gates)
            experts, gates = (checkpoint_name(sharding.exchange(each, "expert"), ROUTES) for each in notes)
            # The small all-to-alls go first, or XLA would hurry the large one to make way for them.
            x, experts, gates = lax.optimization_barrier((seating.dispatch(x), experts, gates))
            results = self._own(sharding.exchange(x, "expert"), experts, gates, weights, operands, experts.size)
            return seating.combine(sharding.exchange(results, "expert"))  # type: ignore[no-any-return]

        # Not by an all-reduce, which XLA would share between chunks, so that each would wait for the other's router.
        longest = sharding.exchange(jnp.full(devices, queues.lengths.max()), "expert").max()
        x, turns = lax.optimization_barrier((x, checkpoint_name(-(-longest // size), ROUTES)))
        y = _in_rounds(one_round, True, (x, gates, weights), (queues, chosen % own, operands), turns)
        return y, queues.position >= size

    def _own(self, x: Array, chosen: Array, gates: Array, weights: Arrays, operands: Arrays, most: int) -> Array:
        """Runs the tokens through this device's experts, which they have chosen at `most` so many times in all."""
        own = len(operands["gate"])
        queues = Queues.of(chosen, own)
        if isinstance(self.kernel, Loop) and self.kernel.precision.on_cpu:
            y = CpuExperts(self.kernel.precision, self.hidden)(x, queues, gates, weights, operands, most)
        else:
            y = self._by_grouped_matmuls(x, queues, gates, weights, operands, most)
        if self.config.biases:  # The results of the devices along `tensor` will be summed.
            shares = (gates[..., None] * jax.nn.one_hot(chosen, own)).sum(axis=1) / self.sharding.size("tensor")
            y = (y + _biases(shares, weights["down_bias"], operands["down_bias"])).astype(y.dtype)
        return y

    def _by_grouped_matmuls(
        self, x: Array, queues: Queues, gates: Array, weights: Arrays, operands: Arrays, most: int
    ) -> Array:
        own = len(queues.lengths)
        tile, least = (loop_tile(most, own), 0) if isinstance(self.kernel, Loop) else (GPU_TILE, 1)
        count = tile_count(most, own, tile)
        tiles = Tiles.of(queues.lengths, tile, count, least)
        seating = queues.seat(tiles.first * tile, count * tile, 0, queues.queue.size)

        def project(x: Array, *names: str) -> list[Array]:
            each = [weights[name] for name in names], [operands[name] for name in names]
            return grouped.linears(self.kernel, x, *each, tiles, outward=names == ("down",))

        def with_bias(y: Array, name: str) -> Array:
            bias = _biases(jax.nn.one_hot(tiles.group, own), weights[name], operands[name])
            bias = jnp.where((tiles.group < own)[:, None], bias, 0)  # Keeps an unused tile's gradient out.
            return (y.reshape(count, tile, -1) + bias[:, None]).astype(y.dtype).reshape(y.shape)

        gate, up = project(seating.dispatch(x), "gate", "up")
        if self.config.biases:
            gate, up = with_bias(gate, "gate_bias"), with_bias(up, "up_bias")
        return seating.combine(*project(self.hidden(gate, up, seating.dispatch_gates(gates)), "down"))


def _biases(shares: Array, weight: Array, operand: Array) -> Array:
    """As in a matmul, the operand gives the value and the weight takes the gradient."""
    return jnp.matmul(shares, operand + (weight - lax.stop_gradient(weight)), precision=lax.Precision.HIGHEST)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def times_gates(activation: Callable[[Array, Array], Array], gate: Array, up: Array, gates: Array) -> Array:
    return (activation(gate, up.astype(jnp.float32)) * gates).astype(up.dtype)


@times_gates.defjvp
def _times_gates_jvp(activation: Callable[[Array, Array], Array], given: Any, tangents: Any) -> tuple[Array, Array]:
    """The gates' gradient is a sum. If it shared its sigmoids with the other two, XLA would store them in float32, so
    in 16 bits it gets its own, from a copy of `gate` that XLA does not know to be equal."""
    gate, up, gates = given
    hidden, d_hidden = jax.jvp(lambda gate, up: activation(gate, up.astype(jnp.float32)), given[:2], tangents[:2])
    if gate.dtype != jnp.float32:
        hidden = activation(lax.reduce_precision(gate.astype(jnp.float32), 8, 10), up.astype(jnp.float32))
    return times_gates(activation, *given), (d_hidden * gates + hidden * tangents[2]).astype(up.dtype)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _in_rounds(one_round: Any, travels: bool, inputs: Any, given: Any, turns: Array) -> Array:
    """The sum of `turns` rounds, and of at least one. If a round's result `travels` between devices, the further
    rounds are summed apart from the first, so that their loop need not wait for it."""
    return _rounds_forward(one_round, travels, inputs, given, turns)[0]


def _rounds_forward(one_round: Any, travels: bool, inputs: Any, given: Any, turns: Array) -> tuple[Array, Any]:
    first, pullback = jax.vjp(lambda inputs: one_round(inputs, given, 0), inputs)
    total = _add_turns(jnp.zeros_like(first) if travels else first, turns, partial(one_round, inputs, given))
    return first + total if travels else total, (pullback, inputs[:2], given, turns)


def _rounds_backward(one_round: Any, travels: bool, kept: Any, d_y: Array) -> tuple[Any, ...]:
    pullback, (x, gates), given, turns = kept
    unread = {name: jnp.zeros(operand.shape) for name, operand in given[-1].items()}

    def gradients(turn: Array) -> Any:
        return jax.vjp(lambda inputs: one_round(inputs, given, turn), (x, gates, unread))[1](d_y)[0]

    ((d_x, d_gates, d_weights),) = pullback(d_y)
    if not travels:
        return _add_turns((d_x, d_gates, d_weights), turns, gradients), None, None
    more_x, more_gates, d_weights = _add_turns((jnp.zeros_like(x), jnp.zeros_like(gates), d_weights), turns, gradients)
    d_x, d_gates = lax.optimization_barrier((d_x, d_gates))
    return (d_x + more_x, d_gates + more_gates, d_weights), None, None


_in_rounds.defvjp(_rounds_forward, _rounds_backward)


def _add_turns(start: Any, turns: Array, result: Callable[[Array], Any]) -> Any:
    with jax.named_scope(EXCHANGE_LOOP):
        return lax.fori_loop(1, turns, lambda turn, total: jax.tree.map(jnp.add, total, result(turn)), start)
