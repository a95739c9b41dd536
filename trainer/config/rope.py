"""`model.rope_scaling`, which stretches RoPE over a longer context."""

import math
from typing import Any, Literal, Self

from pydantic import Field, SerializationInfo, SerializerFunctionWrapHandler, model_serializer, model_validator

from longstride.data.base.schema import WITH_SECRETS, Section, Size


class RopeScaling(Section):
    """Stretches RoPE over a longer context, by dividing its frequencies by `factor`."""

    kind: Literal["llama3", "yarn", "linear"] = "llama3"
    """`linear` scales every frequency. `llama3` and `yarn` (YaRN) leave the high frequencies as they are."""
    factor: float = Field(default=8.0, ge=1)
    """How many times longer the context becomes."""
    low_freq_factor: float = Field(default=1.0, gt=0)
    """`llama3` scales a frequency fully if it makes fewer rotations than this within `original_length`."""
    high_freq_factor: float = 4.0
    """`llama3` leaves a frequency alone if it makes more rotations than this within `original_length`."""
    original_length: Size = 8192
    """The context length that the weights were trained on. You must set it if that is not 8192."""
    beta_slow: float = Field(default=1.0, gt=0)
    """`yarn` scales a frequency fully if it makes fewer rotations than this within `original_length`."""
    beta_fast: float = 32.0
    """`yarn` leaves a frequency alone if it makes more rotations than this within `original_length`."""
    attention_factor: float | None = Field(default=None, gt=0)
    """`yarn` multiplies the rotated features by this. By default `1 + 0.1 ln(factor)`."""
    mscale: float | None = Field(default=None, gt=0)
    """With `mscale_all_dim`, `attention_factor` defaults to `m(mscale) / m(mscale_all_dim)`, where `m(x)` is `1 + 0.1 x
    ln(factor)`."""
    mscale_all_dim: float | None = Field(default=None, gt=0)
    """Latent attention multiplies its scores by the square of `1 + 0.1 mscale_all_dim ln(factor)`."""
    truncate: bool = True
    """`yarn` rounds the ends of its ramp to whole pairs of features."""

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must be above low_freq_factor")
        if self.beta_fast < self.beta_slow:
            raise ValueError("beta_fast must not be below beta_slow")
        return self

    def magnitude(self, mscale: float | None) -> float:
        return 1 + 0.1 * (mscale or 0) * math.log(self.factor)

    @property
    def yarn_length(self) -> float:
        if self.mscale and self.mscale_all_dim:
            return self.attention_factor or self.magnitude(self.mscale) / self.magnitude(self.mscale_all_dim)
        return self.attention_factor or self.magnitude(1)

    @property
    def assumes_its_length(self) -> bool:
        return self.kind != "linear" and "original_length" not in self.model_fields_set

    @model_serializer(mode="wrap")
    def _dump(self, whole: SerializerFunctionWrapHandler, info: SerializationInfo) -> Any:
        """The config that `launch` hands to a job must still show that the user gave no length."""
        unset = {"original_length"} if self.assumes_its_length and info.context == WITH_SECRETS else ()
        return {key: value for key, value in whole(self).items() if key not in unset}
