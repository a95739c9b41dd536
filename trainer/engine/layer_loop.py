"""The loops over the layers: up for the forward pass, and down for the backward pass.

JAX differentiates one layer, and these loops do the rest, because a differentiated `scan` moves far more memory. It
fills its buffers of residuals with zeros, and returns each microbatch's gradients in a buffer of their own. Here the
buffers start uninitialized, and a layer's gradients are added straight to their place in the step's total.

Along `fsdp`, each iteration all-gathers the next layer's weights and reduce-scatters the previous layer's gradients, so
that no matmul waits for either. What is in flight when a loop ends is carried into the next, across microbatches.

Layers of different kinds compile to different code. Each run of consecutive layers of one kind has a loop and a buffer
of its own, and where the pattern repeats, an outer loop goes through the repeats.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from longstride.trainer.costs.memory import Remat
from longstride.trainer.engine.buffers import Buffer, add_to, forward_into, new_buffer, read, write
from longstride.trainer.engine.layer_passes import Contexts, Hidden, LayerPasses
from longstride.trainer.engine.layer_weights import Arrays, LayerWeights, Operands
from longstride.trainer.model.compute_spec import ComputeSpec
from longstride.trainer.model.context import Context
from longstride.trainer.model.layer import Layer
from longstride.trainer.model.layer_kinds import Cycle, LayerKind, cycles, layer_kinds
from longstride.trainer.model.params import Params, flatten

T = TypeVar("T")
Index = Array | int


class Carry(NamedTuple):
    """What a stack passes from one microbatch to the next. Where nothing is gathered, the last two are None."""

    totals: Buffer
    """The gradients summed so far."""
    next_weights: Operands | None
    unscattered: Arrays | None
    """The gradients of the layer that the backward pass did last."""


Carries = dict[str, Carry]
"""The carry of each stack, by the stack's name."""


class _Run(NamedTuple):
    """Neighbouring layers of one kind, in one repeat of their cycle."""

    layers: range
    """Their indices in the first repeat."""
    shift: Index
    """The distance from those indices to this repeat's."""
    kind: LayerKind
    weights: LayerWeights
    others: Index
    """How many layers of other stacks come before the run. A layer's place in its stack is its index minus this."""
    origin: Index
    """A layer's place in the run's buffer of residuals is its index minus this."""


