"""Multi-token prediction (MTP), as in DeepSeek-V3. It adds to what training minimizes, and changes no logit.

Module k predicts, at each position, the token k after the next. It joins the embedding of the token before that one to
the hidden state from module k - 1, or from the model, and takes them through one more layer and the model's own head.
"""

from collections.abc import Mapping

import jax.numpy as jnp
from flax import nnx
from jax import Array

from longstride.data.batch import Batch
from longstride.trainer.config.model import ModelConfig
from longstride.trainer.model.compute_spec import ComputeSpec
from longstride.trainer.model.context import Context, Extras
from longstride.trainer.model.layer import Layer
from longstride.trainer.model.part_module import PartModule, variable
from longstride.trainer.model.slots import MtpSlots


def later_batches(model: ModelConfig, batch: Batch) -> list[Batch]:
    """Each module's tokens and targets. A target counts only if it lies in the position's own segment, and if all the
    targets up to it are scored. RoPE goes by distances alone, so the positions stay."""
    batches = [batch]

    def following(x: Array) -> Array:
        return jnp.pad(x[:, 1:], [(0, 0), (0, 1)])

    goes_on = following(batch.segment_ids) == batch.segment_ids
    for _ in range(model.mtp_depth):
        tokens, labels, _, _, mask = batches[-1]
        tokens, mask = jnp.where(goes_on, following(tokens), 0), goes_on & mask & following(mask)
        batches.append(batch._replace(tokens=tokens, labels=following(labels), loss_mask=mask))
    return batches[1:]


class Join(nnx.Module):
    """Makes an MTP module's input from an embedding and a hidden state. `weights` is keyed by stored path."""

    def __init__(self, spec: ComputeSpec, slots: MtpSlots, weights: Mapping[str, Array]) -> None:
        self._precision = spec.precision
        self.embedding_norm = PartModule(spec, slots.embedding_norm, weights)
        self.hidden_norm = PartModule(spec, slots.hidden_norm, weights)
        self.projection = variable(slots.projection, weights[slots.projection_path])

    def __call__(self, embedded: Array, hidden: Array, context: Context, extras: Extras) -> Array:
        normed = self.embedding_norm(embedded, context, extras), self.hidden_norm(hidden, context, extras)
        x, weight, precision = jnp.concatenate(normed, axis=1), self.projection[...], self._precision
        return precision.linear(x, weight, (precision.cast(x), precision.cast(weight)))


class MtpModule(nnx.Module):
    def __init__(self, spec: ComputeSpec, slots: MtpSlots, weights: Mapping[str, Array], layer: Layer) -> None:
        self._slots, self.join, self.layer = slots, Join(spec, slots, weights), layer
        self.final_norm = PartModule(spec, slots.final_norm, weights)

    def __call__(self, embedded: Array, hidden: Array, context: Context, extras: Extras) -> Array:
        """`embedded`, `hidden` and the result are all [tokens, dim]."""
        x, of_layer = self.layer(self.join(embedded, hidden, context, extras), context, self._slots.layer)
        extras.losses += of_layer.losses
        return self.final_norm(x, context, extras)
