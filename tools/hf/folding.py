"""Folds the muP multipliers of `model.base` into the weights, since transformers' models have no such multipliers."""

import math
from typing import NamedTuple

import numpy as np

from longstride.data.base.errors import InputError
from longstride.trainer.config.model import ModelConfig
from longstride.trainer.model import slots
from longstride.trainer.model.parts import PARTS
from longstride.trainer.model.transfer import Growth, growth


class Fold(NamedTuple):
    divisor: float
    offset: float = 0.0
    """It is 1 for a zero-centered norm, which multiplies by one plus its weight."""

    def apply(self, values: np.ndarray) -> np.ndarray:
        return ((values.astype(np.float64) + self.offset) / self.divisor - self.offset).astype(values.dtype)


def check_foldable(model: ModelConfig) -> None:
    own = [name for kind, name in model.named_parts if kind != "loss" and name not in PARTS[kind].built_in]
    if own and growth(model) != Growth():
        raise InputError(f"The multipliers of model.base cannot be folded into {own[0]}, which is not a built-in part.")


def folds(model: ModelConfig, dtype: str) -> dict[str, Fold]:
    """Returns how to rescale each stored array, so that the model computes the same without `model.base`."""
    check_foldable(model)
    grown, offset = growth(model), float(model.zero_centered_norm)
    found = {"head": Fold(grown.width)}
    if model.tie_embeddings or not offset:  # Otherwise rescale the output layer, not a zero-centered final norm.
        last = (slot for slot in slots.outer_slots(model) if slot.name.endswith(slots.FINAL_NORM.name))
        found = {path: Fold(grown.width, offset) for slot in last for path in slot.weights(model)}
    for name, (kind, _) in slots.stacks(model).items():
        weights = slots.layer_weights(kind)
        for slot in (slot for slot in slots.layer_slots(kind) if slot.kind != "norm"):
            if normed := [path for path in weights if path.startswith(f"{slot.name}_post_norm")]:
                found |= {f"{name}/{path}": Fold(grown.depth, offset) for path in normed}
            else:
                outputs = [path for path, weight in slot.weights(kind).items() if list(weight.axes)[-1] == "dim"]
                found |= {f"{name}/{path}{end}": Fold(grown.depth) for path in outputs for end in ("", "_bias")}
        if kind.parts.attention != "gated_delta_net":  # A DeltaNet has no attention scores.
            is_normed = kind.qk_norm and kind.parts.attention != "latent"
            queries = {"q_norm": offset} if is_normed else {"q": 0.0, "q_bias": 0.0}
            found |= {f"{name}/attention/{path}": Fold(math.sqrt(grown.head), by) for path, by in queries.items()}
    if dtype != "float32" and any(fold.offset and fold.divisor > 2 for fold in found.values()):
        raise InputError(
            f"With model.base and zero_centered_norm, some norms' weights come near -1, where {dtype} is too coarse. "
            "Export this model, and load it, as float32."
        )
    stored = slots.stored_weights(model)
    return {f"params/{path}": fold for path, fold in found.items() if path in stored and fold.divisor != 1}
