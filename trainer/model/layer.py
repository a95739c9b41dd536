"""One layer: attention and then an MLP, each with its norms and each added to the residual stream."""

from collections.abc import Mapping

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from longstride.trainer.kernels.precision import Operand
from longstride.trainer.model.block import divided
from longstride.trainer.model.compute_spec import ComputeSpec
from longstride.trainer.model.context import Context, Extras
from longstride.trainer.model.part_module import PartModule
from longstride.trainer.model.slots import MLP_RESULT, RESIDUAL, layer_slots
from longstride.trainer.model.transfer import growth


class Layer(nnx.Module):
    """One Transformer layer. Its attributes are its parts: by default `attention_norm`, `attention`, `mlp_norm` and
    `mlp`. With `model.parts.layer`, there is only `layer`."""

    def __init__(
        self, spec: ComputeSpec, weights: Mapping[str, Array], operands: Mapping[str, Operand] | None = None
    ) -> None:
        self._config = spec.model
        for slot in layer_slots(spec.model):
            setattr(self, slot.name, PartModule(spec, slot, weights, operands))

    def __call__(self, x: Array, context: Context, number: Array | int) -> tuple[Array, Extras]:
        """`x` is [tokens, dim]. `number` is the layer's place in the model, which seeds its dropout."""
        extras = Extras()

        def add(x: Array, name: str, kept_as: str, site: Array | int) -> Array:
            before, after = (getattr(self, f"{name}_{norm}", None) for norm in ("norm", "post_norm"))
            y = getattr(self, name)(before(x, context, extras) if before else x, context, extras)
            if after:
                y = after(checkpoint_name(y, kept_as), context, extras)
            return x + self._dropout(divided(y, growth(self._config).depth), context, site)

        if hasattr(self, "layer"):
            return add(x, "layer", RESIDUAL, 2 * number), extras
        x = add(x, "attention", RESIDUAL, 2 * number)
        if self._config.norm_position == "before":
            x = checkpoint_name(x, RESIDUAL)
        return add(x, "mlp", MLP_RESULT, 2 * number + 1), extras

    def _dropout(self, x: Array, context: Context, site: Array | int) -> Array:
        """Each token has its own key, so the mask is the same on any mesh and with any number of microbatches."""
        if context.dropout_keys is None:
            return x
        rate = self._config.dropout
        return jnp.where(context.dropout_keys.fold(site).uniform(x.shape[1]) >= rate, x / (1 - rate), 0)
