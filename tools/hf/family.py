"""`Family` describes how one `model_type` of transformers differs from Llama, for both export and import."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from longstride.trainer.config.model import ModelConfig
from longstride.trainer.model.layer_kinds import layer_kinds, stack_model

Settings = Mapping[str, Any]
"""A config.json."""
OfLayer = Callable[[Settings, int], Any]
Only = Mapping[str, tuple[tuple[Any, ...], str] | None]
"""For each restricted key of a config.json: the supported values, and the reason given for refusing others."""

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


class Joined(NamedTuple):
    """A tensor of transformers that holds these weights of one of our layers, joined along their last axis."""

    paths: tuple[str, ...]
    groups: int = 1
    """The weights are interleaved in this many groups, as when each head has its queries and then its gates."""
    factor: float = 1
    """An export multiplies our values by this. It is a power of two, so nothing is rounded."""
    is_convolution: bool = False
    """If true, the tensor's shape is [channels, 1, taps]."""


class Zeros(NamedTuple):
    """A layer's tensor that transformers needs and Longstride's model does not have."""

    shape: tuple[int, ...]


class MtpNames(NamedTuple):
    """The tensor names of an MTP module. `{}` is its layer's number; without `{}`, only one module fits."""

    depth_key: str
    layer: str
    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str


Layout = dict[str, Joined | Zeros]


class Family(NamedTuple):
    class_name: str
    defaults: Settings
    """The values that transformers uses for keys that a config.json leaves out."""
    model: Settings = {}
    """The settings of `model:` that every model of the family has."""
    keys: Mapping[str, str] = {}
    """Maps further keys of `model:`, such as `experts.count`, to their names in config.json."""
    read: Callable[[Settings], Settings] = lambda _: {}
    """Computes from a config.json the keys of `model:` that need more than renaming. They may be dotted."""
    write: Callable[[ModelConfig], Settings] = lambda _: {}
    """Computes from the model the keys of config.json that need more than renaming."""
    only: Only = {}
    """Restrictions beyond those of all families. None, or an entry in `defaults`, lifts one of the common ones."""
    is_local: OfLayer | None = None
    """Whether a layer has the sliding window. If `defaults` has `layer_types`, a stated list of them wins."""
    is_linear: OfLayer | None = None
    """Whether a layer is a Gated DeltaNet. A stated list of `layer_types` wins here too."""
    is_dense: OfLayer | None = None
    """Whether a layer of an MoE model has a dense MLP."""
    local_theta: str | None = None
    """The key of config.json that holds the RoPE theta of the sliding-window layers."""
    names: Mapping[str, str] = {}
    """Replacements that turn the usual tensor names, which our parts declare, into this family's."""
    layout: Callable[[ModelConfig], Layout] = lambda _: {}
    """Given a layer's config, returns the tensors that are not simply one weight under its `hf_name`. If several hold
    the same weight, an export writes the first, and an import takes whichever it finds."""
    concatenates: Mapping[str, tuple[str, ...]] = {}
    """Tensors that transformers concatenates from others as it loads them, by the endings of their names."""
    makes_up_for: tuple[str, ...] = ()
    """Features of the family that an exported model may lack, because `layout` writes neutral weights for them."""
    mtp: MtpNames | None = None
    has_balancing_bias: bool = False
    keeps_experts_fused: bool = False
    """If false, each expert is exported as separate tensors, and both layouts are imported."""
    heads_divide_dim: bool = False
    """Whether the family's class in transformers requires `dim` to be a multiple of `heads`."""
    other_types: tuple[str, ...] = ()
    """Other `model_type`s that are imported as this family. If one has a `text_config`, that is what is imported."""

    @property
    def has_experts(self) -> bool:
        return "experts.count" in self.keys

    def has_room_for_mtp(self, model: ModelConfig) -> bool:
        """Our MTP modules are like the last layer. A family's have attention, and have experts if it is an MoE."""
        last = stack_model(model, layer_kinds(model)[-1].stack)
        is_usual = not is_linear(last) and bool(last.experts) == self.has_experts
        return bool(self.mtp and is_usual and ("{}" in self.mtp.layer or model.mtp_depth < 2))

    def tensor_name(self, usual: str) -> str:
        for ours, theirs in self.names.items():
            usual = usual.replace(ours, theirs)
        return usual


def is_linear(layer: ModelConfig) -> bool:
    return layer.parts.attention == "gated_delta_net"
