"""A part together with its weights, as an NNX module."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from longstride.trainer.kernels.precision import Operand
from longstride.trainer.model.block import Block, divided
from longstride.trainer.model.compute_spec import ComputeSpec
from longstride.trainer.model.context import Context, Extras
from longstride.trainer.model.flax_part import FlaxPart, params_of
from longstride.trainer.model.slots import FINAL_NORM, Slot
from longstride.trainer.model.transfer import growth
from longstride.trainer.model.weight import Weight


class Untrained(nnx.Variable[Array]):
    """A weight that the optimizer leaves alone, such as a router's balancing bias."""


def variable(declared: Weight, value: Array) -> nnx.Variable[Array]:
    return (nnx.Param if declared.trained else Untrained)(value, logical_axes=tuple(declared.axes))


class PartModule(nnx.Module):
    """Each weight is an attribute, such as `q` or `scale`. A plain Flax module is the attribute `module`.

    `weights` and `operands` are keyed by stored path. The engine passes `operands`, which it has cast once for a whole
    step.
    """

    def __init__(
        self, spec: ComputeSpec, slot: Slot, weights: Mapping[str, Array], operands: Mapping[str, Operand] | None = None
    ) -> None:
        self._spec, self._slot, self._part = spec, slot, slot.part(spec.model)
        own = {name: weights[path] for name, path in slot.paths(spec.model).items()}
        self._operands = nnx.data(operands and {name: operands[path] for name, path in slot.paths(spec.model).items()})
        if isinstance(self._part, FlaxPart):
            self.module: Any = self._part.build(own)
        else:
            for name, declared in self._part.weights().items():
                setattr(self, name, variable(declared, own[name]))

    def __call__(self, x: Array, context: Context, extras: Extras) -> Array:
        """[tokens, dim] to the same. Both hold this device's share of the tokens."""
        sharding, model, own = self._spec.sharding, self._spec.model, Extras()
        if self._slot.splits_along_tensor(model):
            y = sharding.scatter_tokens(self._on_rows(sharding.gather_tokens(x), context, own))
            copies = sharding.size("tensor")  # This many devices have seen each of these tokens.
        else:
            if sharding.size("tensor") > 1:
                segment_ids = sharding.own_tokens(context.segment_ids.ravel())[None]
                context = context._replace(segment_ids=segment_ids, row_segment_ids=segment_ids)
            y, copies = self._on_rows(x, context, own), 1
        extras.losses += [loss / copies for loss in own.losses]
        extras.largest_logits += own.largest_logits
        for name, count in own.counts.items():
            is_counted = copies == 1 or self._part.weights()[name].splits_along_tensor or sharding.tensor_index() == 0
            extras.counts[self._slot.paths(model)[name]] = is_counted * count
        return divided(y, growth(model).width) if self._slot.name.endswith(FINAL_NORM.name) else y  # muP's logit scale.

    def logits(self, x: Array, table: Array) -> Array:
        """For a custom head: the logits, from [tokens, dim] hidden states and the [vocab_size, dim] output matrix."""
        assert isinstance(self._part, FlaxPart)
        return self._part.logits(self.module, x, table)

    def _on_rows(self, x: Array, context: Context, extras: Extras) -> Array:
        """Under `mesh.context`, a part that mixes tokens gets some whole rows in place of a piece of every row."""
        if context.has_whole_rows or not self._slot.mixes_tokens(self._spec.model):
            return self._apply(x, context, extras)
        sharding, (rows, seq), dim = self._spec.sharding, context.segment_ids.shape, x.shape[1]
        whole = sharding.trade_for_rows(x.reshape(rows, seq, dim))
        y = self._apply(whole.reshape(-1, dim), context.with_whole_rows(sharding), extras)
        return sharding.trade_rows_back(y.reshape(whole.shape), rows).reshape(x.shape)

    def _apply(self, x: Array, context: Context, extras: Extras) -> Array:
        declared, values, precision = self._part.weights(), self._values(), self._spec.precision
        operands = self._operands or {
            name: precision.cast(value) if declared[name].is_cast else value for name, value in values.items()
        }
        watches = self._spec.watches_logits and bool(self._part.logit_shares())
        block = Block(self._spec, context, declared, values, operands, extras, watches)
        if isinstance(self._part, FlaxPart):
            return self._part.call(self.module, block, x)
        return self._part.apply(block, x)

    def _values(self) -> dict[str, Array]:
        if isinstance(self._part, FlaxPart):
            return {name: jnp.atleast_1d(param[...]) for name, param in params_of(self.module).items()}
        return {name: getattr(self, name)[...] for name in self._part.weights()}
