"""The groups under `model:` that choose the parts of a layer, and that give the optional parts their sizes."""

from typing import Literal, Self

from pydantic import Field, model_validator

from longstride.data.base.schema import Positive, Section, Size

NormPosition = Literal["before", "after", "around"]


class PartsConfig(Section):
    """What the layers are made of. Each part is named: it is built in, or an extension has registered it."""

    norm: str = "rms_norm"
    """The norm, in each layer and before the output layer."""
    attention: str = "grouped_query"
    """A layer's first sublayer. `latent` (MLA) and `gated_delta_net` are built in too."""
    mlp: str = "swiglu"
    """A layer's second sublayer. `geglu` and gpt-oss's `clamped_swiglu` are built in too. The latter takes `limit` (7)
    and `alpha` (1.702) under `model.options.clamped_swiglu`."""
    layer: str = "sublayers"
    """A registered part that replaces the whole of every layer: both sublayers and their norms."""
    head: str = "linear"
    """A registered module that turns the last hidden states into logits, in place of the output layer's matmul."""


class KindConfig(Section):
    """A kind of layer in a hybrid model. It names the parts in which it differs from `model.parts`."""

    norm: str | None = None
    """The norm in layers of this kind."""
    attention: str | None = None
    """The first sublayer in layers of this kind."""
    mlp: str | None = None
    """The second sublayer in layers of this kind. A kind that sets this, or `layer`, has no experts."""
    layer: str | None = None
    """A registered part that is the whole layer."""
    norm_position: NormPosition | None = None
    """Replaces `model.norm_position` in layers of this kind."""

    @property
    def parts(self) -> dict[str, str]:
        return self.model_dump(exclude_none=True, exclude={"norm_position"})


class DeltaNetConfig(Section):
    """The sizes of Gated DeltaNet, the linear attention that is selected as `gated_delta_net`."""

    key_heads: Size
    """The number of query and key heads."""
    value_heads: Size
    """The number of value heads, a multiple of `key_heads`. Each has a state of `key_head_dim x value_head_dim`."""
    key_head_dim: Size = 128
    """The width of a head's queries and keys."""
    value_head_dim: Size = 128
    """The width of a head's values."""
    conv_size: Positive = Field(default=4, le=64)
    """How many tokens the short convolution spans."""
    negative_eigenvalues: bool = False
    """Let a token's step size, beta, go up to 2 rather than 1."""
    norm_eps: float | None = Field(default=None, gt=0)
    """The epsilon of the gated norm on each head's result. By default `model.norm_eps`."""

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.value_heads % self.key_heads:
            raise ValueError(f"value_heads ({self.value_heads}) is not a multiple of key_heads ({self.key_heads})")
        return self


class LatentConfig(Section):
    """The sizes of multi-head latent attention (MLA), which is selected with `parts.attention: latent`."""

    kv_rank: Size
    """The width of the latent from which all keys and values are made."""
    q_rank: Size | None = None
    """The width of the latent from which queries are made. If it is unset, they are made straight from the input."""
    value_dim: Size
    """The width of a head's values. Its queries and keys have `model.head_dim` features."""
    norm_eps: float = Field(default=1e-6, gt=0)
    """The epsilon of the latents' norms."""


class MtpConfig(Section):
    """Multi-token prediction (MTP): extra layers learn to predict the tokens after the next one."""

    depth: Positive = Field(default=1, le=8)
    """How many further tokens are predicted. Each gets a module with one layer like the model's last."""
    weight: float = Field(default=0.3, gt=0)
    """The weight of the modules' mean loss, `mtp_loss`. It adds to the gradient, but not to the reported loss."""
