"""How a part declares its weights and its activations. Imports no JAX."""

import math
from dataclasses import dataclass
from typing import Literal

from longstride.trainer.parallel.axes import MESH_AXES


@dataclass(frozen=True)
class Weight:
    axes: dict[str, int]
    """The size of each logical axis, in order. `parallel/axes.py` says which of them the mesh splits."""
    hf_name: str | None = None
    """transformers' name for it within the part. A weight that has none cannot be exported."""
    std: float = 0.0
    """The standard deviation of its initial values, which are normal."""
    mean: float = 0.0
    trained: bool = True
    """If false, it is state that gets no gradient, and that only `Part.next_state` changes."""
    decays: bool = True
    """Whether weight decay applies. It never does to a vector."""
    takes_muon: bool = True
    """Whether Muon may train it, if it is a matrix that decays. AdamW trains the rest."""
    exact: bool = False
    """Whether a matrix stays in float32. Otherwise it is gathered and multiplied in the compute dtype, or in fp8."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.axes.values())

    @property
    def is_matrix(self) -> bool:
        """True for a stack of matrices too."""
        return len(self.axes) > 1

    @property
    def is_cast(self) -> bool:
        return self.is_matrix and not self.exact

    @property
    def takes_fp8(self) -> bool:
        """Whether `model.fp8` applies to it. It does not apply to a stack of matrices, such as the experts'."""
        return self.is_cast and len(self.axes) == 2

    @property
    def splits_along_tensor(self) -> bool:
        return not self.axes.keys().isdisjoint(MESH_AXES["tensor"].splits)

    @property
    def flops(self) -> int:
        """The FLOPs of a matmul with it, for one token in the forward pass."""
        return 2 * math.prod(self.shape) if self.is_matrix else 0


@dataclass(frozen=True)
class Activation:
    """A result that `Block.keep` has named, and that the backward pass either keeps or computes again."""

    width: int
    """Its number of elements for each token."""
    flops: int
    """The FLOPs that it takes to recompute it, for one token."""
    kept_by: Literal["attention", "dots", "none", "unnamed"] = "dots"
    """The most frugal `model.remat` that keeps it. An `unnamed` one is kept only by a layer that keeps everything."""
    is_whole: bool = False
    """Whether each device along `tensor` has all of it."""
    slowness: int = 1
    """About how many times longer its FLOPs take than a large matmul's. `remat: auto` weighs them by it."""