class LayerLoop:
    """Runs `layers`, which must include all of each stack that they touch. Indices count from `layers.start`."""

    def __init__(
        self, spec: ComputeSpec, params: Params, layers: range, remat: Remat = (), accumulates: bool = False
    ) -> None:
        self._spec, self._accumulates, self._first = spec, accumulates, layers.start
        self._kinds = layer_kinds(spec.model)[layers.start : layers.stop]
        stacks = {kind.stack: spec.for_layer(kind) for kind in self._kinds}
        self._weights = {name: LayerWeights(each, flatten(params[name])) for name, each in stacks.items()}
        passes = cache(lambda kind, keeps: LayerPasses(spec.for_layer(kind), self._weights[kind.stack], keeps))
        self._cycles = [
            (cycle, [passes(self._kinds[run.start], group.keeps) for run in cycle.runs])
            for group in remat
            for cycle in cycles(self._kinds, group.layers)
        ]

    def apply(self, x: Array, context: Context) -> Array:
        """The forward pass alone."""

        @partial(jax.jit, static_argnums=0)  # So that each kind is traced once.
        def layer(kind: LayerKind, x: Array, weights: Operands, number: Array) -> Array:
            return Layer(self._spec.for_layer(kind), *self._weights[kind.stack].for_use(weights))(x, context, number)[0]

        def turn(run: _Run, index: Index, x: Array) -> Array:
            return layer(run.kind, x, run.weights.gather(index - run.others), self._number(index))  # type: ignore[no-any-return]

        def one_repeat(cycle: Cycle, repeat: Index, x: Array) -> Array:
            for run in self._runs(cycle, repeat):
                x = self._loop(run.layers, partial(turn, run), x, run.shift)
            return x

        for cycle in cycles(self._kinds, range(len(self._kinds))):
            x = self._repeat(range(cycle.repeats), partial(one_repeat, cycle), x)
        return x

    def start(self) -> Carries:
        def carry(weights: LayerWeights) -> Carry:
            first = weights.gather(0)
            whole = jax.eval_shape(lambda: weights.for_travel(weights.for_use(first)[0]))
            totals = self._buffer(weights.layers, jax.eval_shape(weights.scatter, whole), zeros=self._accumulates)
            if not self._spec.sharding.gathers:
                return Carry(totals, None, None)
            return Carry(totals, first, jax.tree.map(jnp.zeros_like, whole))

        return {name: carry(weights) for name, weights in self._weights.items()}

    def forward(self, x: Hidden, contexts: Contexts, carries: Carries) -> tuple[Hidden, list[Buffer], Carries]:
        """Returns the hidden states, the residuals of each run of layers in each cycle, and the carries."""
        residuals, ahead = [], {name: carry.next_weights for name, carry in carries.items()}
        for cycle, passes in self._cycles:
            empty = [
                self._buffer(cycle.repeats * len(run.layers), each.residual_shapes(x, run.weights.gather(0), contexts))
                for run, each in zip(self._runs(cycle, 0), passes, strict=True)
            ]
            turn = partial(self._cycle_up, cycle, passes, contexts)
            x, filled, ahead = self._repeat(range(cycle.repeats), turn, (x, empty, ahead))
            residuals.append(filled)
        return x, residuals, {name: carry._replace(next_weights=ahead[name]) for name, carry in carries.items()}

    def backward(
        self, d_x: Hidden, residuals: list[Buffer], contexts: Contexts, carries: Carries
    ) -> tuple[Hidden, Carries]:
        for (cycle, passes), filled in zip(self._cycles[::-1], residuals[::-1], strict=True):
            turn = partial(self._cycle_down, cycle, passes, contexts, filled)
            d_x, carries = self._repeat(range(cycle.repeats)[::-1], turn, (d_x, carries))
        return d_x, carries

    def finish(self, carries: Carries) -> Params:
        """This device's shards of the summed gradients, stacked like the weights."""

        def finish(weights: LayerWeights, carry: Carry) -> Arrays:
            totals = carry.totals
            if carry.unscattered is not None:
                totals = self._add(totals, 0, weights.scatter(carry.unscattered))
            if isinstance(totals, tuple):
                totals = jax.tree.map(lambda *layers: jnp.stack(layers), *totals)
            return weights.as_stored(totals)

        return {name: finish(weights, carries[name]) for name, weights in self._weights.items()}

    def _runs(self, cycle: Cycle, repeat: Index) -> list[_Run]:
        def run(layers: range) -> _Run:
            kind, shift, start = self._kinds[layers.start], repeat * cycle.period, cycle.runs[0].start
            is_other = [each.stack != kind.stack for each in self._kinds]
            before, each_repeat = sum(is_other[: layers.start]), sum(is_other[start : start + cycle.period])
            others = before + repeat * each_repeat if each_repeat else before
            origin = layers.start + shift - repeat * len(layers)
            return _Run(layers, shift, kind, self._weights[kind.stack], others, origin)

        return [*map(run, cycle.runs)]

    def _cycle_up(self, cycle: Cycle, passes: list[LayerPasses], contexts: Contexts, repeat: Index, state: Any) -> Any:
        x, buffers, ahead = state[0], list(state[1]), dict(state[2])
        for n, run in enumerate(self._runs(cycle, repeat)):
            turn, stack = partial(self._up, run, passes[n], contexts), run.kind.stack
            x, buffers[n], ahead[stack] = self._loop(run.layers, turn, (x, buffers[n], ahead[stack]), run.shift)
        return x, buffers, ahead

    def _cycle_down(
        self, cycle: Cycle, passes: list[LayerPasses], contexts: Contexts, buffers: Any, repeat: Index, state: Any
    ) -> Any:
        d_x, carries = state[0], dict(state[1])
        for n, run in reversed(list(enumerate(self._runs(cycle, repeat)))):
            turn, stack = partial(self._down, run, passes[n], contexts, buffers[n]), run.kind.stack
            d_x, carries[stack] = self._loop(run.layers[::-1], turn, (d_x, carries[stack]), run.shift)
        return d_x, carries

    def _up(self, run: _Run, passes: LayerPasses, contexts: Contexts, index: Index, state: Any) -> Any:
        x, buffer, ahead = state
        place, (weights, ahead) = index - run.origin, _take(run.weights, index - run.others, 1, ahead)
        if isinstance(index, int) or self._spec.fp8:  # XLA's fp8 matmuls cannot work in a slice of a buffer.
            x, residuals = passes.forward(x, weights, self._number(index), contexts)
            return x, write(buffer, place, residuals), ahead
        return *forward_into(buffer, place, passes, x, weights, self._number(index), contexts), ahead

    def _down(
        self, run: _Run, passes: LayerPasses, contexts: Contexts, buffer: Buffer, index: Index, state: Any
    ) -> Any:
        (d_x, (totals, ahead, unscattered)), place = state, index - run.others
        residuals, (weights, ahead) = read(buffer, index - run.origin), _take(run.weights, place, -1, ahead)
        d_x, gradients, turnover = passes.backward(
            d_x, residuals, weights, self._number(index), contexts, unscattered and (ahead, unscattered)
        )
        if unscattered is None:
            return d_x, Carry(self._add(totals, place, run.weights.scatter(gradients)), None, None)
        ahead, sent = turnover[0], run.weights.send(turnover[1])
        if not self._spec.precision.on_cpu:  # Otherwise XLA waits for the reduce-scatter early, to free memory.
            d_x, gradients, sent = lax.optimization_barrier((d_x, gradients, sent))
        totals = self._add(totals, (place + 1) % run.weights.layers, run.weights.receive(sent))
        return d_x, Carry(totals, ahead, gradients)

    def _add(self, totals: Buffer, place: Index, shards: Arrays) -> Buffer:
        return (add_to if self._accumulates else write)(totals, place, shards)

    def _number(self, index: Index) -> Array:
        return jnp.int32(self._first + index)  # type: ignore[no-any-return]

    def _buffer(self, count: int, like: Any, zeros: bool = False) -> Buffer:
        if not self._spec.model.scans:
            return (jax.tree.map(jnp.zeros_like, like) if zeros else None,) * count
        return new_buffer(count, like, zeros)

    def _repeat(self, repeats: range, turn: Callable[[Index, T], T], state: T) -> T:
        return turn(0, state) if len(repeats) == 1 else self._loop(repeats, turn, state)

    def _loop(self, layers: range, turn: Callable[[Index, T], T], state: T, shift: Index = 0) -> T:
        if self._spec.model.scans:
            return lax.fori_loop(0, len(layers), lambda n, s: turn(layers.start + shift + n * layers.step, s), state)  # type: ignore[no-any-return]
        for index in layers:
            state = turn(index + shift, state)
        return state


def _take(weights: LayerWeights, place: Index, step: int, ahead: Operands | None) -> tuple[Operands, Operands | None]:
    """This layer's weights, and a prefetch of the next one's. The last layer prefetches its own, for the next pass."""
    if ahead is None:
        return weights.gather(place), None
    return ahead, weights.gather(jnp.clip(place + step, 0, weights.layers - 1))
