"""The families of transformers' models that Longstride computes, each as what sets it apart from Llama."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Settings = Mapping[str, Any]
"""A config.json."""


class Family(NamedTuple):
    class_name: str
    defaults: Settings
    """What transformers assumes where a config.json is silent."""
    model: Settings = {}
    """Keys of `model:` that all of the family have."""
    is_local: Callable[[Settings, int], Any] | None = None
    """Whether a layer has the sliding window. Where `defaults` has `layer_types`, that can say otherwise."""
    experts: Mapping[str, str] = {}
    """Its names for the keys of `model.experts`."""
    names: Mapping[str, str] = {}
    """Its words in the names of tensors, for those of our parts."""
    may_have_bias: bool = False
    """With `attention_bias`, q, k and v have biases. So has attention's output, for which Longstride writes zeros."""

    def tensor_name(self, usual: str) -> str:
        for ours, theirs in self.names.items():
            usual = usual.replace(ours, theirs)
        return usual


def _from_max_window_layers(settings: Settings, layer: int) -> bool:
    return bool(layer >= settings["max_window_layers"])


def _no_rope(settings: Settings, layer: int) -> bool:
    listed = settings["no_rope_layers"]
    return not (listed[layer] if listed else (layer + 1) % settings["no_rope_layer_interval"])


_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "use_sliding_window": False}
_DENSE_QWEN = _QWEN | {"num_key_value_heads": 32, "max_window_layers": 28, "layer_types": None}
_OLMO = {"norm_position": "after", "qk_norm": "whole"}

FAMILIES = {  # An export takes the first that computes the model.
    "llama": Family("LlamaForCausalLM", {}, may_have_bias=True),
    "mistral": Family("MistralForCausalLM", _MISTRAL, is_local=lambda *_: True),
    "qwen2": Family("Qwen2ForCausalLM", _DENSE_QWEN, {"qkv_bias": True}, _from_max_window_layers),
    "qwen3": Family("Qwen3ForCausalLM", _DENSE_QWEN | {"head_dim": 128}, {"qk_norm": True}, _from_max_window_layers),
    "olmo2": Family("Olmo2ForCausalLM", {"rms_norm_eps": 1e-5}, _OLMO),
    "olmo3": Family(
        "Olmo3ForCausalLM",
        {"rms_norm_eps": 1e-5, "rope_theta": 5e5, "sliding_window": 4096, "layer_types": None},
        _OLMO,
        lambda _, layer: (layer + 1) % 4,
    ),
    "smollm3": Family(
        "SmolLM3ForCausalLM",
        _QWEN
        | {"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True, "sliding_window": None}
        | {"layer_types": None, "no_rope_layers": None, "no_rope_layer_interval": 4},
        is_local=_no_rope,
        may_have_bias=True,
    ),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        {"max_position_embeddings": 131072, "num_key_value_heads": 4, "head_dim": 256, "tie_word_embeddings": True}
        | {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "query_pre_attn_scalar": 256}
        | {"sliding_window": 4096, "sliding_window_pattern": 6, "layer_types": None},
        {"norm_position": "around", "qk_norm": True, "zero_centered_norm": True, "scale_embeddings": True}
        | {"parts": {"mlp": "geglu"}},
        lambda settings, layer: (layer + 1) % settings["sliding_window_pattern"],
    ),
    "mixtral": Family(
        "MixtralForCausalLM",
        _MISTRAL
        | {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "sliding_window": None}
        | {"num_local_experts": 8, "num_experts_per_tok": 2},
        is_local=lambda *_: True,
        experts={"count": "num_local_experts", "active": "num_experts_per_tok", "mlp_dim": "intermediate_size"},
        names={".mlp.": ".block_sparse_moe.", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"},
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        _QWEN
        | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
        | {"norm_topk_prob": False, "mlp_only_layers": None},
        {"qk_norm": True},
        lambda *_: True,
        {"count": "num_experts", "active": "num_experts_per_tok", "mlp_dim": "moe_intermediate_size"}
        | {"normalize": "norm_topk_prob"},
    ),
}


def has_rope(settings: Settings, layer: int) -> bool:
    return settings["model_type"] != "smollm3" or not _no_rope(settings, layer)
