"""The layers of a model, dealt out to the stages of a pipeline. It trains through the same calls as `LayerLoop`.

With P stages, stage s computes layers s, s + P, s + 2P and so on, which is as interleaved as a schedule can be. Each
stage embeds a microbatch of its own, and later computes that microbatch's loss, so the embedding and the output layer
cost every stage the same. The P microbatches go round the ring of stages, one hop a turn. Each begins its first layer
when it reaches stage 0. Until then, and after its last layer, it passes through unchanged. So a pass takes
`layers + P - 1` turns, and a stage keeps the activations of that many, however many microbatches a step has.

A stage gathers its layers' weights once a step, and scatters their gradients once.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from longstride.trainer.costs.memory import Remat
from longstride.trainer.engine.buffers import Buffer, add_to, forward_into, new_buffer, read, write
from longstride.trainer.engine.layer_passes import Contexts, Hidden, LayerPasses
from longstride.trainer.engine.layer_weights import Operands, StageWeights
from longstride.trainer.model.compute_spec import ComputeSpec
from longstride.trainer.model.layer_kinds import layer_kinds
from longstride.trainer.model.params import Params, flatten

T = TypeVar("T")


class _Work(NamedTuple):
    """What this stage does in a turn."""

    is_due: Array
    """Or else the stage computes all the same, and its result is not used."""
    place: Array
    """Of the layer, among the stage's."""
    layer: Array
    kind: Array
    weights: Operands
    contexts: Contexts


class Pipeline:
    def __init__(self, spec: ComputeSpec, params: Params, layers: range, remat: Remat) -> None:
        self._stages, kinds = spec.sharding.size("pipeline"), layer_kinds(spec.model)[layers.start : layers.stop]
        self._spec, self._layers, self._stack = spec, layers, kinds[0].stack
        self._weights = StageWeights(spec.for_layer(kinds[0]), flatten(params[self._stack]))
        self._kinds = list(dict.fromkeys(kinds))
        self._kind_of = jnp.array([self._kinds.index(kind) for kind in kinds])
        self._turns = range(len(layers) + self._stages - 1)
        # The first group of layers keeps the least, so the extra turns are its.
        ends = [group.layers.stop + self._stages - 1 for group in remat]
        self._groups = [
            (self._turns[start:end], [LayerPasses(spec.for_layer(k), self._weights, g.keeps) for k in self._kinds])
            for start, end, g in zip([0, *ends], ends, remat, strict=False)
        ]

    def start(self) -> Buffer:
        """The stage's gradients, whole."""
        return self._weights.zero_gradients()

    def forward(self, x: Hidden, contexts: Contexts, totals: Buffer) -> tuple[Hidden, list[Buffer], Buffer]:
        buffers = []
        for turns, passes in self._groups:
            buffer = new_buffer(len(turns), passes[0].residual_shapes(x, self._weights.gather(0), contexts))
            x, buffer = self._go_round(turns, partial(self._up, passes, turns.start), x, contexts, buffer)
            buffers.append(buffer)
        return x, buffers, totals

    def backward(self, d_x: Hidden, buffers: list[Buffer], contexts: Contexts, totals: Buffer) -> tuple[Hidden, Buffer]:
        for (turns, passes), buffer in zip(self._groups[::-1], buffers[::-1], strict=True):
            turn = partial(self._down, passes, turns.start, buffer)
            d_x, totals = self._go_round(turns[::-1], turn, d_x, contexts, totals)
        return d_x, totals

    def finish(self, totals: Buffer) -> Params:
        return {self._stack: self._weights.as_stored(totals)}

    def _up(self, passes: list[LayerPasses], first: int, turn: Array, work: _Work, x: Hidden, buffer: Buffer) -> Any:
        arguments = x, work.weights, work.layer, work.contexts
        if len(passes) == 1 and not self._spec.fp8:
            return forward_into(buffer, turn - first, passes[0], *arguments)
        y, residuals = _choose(work.kind, [partial(each.forward, *arguments) for each in passes])
        return y, write(buffer, turn - first, residuals)

    def _down(
        self,
        passes: list[LayerPasses],
        first: int,
        buffer: Buffer,
        turn: Array,
        work: _Work,
        d_y: Hidden,
        totals: Buffer,
    ) -> Any:
        d_y = tuple(jnp.where(work.is_due, each, 0) for each in d_y)
        arguments = d_y, read(buffer, turn - first), work.weights, work.layer, work.contexts
        d_x, gradients, _ = _choose(work.kind, [partial(each.backward, *arguments) for each in passes])
        return d_x, add_to(totals, work.place, gradients)

    def _go_round(
        self, turns: range, compute: Callable[..., tuple[Hidden, T]], x: Hidden, contexts: Contexts, state: T
    ) -> tuple[Hidden, T]:
        """Takes each stage's microbatch to where it is in the first of `turns`, through those, and home again. A
        second chunk of rows hops when a turn begins and not when it ends, so each hops beside the other's products."""
        shift, everyones = self._spec.sharding.shift, lax.all_gather(contexts, "pipeline")

        def one_turn(number: Array, carry: tuple[Hidden, T]) -> tuple[Hidden, T]:
            turn, (early, *late) = turns.start + number * turns.step, carry[0]
            x, work = (early, *(shift(each, turns.step) for each in late)), self._work(turn, everyones)
            y, state = compute(turn, work, x, carry[1])
            early, *late = (jnp.where(work.is_due, new, old) for new, old in zip(y, x, strict=True))
            return (shift(early, turns.step), *late), state

        x = tuple(shift(each, turns.start - chunk * turns.step) for chunk, each in enumerate(x))
        x, state = lax.fori_loop(0, len(turns), one_turn, (x, state))
        return tuple(shift(each, chunk * turns.step - turns.stop) for chunk, each in enumerate(x)), state

    def _work(self, turn: Array, everyones: Contexts) -> _Work:
        stage = lax.axis_index("pipeline")
        index = turn - (turn - stage) % self._stages
        is_due, index = (index >= 0) & (index < len(self._layers)), jnp.clip(index, 0, len(self._layers) - 1)
        own = read(list(everyones), (stage - turn) % self._stages)
        contexts = tuple(context._replace(extra_scales=context.extra_scales * is_due) for context in own)
        place = index // self._stages
        return _Work(
            is_due, place, self._layers.start + index, self._kind_of[index], self._weights.gather(place), contexts
        )


def _choose(kind: Array, branches: list[Callable[[], T]]) -> T:
    """In one turn the stages are at different layers, which may be of different kinds."""
    return branches[0]() if len(branches) == 1 else lax.switch(kind, branches)
