"""Pipeline parallelism: the layers are divided among stages. `Pipeline` has the same training calls as `LayerLoop`.

With P stages, stage s computes layers s, s + P, s + 2P and so on, which is the most interleaved schedule. Each stage
embeds a microbatch of its own, and later computes that microbatch's loss, so the embedding and the output layer cost
every stage the same. The P microbatches go round the ring of stages, one hop a turn. Each begins its first layer when
it reaches stage 0. Until then, and after its last layer, it passes through unchanged. So a pass takes `layers + P - 1`
turns, and a stage keeps the activations of that many, however many microbatches a step has.

A hybrid is divided by blocks rather than layers. A block is one period of its pattern, and takes one turn. So in a turn
every stage has the same work, and the same shapes of weights and activations.

A stage all-gathers its layers' weights once a step, and reduce-scatters their gradients once.
"""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from longstride.trainer.costs.memory import Remat
from longstride.trainer.engine.buffers import Buffer, add_to, forward_into, new_buffer, read, write
from longstride.trainer.engine.layer_passes import Contexts, Hidden, LayerPasses
from longstride.trainer.engine.layer_weights import Operands, StageWeights
from longstride.trainer.model.compute_spec import ComputeSpec
from longstride.trainer.model.layer_kinds import layer_kinds, pipeline_block
from longstride.trainer.model.params import Params, flatten

T = TypeVar("T")
Buffers = dict[str, Buffer]
"""A buffer for each stack, by the stack's name. `Passes` has the same keys."""
Passes = dict[str, list[LayerPasses]]


class _Work(NamedTuple):
    """One layer of this stage's turn."""

    is_due: Array
    """Whether there is a layer to compute. If not, the stage computes anyway, and its result is not used."""
    stack: str
    place: Array
    """The layer's index among this stage's layers of the same stack."""
    slot: Array
    """Where its residuals go in the buffer."""
    layer: Array
    kind: Array
    weights: Operands
    contexts: Contexts


