"""The loops over the layers: up for the forward pass, and down for the backward pass.

JAX differentiates one layer, and these loops do the rest, because a differentiated `scan` moves far more memory. It
fills its stacks of residuals with zeros, and returns each microbatch's gradients in a stack of their own. Here the
stacks start uninitialized, and a layer's gradients are added straight to their place in the step's total.

Along `fsdp`, each turn of a loop gathers the next turn's weights and scatters the last turn's gradients, so that no
product waits for either. What is on its way when a loop ends is carried into the next, across microbatches.

Layers of different kinds compile to different code. Each run of like layers has a loop and a stack of its own, and
where the pattern repeats, an outer loop goes through the repeats.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from longstride.trainer.model import transformer
from longstride.trainer.model.block import Context
from longstride.trainer.model.compute_spec import ComputeSpec
from longstride.trainer.model.layer_kinds import Cycle, LayerKind, cycles, layer_kinds
from longstride.trainer.model.layer_passes import Contexts, Hidden, LayerPasses
from longstride.trainer.model.layer_weights import Arrays, LayerWeights, Operands
from longstride.trainer.model.memory import Remat
from longstride.trainer.model.stack import Stack, add_to, forward_into, new_stack, read, write

T = TypeVar("T")
Index = Array | int


class Carry(NamedTuple):
    """What passes from one microbatch to the next. Where nothing is gathered, the last two are None."""

    totals: Stack
    """The gradients summed so far."""
    next_weights: Operands | None
    unscattered: Arrays | None
    """The gradients of the layer that the backward pass did last."""


class _Run(NamedTuple):
    """Neighbouring layers of one kind that keep the same activations, in one repeat of their cycle."""

    passes: LayerPasses
    origin: Index
    """A layer's residuals lie in the run's stack at its index less this."""


class LayerLoop:
    """For one stack, whose `layers` are numbered as in the whole model. All other indices count from its first."""

    def __init__(
        self, spec: ComputeSpec, stacked: Arrays, layers: range, remat: Remat = (), accumulates: bool = False
    ) -> None:
        self._spec, self._weights, self._accumulates = spec, LayerWeights(spec, stacked), accumulates
        self._first, self._count, self._kinds = layers.start, len(layers), layer_kinds(spec.model)[layers.start :]
        passes = cache(lambda kind, keeps: LayerPasses(replace(spec, kind=kind), self._weights, keeps))
        self._cycles = [
            (cycle, [passes(self._kinds[run.start], group.keeps) for run in cycle.runs])
            for group in remat
            for cycle in cycles(self._kinds, group.layers)
        ]

    def apply(self, x: Array, context: Context) -> Array:
        """The forward pass alone."""

        @partial(jax.jit, static_argnums=0)  # So that each kind is traced once.
        def run(kind: LayerKind, x: Array, weights: Operands, index: Array) -> Array:
            spec = replace(self._spec, kind=kind)
            return transformer.layer(spec, x, *self._weights.for_use(weights), index, context)

        def turn(kind: LayerKind, index: Index, x: Array) -> Array:
            return run(kind, x, self._weights.gather(index), self._number(index))  # type: ignore[no-any-return]

        def one_repeat(cycle: Cycle, repeat: Index, x: Array) -> Array:
            for layers in cycle.runs:
                x = self._loop(layers, partial(turn, self._kinds[layers.start]), x, repeat * cycle.period)
            return x

        for cycle in cycles(self._kinds, range(self._count)):
            x = self._repeat(range(cycle.repeats), partial(one_repeat, cycle), x)
        return x

    def start(self) -> Carry:
        first = self._weights.gather(0)
        whole = jax.eval_shape(lambda: self._weights.for_travel(self._weights.for_use(first)[0]))
        totals = self._stack(self._count, jax.eval_shape(self._weights.scatter, whole), zeros=self._accumulates)
        if not self._spec.sharding.gathers:
            return Carry(totals, None, None)
        return Carry(totals, first, jax.tree.map(jnp.zeros_like, whole))

    def forward(self, x: Hidden, contexts: Contexts, carry: Carry) -> tuple[Hidden, list[Stack], Carry]:
        """Also returns the residuals of each run of each cycle."""
        stacks, ahead = [], carry.next_weights
        for cycle, passes in self._cycles:
            shapes = [each.residual_shapes(x, self._weights.gather(0), contexts) for each in passes]
            empty = [self._stack(cycle.repeats * len(run), like) for run, like in zip(cycle.runs, shapes, strict=True)]
            turn = partial(self._cycle_up, cycle, passes, contexts)
            x, filled, ahead = self._repeat(range(cycle.repeats), turn, (x, empty, ahead))
            stacks.append(filled)
        return x, stacks, carry._replace(next_weights=ahead)

    def backward(self, d_x: Hidden, stacks: list[Stack], contexts: Contexts, carry: Carry) -> tuple[Hidden, Carry]:
        for (cycle, passes), filled in zip(self._cycles[::-1], stacks[::-1], strict=True):
            turn = partial(self._cycle_down, cycle, passes, contexts, filled)
            d_x, carry = self._repeat(range(cycle.repeats)[::-1], turn, (d_x, carry))
        return d_x, carry

    def finish(self, carry: Carry) -> Arrays:
        """This device's shards of the summed gradients, stacked like the weights."""
        totals = carry.totals
        if carry.unscattered is not None:
            totals = self._add(totals, 0, self._weights.scatter(carry.unscattered))
        if isinstance(totals, tuple):
            totals = jax.tree.map(lambda *layers: jnp.stack(layers), *totals)
        return self._weights.as_stored(totals)

    def _cycle_up(self, cycle: Cycle, passes: list[LayerPasses], contexts: Contexts, repeat: Index, state: Any) -> Any:
        (x, stacks, ahead), shift, filled = state, repeat * cycle.period, []
        for layers, each, stack in zip(cycle.runs, passes, stacks, strict=True):
            run = _Run(each, layers.start + shift - repeat * len(layers))
            x, stack, ahead = self._loop(layers, partial(self._up, run, contexts), (x, stack, ahead), shift)
            filled.append(stack)
        return x, filled, ahead

    def _cycle_down(
        self, cycle: Cycle, passes: list[LayerPasses], contexts: Contexts, stacks: list[Stack], repeat: Index, state: T
    ) -> T:
        shift = repeat * cycle.period
        for layers, each, stack in zip(cycle.runs[::-1], passes[::-1], stacks[::-1], strict=True):
            run = _Run(each, layers.start + shift - repeat * len(layers))
            state = self._loop(layers[::-1], partial(self._down, run, contexts, stack), state, shift)
        return state

    def _up(self, run: _Run, contexts: Contexts, index: Index, state: Any) -> Any:
        x, stack, ahead = state
        place, (weights, ahead) = index - run.origin, self._take(index, index + 1, ahead)
        if isinstance(index, int) or self._spec.fp8:  # XLA's fp8 products cannot work in a slice of a stack.
            x, residuals = run.passes.forward(x, weights, self._number(index), contexts)
            return x, write(stack, place, residuals), ahead
        return *forward_into(stack, place, run.passes, x, weights, self._number(index), contexts), ahead

    def _down(self, run: _Run, contexts: Contexts, stack: Stack, index: Index, state: Any) -> Any:
        d_x, (totals, ahead, unscattered) = state
        residuals, (weights, ahead) = read(stack, index - run.origin), self._take(index, index - 1, ahead)
        d_x, gradients, turnover = run.passes.backward(
            d_x, residuals, weights, self._number(index), contexts, unscattered and (ahead, unscattered)
        )
        if unscattered is None:
            return d_x, Carry(self._add(totals, index, self._weights.scatter(gradients)), None, None)
        ahead, sent = turnover[0], self._weights.send(turnover[1])
        if not self._spec.precision.on_cpu:  # Or XLA waits for the scatter early, to be done with its memory.
            d_x, gradients, sent = lax.optimization_barrier((d_x, gradients, sent))
        return d_x, Carry(self._add(totals, (index + 1) % self._count, self._weights.receive(sent)), ahead, gradients)

    def _take(self, index: Index, following: Index, ahead: Operands | None) -> tuple[Operands, Operands | None]:
        """This layer's weights and the next turn's. After the last layer of a pass comes that same layer again."""
        if ahead is None:
            return self._weights.gather(index), None
        return ahead, self._weights.gather(jnp.clip(following, 0, self._count - 1))

    def _add(self, totals: Stack, index: Index, shards: Arrays) -> Stack:
        return (add_to if self._accumulates else write)(totals, index, shards)

    def _number(self, index: Index) -> Array:
        return jnp.int32(self._first + index)  # type: ignore[no-any-return]

    def _stack(self, count: int, like: Any, zeros: bool = False) -> Stack:
        if not self._spec.model.scans:
            return (jax.tree.map(jnp.zeros_like, like) if zeros else None,) * count
        return new_stack(count, like, zeros)

    def _repeat(self, repeats: range, turn: Callable[[Index, T], T], state: T) -> T:
        return turn(0, state) if len(repeats) == 1 else self._loop(repeats, turn, state)

    def _loop(self, layers: range, turn: Callable[[Index, T], T], state: T, shift: Index = 0) -> T:
        if self._spec.model.scans:
            return lax.fori_loop(0, len(layers), lambda n, s: turn(layers.start + shift + n * layers.step, s), state)  # type: ignore[no-any-return]
        for index in layers:
            state = turn(index + shift, state)
        return state
