"""The base class of a norm, attention or MLP. Its sharding, FLOPs, memory and export follow from what it declares.

A part's file imports JAX only inside the methods that compute, so that `plan` can read the rest without it.
"""

import abc
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from longstride.trainer.config.model import ModelConfig
from longstride.trainer.model.layer_kinds import layer_kinds, visible_scores
from longstride.trainer.model.weight import Activation, Weight

if TYPE_CHECKING:
    from jax import Array

    from longstride.trainer.model.block import Block


@dataclass(frozen=True)
class Part(abc.ABC):
    model: ModelConfig
    mixes_tokens: ClassVar[bool | None] = None
    """True if a token's result depends on other tokens, other than through `Block.attend`. Such a part gets whole rows
    under `mesh.context`, and `sample` reads the whole text again for each token. None means true for an `attention` or
    a `layer`, and false otherwise."""

    @abc.abstractmethod
    def weights(self) -> dict[str, Weight]:
        """The part's weights, by stored name. Their order seeds their initial values."""

    @abc.abstractmethod
    def apply(self, block: "Block", x: "Array") -> "Array":
        """From [tokens, dim] to [tokens, dim], in the same dtype. JAX works out the gradient.

        If `mesh.tensor` splits any of its weights, it is given all the tokens and a slice of those weights, and returns
        its share of the sum. Otherwise it is given a share of the tokens.
        """

    def activations(self, seq_len: int) -> dict[str, Activation]:
        return {}

    def flops(self, seq_len: int) -> int:
        """The FLOPs for one token, in the forward pass."""
        return sum(weight.flops for weight in self.weights().values())

    def idle_weights(self) -> int:
        """How many of its parameters a token does not use."""
        return 0

    def next_state(
        self, state: dict[str, "Array"], counts: dict[str, "Array"], frozen: Collection[str]
    ) -> dict[str, "Array"]:
        """Returns the untrained weights after a step. `counts` has what `Block.count` was given for each, summed over
        the global batch. Both arguments have a leading axis of layers. `frozen` names the part's frozen weights."""
        return state

    def logit_shares(self) -> dict[str, list[float]]:
        """Tells QK-clip which weights to scale. Each has the heads along its last axis, and gets an exponent for each
        feature of a head. Multiplying the features by `factor ** exponent` must multiply the head's logits by
        `factor`."""
        return {}

    def score_flops(self, seq_len: int) -> int:
        """The FLOPs of `Block.attend` for one token, as a mean over the layers. Masked scores do not count."""
        m, scores = self.model, sum(visible_scores(seq_len, kind.window) for kind in layer_kinds(self.model))
        return m.heads * (m.head_dim + m.value_dim) * scores // (seq_len * m.layers)

    def hf_families(self) -> tuple[str, ...]:
        """The `model_type`s in which transformers' own part computes exactly the same as this one, for `export`."""
        return ()

    def norm_weight(self, axes: dict[str, int], hf_name: str | None = None) -> Weight:
        """Declares the weight that `Block.rms_norm` needs."""
        return Weight(axes, hf_name, mean=0.0 if self.model.zero_centered_norm else 1.0, decays=False)

    @property
    def output_std(self) -> float:
        """The initial standard deviation of the matrix that writes to the residual stream."""
        return self.model.init_std / math.sqrt(2 * (self.model.base or self.model).layers)