class Pipeline:
    def __init__(self, spec: ComputeSpec, params: Params, layers: range, remat: Remat) -> None:
        self._stages, kinds = spec.sharding.size("pipeline"), layer_kinds(spec.model)[layers.start : layers.stop]
        self._spec, self._layers, self._block = spec, layers, pipeline_block(spec.model)
        self._runs = [list(run) for _, run in groupby(range(len(self._block)), self._block.__getitem__)]
        of_stack = {stack: list(dict.fromkeys(k for k in kinds if k.stack == stack)) for stack in self._block}
        self._kind_of = jnp.array([of_stack[kind.stack].index(kind) for kind in kinds])
        self._weights = {
            stack: StageWeights(spec.for_layer(each[0]), flatten(params[stack]), self._block.count(stack))
            for stack, each in of_stack.items()
        }

        def passes(keeps: frozenset[str]) -> Passes:
            return {s: [LayerPasses(spec.for_layer(k), self._weights[s], keeps) for k in of_stack[s]] for s in of_stack}

        # The first group keeps the least, so it takes the extra turns, and any block that it shares with the second.
        ends = [-(-group.layers.stop // len(self._block)) + self._stages - 1 for group in remat]
        spans = zip([0, *ends], ends, remat, strict=False)
        self._groups = [(range(start, end), passes(group.keeps)) for start, end, group in spans if start < end]

    def start(self) -> Buffers:
        """Zeros for the stage's gradients, which it holds unsharded."""
        return {stack: weights.zero_gradients() for stack, weights in self._weights.items()}

    def forward(self, x: Hidden, contexts: Contexts, totals: Buffers) -> tuple[Hidden, list[Buffers], Buffers]:
        residuals = []
        for turns, passes in self._groups:
            shapes = {s: each[0].residual_shapes(x, self._weights[s].gather(0), contexts) for s, each in passes.items()}
            buffers = {stack: new_buffer(len(turns) * self._block.count(stack), shapes[stack]) for stack in shapes}
            x, buffers = self._go_round(turns, partial(self._up, passes), x, contexts, buffers)
            residuals.append(buffers)
        return x, residuals, totals

    def backward(
        self, d_x: Hidden, residuals: list[Buffers], contexts: Contexts, totals: Buffers
    ) -> tuple[Hidden, Buffers]:
        for (turns, passes), buffers in zip(self._groups[::-1], residuals[::-1], strict=True):
            d_x, totals = self._go_round(turns[::-1], partial(self._down, passes, buffers), d_x, contexts, totals)
        return d_x, totals

    def finish(self, totals: Buffers) -> Params:
        return {stack: weights.as_stored(totals[stack]) for stack, weights in self._weights.items()}

    def _up(self, passes: Passes, work: _Work, x: Hidden, buffer: Buffer) -> Any:
        own, arguments = passes[work.stack], (x, work.weights, work.layer, work.contexts)
        if len(own) == 1 and not self._spec.fp8:
            return forward_into(buffer, work.slot, own[0], *arguments)
        y, residuals = _choose(work.kind, [partial(each.forward, *arguments) for each in own])
        return y, write(buffer, work.slot, residuals)

    def _down(self, passes: Passes, buffers: Buffers, work: _Work, d_y: Hidden, totals: Buffer) -> Any:
        d_y = tuple(jnp.where(work.is_due, each, 0) for each in d_y)
        arguments = d_y, read(buffers[work.stack], work.slot), work.weights, work.layer, work.contexts
        d_x, gradients, _ = _choose(work.kind, [partial(each.backward, *arguments) for each in passes[work.stack]])
        return d_x, add_to(totals, work.place, gradients)

    def _go_round(
        self, turns: range, compute: Callable[..., tuple[Hidden, Buffer]], x: Hidden, contexts: Contexts, state: Buffers
    ) -> tuple[Hidden, Buffers]:
        """Sends each stage's microbatch to its place in the first of `turns`, runs those turns, and sends it back. A
        second chunk of rows hops when a turn begins, not when it ends, so each hop overlaps the other chunk's
        matmuls."""
        shift, everyones, step = self._spec.sharding.shift, lax.all_gather(contexts, "pipeline"), turns.step

        def one_layer(turn: Array, first: int, number: Array | int, carry: tuple[Hidden, Buffer]) -> Any:
            work = self._work(turn, min(turns), first, number * step, everyones)
            y, buffer = compute(work, *carry)
            return tuple(jnp.where(work.is_due, new, old) for new, old in zip(y, carry[0], strict=True)), buffer

        def one_turn(number: Array, carry: tuple[Hidden, Buffers]) -> tuple[Hidden, Buffers]:
            turn, (early, *late), state = turns.start + number * step, carry[0], dict(carry[1])
            x = early, *(shift(each, step) for each in late)
            for run in self._runs[::step]:
                layer, stack = partial(one_layer, turn, run[::step][0]), self._block[run[0]]
                given = x, state[stack]
                x, state[stack] = layer(0, given) if len(run) == 1 else lax.fori_loop(0, len(run), layer, given)
            return (shift(x[0], step), *x[1:]), state

        x = tuple(shift(each, turns.start - chunk * step) for chunk, each in enumerate(x))
        x, state = lax.fori_loop(0, len(turns), one_turn, (x, state))
        return tuple(shift(each, chunk * step - turns.stop) for chunk, each in enumerate(x)), state

    def _work(self, turn: Array, first_turn: int, position: int, offset: Array | int, everyones: Contexts) -> _Work:
        """The work of the layer that lies `offset` from `position` in the block, among layers of the same kind."""
        stage, stack, size = lax.axis_index("pipeline"), self._block[position], len(self._block)
        index = (turn - (turn - stage) % self._stages) * size + position + offset
        is_due, index = (index >= 0) & (index < len(self._layers)), jnp.clip(index, 0, len(self._layers) - 1)
        own = read(list(everyones), (stage - turn) % self._stages)
        contexts = tuple(context._replace(extra_scales=context.extra_scales * is_due) for context in own)
        count, within = self._block.count(stack), self._block[:position].count(stack) + offset
        place, slot = index // (size * self._stages) * count + within, (turn - first_turn) * count + within
        weights = self._weights[stack].gather(place)
        return _Work(is_due, stack, place, slot, self._layers.start + index, self._kind_of[index], weights, contexts)


def _choose(kind: Array, branches: list[Callable[[], T]]) -> T:
    """In one turn the stages are at different layers, which may be of different kinds."""
    return branches[0]() if len(branches) == 1 else lax.switch(kind, branches)
