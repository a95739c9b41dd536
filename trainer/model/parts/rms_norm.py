"""RMSNorm, the default norm."""

from typing import TYPE_CHECKING

from longstride.trainer.model.part import Part
from longstride.trainer.model.weight import Weight

if TYPE_CHECKING:
    from jax import Array

    from longstride.trainer.model.block import Block


class RmsNorm(Part):
    def weights(self) -> dict[str, Weight]:
        return {"scale": self.norm_weight({"norm": self.model.dim}, "weight")}

    def apply(self, block: "Block", x: "Array") -> "Array":
        return block.rms_norm(x, "scale")
