"""muP: what `model.base` scales, so that hyperparameters tuned at one size hold at another. Imports no JAX.

The rules are CompleteP's (arXiv:2505.01618). Every factor is exactly 1 without a base, and at the base's own size.
"""

import math
from typing import NamedTuple

from longstride.trainer.config.model import ModelConfig
from longstride.trainer.model.weight import Weight

STACKING_AXES = frozenset({"layers", "experts"})


class Growth(NamedTuple):
    """A model's size, as multiples of its base's."""

    width: float = 1.0
    """The logits are divided by it."""
    depth: float = 1.0
    """What a sublayer adds to the residual stream is divided by it."""
    head: float = 1.0
    """The ratio of `head_dim`. The queries are divided by its square root."""

    def std(self, weight: Weight) -> float:
        return weight.std / math.sqrt(self.width) if is_hidden(weight) else weight.std

    def slowdown(self, weight: Weight, by_muon: bool) -> float:
        """Divides the weight's learning rate and multiplies its decay, to keep an update's spectral norm constant. That
        norm grows as the width with AdamW, and as its square root with Muon, which is scaled to AdamW's RMS."""
        return 1.0 if not is_hidden(weight) else math.sqrt(self.width) if by_muon else self.width

    def gradient(self, weight: Weight) -> float:
        """The size of a stored weight's gradient relative to the base model's. Adam's epsilon is scaled by it."""
        return 1 / (self.width * self.depth) if "layers" in weight.axes else 1 / self.width


def growth(model: ModelConfig) -> Growth:
    if (base := model.base) is None:
        return Growth()
    return Growth(model.dim / base.dim, model.layers / base.layers, model.head_dim / (base.head_dim or model.head_dim))


def is_hidden(weight: Weight) -> bool:
    """Whether a weight is a matrix whose inputs grow with the width. A router is; an embedding or convolution is
    not."""
    axes = [axis for axis in weight.axes if axis not in STACKING_AXES]
    return len(axes) > 1 and ("dim" in axes[:-1] or (weight.takes_muon and weight.decays))
