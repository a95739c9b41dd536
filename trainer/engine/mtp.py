"""Runs a multi-token prediction (MTP) module on a mesh, up to its last norm. The rest is shared with the model."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from longstride.trainer.costs.memory import LayerGroup
from longstride.trainer.engine.extras import attach
from longstride.trainer.engine.layer_loop import Carries, LayerLoop
from longstride.trainer.engine.layer_passes import Contexts, Hidden
from longstride.trainer.engine.layer_weights import Arrays
from longstride.trainer.model.compute_spec import ComputeSpec
from longstride.trainer.model.context import Extras
from longstride.trainer.model.layer_kinds import layer_kinds
from longstride.trainer.model.mtp import Join
from longstride.trainer.model.params import Params
from longstride.trainer.model.slots import MtpSlots


class MtpLoop(LayerLoop):
    """One more layer like the model's last, with an MTP module's weights. Each pipeline stage runs it for itself."""

    def __init__(
        self, spec: ComputeSpec, params: Params, slots: MtpSlots, keeps: frozenset[str], accumulates: bool
    ) -> None:
        self._stack, last = slots.stack, range(spec.model.layers)[-1:]
        own = {layer_kinds(spec.model)[-1].stack: params[slots.stack]}
        super().__init__(spec, own, last, (LayerGroup(range(1), keeps),), accumulates)
        self._first = slots.layer  # So that it has dropout masks of its own.

    def finish(self, carries: Carries) -> Params:
        (gradients,) = super().finish(carries).values()
        return {self._stack: gradients}


def join(
    spec: ComputeSpec, slots: MtpSlots, outer: Arrays, embedded: Hidden, hidden: Array, contexts: Contexts
) -> tuple[Hidden, Callable[[Hidden], tuple[Hidden, Array, Arrays]]]:
    """Returns an MTP module's input, and its backward pass. `hidden` is the output layer's input one depth earlier."""

    def joined(embedded: Hidden, hidden: Array, weights: Arrays) -> Hidden:
        results = []
        for chunk, before, context in zip(embedded, jnp.split(hidden, len(contexts)), contexts, strict=True):
            x = Join(spec, slots, weights)(chunk, spec.sharding.own_tokens(before), context, extras := Extras())
            results.append(attach(x, extras, weights, context))
        return tuple(results)

    paths = [*slots.embedding_norm.weights(spec.model), *slots.hidden_norm.weights(spec.model), slots.projection_path]
    return jax.vjp(jax.checkpoint(joined), embedded, hidden, {path: outer[path] for path in paths})
