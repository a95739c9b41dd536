"""The `model:` section. Its larger groups of keys are in `experts.py`, `parts.py` and `rope.py`."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from longstride.data.base.schema import Location, MayChange, OnResume, Positive, Section, Size, SizeOrZero
from longstride.trainer.config.experts import HOW_EXPERTS_ARE_TRAINED, ExpertsConfig
from longstride.trainer.config.extensions import Hashable, Options
from longstride.trainer.config.parts import (
    DeltaNetConfig,
    KindConfig,
    LatentConfig,
    MtpConfig,
    NormPosition,
    PartsConfig,
)
from longstride.trainer.config.rope import RopeScaling

Dtype = Literal["bfloat16", "float16", "float32"]
VOCAB_MULTIPLE = 128
_HOW_IT_IS_TRAINED = {"dropout", "z_loss", "loss", "compute_dtype", "fp8"}


class BaseConfig(Section):
    """Turns on muP (CompleteP). It gives the size at which the hyperparameters were tuned, where nothing is scaled."""

    dim: Size
    """The base model's width."""
    layers: Positive
    """The base model's depth."""
    head_dim: Size | None = None
    """The base model's head size. By default this model's, which is right if a wider model only has more heads."""


class ModelConfig(Section):
    layers: Positive = Field(default=4, le=4096)
    """The number of Transformer layers."""
    dim: Size = 256
    """The width of the residual stream."""
    heads: Positive = 4
    """The number of query heads."""
    kv_heads: Positive = Field(default=None, validate_default=True)
    """The number of key and value heads, for grouped-query attention (GQA). It must divide `heads`, its default."""
    head_dim: Size = Field(default=None, validate_default=True)
    """The width of a head's queries and keys. It must be even. By default `dim / heads`."""
    mlp_dim: Size = Field(default=None, validate_default=True)
    """The hidden width of a dense MLP. By default three times `dim`."""
    experts: ExpertsConfig | None = None
    delta_net: DeltaNetConfig | None = None
    latent: LatentConfig | None = None
    mtp: MtpConfig | None = None
    vocab_size: Size = Field(default=8192, le=2**31 - VOCAB_MULTIPLE)
    """The number of token ids. If it is unset, a new run takes it from its initial weights, or else from its corpus's
    tokenizer. The default applies only if neither is known. Stored weights are padded to a multiple of 128 rows; the
    extra rows are never predicted."""
    tie_embeddings: bool = False
    """The output layer shares its weights with the embedding."""
    scale_embeddings: bool = False
    """Multiply each token's embedding by `sqrt(dim)`, as in Gemma."""
    qkv_bias: bool = False
    """Add biases to the queries, keys and values."""
    output_bias: bool = False
    """Add a bias to attention's output projection."""
    attention_gate: bool = False
    """Gated attention: multiply attention's result by the sigmoid of one more projection of its input."""
    attention_sinks: bool = False
    """Attention sinks: each head has a learned logit that takes part in its softmax, and has no value."""
    qk_norm: bool | Literal["whole"] = False
    """QK-norm: RMSNorm on the queries and keys before RoPE. `true` norms each head, and `whole` all heads together."""
    attention_scale: float | None = Field(default=None, gt=0)
    """The factor on attention's scores. By default `1 / sqrt(head_dim)`."""
    window: Size | None = None
    """Sliding-window attention: in a local layer, a token sees only this many tokens, itself included."""
    window_pattern: str = Field(default="L", pattern="^[LG]+$", max_length=4096)
    """Which layers are local (`L`) and which global (`G`), repeated from the first layer on, as in `LLLG`."""
    rope_theta: float = Field(default=10_000.0, gt=0)
    """The base of RoPE's frequencies."""
    rope_dim: Size | None = None
    """Partial RoPE: only this many of a head's features are rotated. They are the first, or with MLA the last."""
    rope_interleaved: bool = False
    """RoPE pairs each feature with its neighbour, rather than with the one in the other half of the head."""
    rope_scaling: RopeScaling | None = None
    local_rope_theta: float | None = Field(default=None, gt=0)
    """If this is set, local layers use it in place of `rope_theta`, and use no `rope_scaling`."""
    rope_pattern: str = Field(default="R", pattern="^[RN]+$", max_length=4096)
    """Which layers have RoPE (`R`) and which none (`N`, NoPE), repeated from the first layer on, as in `RRRN`."""
    norm_eps: float = Field(default=1e-5, gt=0)
    """The epsilon that each norm adds to the mean square."""
    norm_position: NormPosition = "before"
    """Whether the norm is on a sublayer's input (pre-norm), on its result before the residual sum, or on both."""
    zero_centered_norm: bool = False
    """Each RMSNorm multiplies by one plus its weight, which starts at 0."""
    parts: PartsConfig = PartsConfig()
    kinds: Annotated[dict[str, KindConfig], AfterValidator(Hashable)] = Field(default={}, validate_default=True)
    """Further kinds of layer for a hybrid model, by name. `pattern` says where they go."""
    pattern: tuple[str, ...] = Field(default=("default",), min_length=1, max_length=4096)
    """The kind of each layer, repeated from the first layer on, as in `[recurrent, recurrent, default]`."""
    options: Annotated[dict[str, Options], AfterValidator(Hashable)] = {}
    """Options for a part or a loss, under the name by which it is registered."""

    base: BaseConfig | None = None
    init_std: MayChange[float] = Field(default=0.02, gt=0)
    """The standard deviation of the initial weights. A sublayer's last matrix gets this over `sqrt(2 x layers)`."""
    init_from: MayChange[Location | None] = None
    """A checkpoint whose weights a new run starts from. Its path may change, but a resume refuses other weights."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """Dropout on each sublayer's result. The mask depends only on the seed, the step and a token's place in the
    batch."""
    loss: str = "cross_entropy"
    """A registered loss to minimize. The reported loss is always the cross-entropy."""
    z_loss: float = Field(default=0.0, ge=0)
    """The weight of the z-loss, the squared log of the softmax's denominator. It is not in the reported loss."""
    compute_dtype: Dtype = "bfloat16"
    """The dtype of matmul operands. Master weights stay in float32. On a GPU, `float32` does not use TF32."""
    fp8: bool = False
    """In training, give the layers' matmuls fp8 operands. It needs an H100 or later, and cannot go with `float16`."""

    scan: MayChange[bool | Literal["auto"]] = "auto"
    """Compile one layer and loop over it, rather than unrolling all layers. `auto` does so above eight layers."""
    remat: MayChange[Literal["auto", "none", "dots", "attention", "full"]] = "none"
    """Activation checkpointing: what a layer keeps for the backward pass. `auto` keeps as much as fits, `none` keeps
    everything, `dots` the results of matmuls and attention, `attention` attention's result, and `full` only its
    input."""
    attention: MayChange[Literal["auto", "cudnn", "blockwise", "reference"]] = "auto"
    """The attention kernel. `auto` takes cuDNN's flash attention where that can run, and otherwise `blockwise`."""
    max_documents: MayChange[Positive] = Field(default=32, ge=2)
    """The most documents in a row that one cuDNN call takes. A batch with more runs a second, slower program. cuDNN
    keeps `4 x heads x max_documents` bytes for each token in each layer."""
    loss_chunk: MayChange[SizeOrZero] = 0
    """How many tokens' logits a device holds at a time. 0 chooses enough tokens for 2^22 logits on a CPU or 2^29 on a
    GPU, and at least 512."""

    @property
    def padded_vocab(self) -> int:
        """The stored rows of the embedding and output layer. Like all of a checkpoint, it is the same on any mesh."""
        return -(-self.vocab_size // VOCAB_MULTIPLE) * VOCAB_MULTIPLE

    @property
    def mtp_depth(self) -> int:
        return self.mtp.depth if self.mtp else 0

    @property
    def rotary_dim(self) -> int:
        return self.rope_dim or self.head_dim

    @property
    def value_dim(self) -> int:
        return self.latent.value_dim if self.latent else self.head_dim

    @property
    def score_scale(self) -> float:
        """What attention multiplies its scores by."""
        scale: float = self.attention_scale or self.head_dim**-0.5
        scaling = self.rope_scaling if self.latent else None
        return scale * scaling.magnitude(scaling.mscale_all_dim) ** 2 if scaling else scale

    @property
    def split_dims(self) -> dict[str, int]:
        """By key, the widths along which `mesh.fsdp` splits matrices."""
        ranks = {f"model.latent.{key}": getattr(self.latent, key, None) for key in ("q_rank", "kv_rank")}
        return {"model.dim": self.dim} | {key: rank for key, rank in ranks.items() if rank}

    def splits_among(self, devices: int) -> bool:
        return math.gcd(*self.split_dims.values()) % devices == 0

    @property
    def leading_layers(self) -> int:
        """The number of dense layers before the first layer with experts."""
        return self.experts.dense_layers if self.experts else 0

    @property
    def named_parts(self) -> list[tuple[str, str]]:
        """The kind and the name of each part, and of the loss."""
        of_kinds = (part for kind in self.kinds.values() for part in kind.parts.items())
        return [*self.parts, *of_kinds, ("loss", self.loss)]

    @property
    def scans(self) -> bool:
        return self.layers > 8 if self.scan == "auto" else self.scan

    def architecture(self) -> dict[str, Any]:
        """The keys that decide what function the weights compute, without those that only affect training."""
        free = {key for key, field in type(self).model_fields.items() if OnResume.FREE in field.metadata}
        left_out: dict[str, Any] = dict.fromkeys(free | _HOW_IT_IS_TRAINED, True) | {"options": {self.loss}}
        return self.model_dump(mode="json", exclude=left_out | {"experts": HOW_EXPERTS_ARE_TRAINED, "mtp": {"weight"}})

    @field_validator("kv_heads", "head_dim", "mlp_dim", mode="before")
    @classmethod
    def _derive(cls, value: Any, info: ValidationInfo) -> Any:
        if value is not None:
            return value
        if "dim" not in info.data or "heads" not in info.data:
            return 1  # `dim` or `heads` is invalid, and that is the error to show.
        dim, heads = info.data["dim"], info.data["heads"]
        if info.field_name == "head_dim" and dim % heads:
            raise ValueError(f"dim ({dim}) is not a multiple of heads ({heads}). Change one of them, or set head_dim")
        return {"kv_heads": heads, "head_dim": dim // heads, "mlp_dim": 3 * dim}[str(info.field_name)]

    @model_validator(mode="after")
    def _kinds_fit(self) -> Self:
        used = {self.pattern[number % len(self.pattern)] for number in range(self.leading_layers, self.layers)}
        if unknown := set(self.pattern) - {"default", *self.kinds}:
            raise ValueError(f"pattern has {min(unknown)[:80]!r}, which is neither `default` nor one of kinds")
        if set(self.pattern[: self.leading_layers]) - {"default"}:
            raise ValueError(
                "pattern must give experts.dense_layers the kind `default`. For other dense layers, name a kind's mlp"
            )
        for name, kind in self.kinds.items():
            if not (name.isascii() and name.isidentifier()) or name in ("default", "dense"):
                raise ValueError(f"kinds has {name[:80]!r}. A kind's name is one word, other than default and dense")
            if name not in used:
                raise ValueError(f"kinds has {name!r}, but pattern gives it to none of the {self.layers} layers")
            of_sublayers = kind.norm or kind.attention or kind.mlp or kind.norm_position
            if (kind.layer or self.parts.layer) != "sublayers" and of_sublayers:
                raise ValueError(f"kinds.{name} names a sublayer or a norm, but its layer is all one part")
        if (("attention", "gated_delta_net") in self.named_parts) != (self.delta_net is not None):
            raise ValueError("delta_net has the sizes of the attention gated_delta_net. Set both, or neither")
        return self

    @model_validator(mode="after")
    def _attention_fits(self) -> Self:
        if self.rope_dim and (self.rope_dim % 2 or self.rope_dim > self.head_dim):
            raise ValueError(f"rope_dim ({self.rope_dim}) must be even, and at most head_dim ({self.head_dim})")
        if bool(self.latent) != (("attention", "latent") in self.named_parts):
            raise ValueError("latent attention needs both parts.attention=latent and the section latent")
        if not self.latent:
            return self
        if self.rotary_dim == self.head_dim or self.kv_heads != self.heads:
            raise ValueError("latent attention needs a rope_dim below head_dim, and as many kv_heads as heads")
        grouped = ("qkv_bias", "output_bias", "attention_gate", "attention_sinks", "qk_norm")
        if ("attention", "grouped_query") in self.named_parts or any(getattr(self, key) for key in grouped):
            raise ValueError(f"latent attention goes with neither grouped_query nor its {', '.join(grouped)}")
        return self

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.heads % self.kv_heads:
            raise ValueError(f"heads ({self.heads}) is not a multiple of kv_heads ({self.kv_heads})")
        if self.head_dim % 2:
            raise ValueError(f"a head has {self.head_dim} features, but RoPE turns them in pairs: it must be even")
        if not self.window and (self.window_pattern != "L" or self.local_rope_theta):
            raise ValueError("window_pattern and local_rope_theta are for a model with local layers. Set window too")
        if self.experts and self.experts.dense_layers >= self.layers:
            raise ValueError(f"experts.dense_layers leaves none of the {self.layers} layers to the experts")
        if self.experts and self.parts.layer != "sublayers":
            raise ValueError("experts are copies of parts.mlp, which a model with its own parts.layer does not have")
        if unused := self.options.keys() - {name for _, name in self.named_parts}:
            raise ValueError(f"options has {min(unused)[:80]!r}, but the model has nothing of that name")
        if self.fp8 and self.compute_dtype == "float16":
            raise ValueError("fp8 scales each tensor itself, and cannot go with float16's loss scale. Use bfloat16")
        return self
