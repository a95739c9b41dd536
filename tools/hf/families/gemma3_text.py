"""Gemma 3: norms before and after each sublayer, GeGLU, scaled embeddings, and sliding windows with their own RoPE."""

from longstride.tools.hf.family import Family, Settings
from longstride.trainer.config.model import ModelConfig
from longstride.trainer.model.layer_kinds import layer_kinds


def _write(model: ModelConfig) -> Settings:
    return {
        "hidden_activation": "gelu_pytorch_tanh",
        # Before 4.53, transformers knows no `layer_types` and reads this instead.
        "sliding_window_pattern": [*(kind.window for kind in layer_kinds(model)), None].index(None) + 1,
        "rope_local_base_freq": model.local_rope_theta or model.rope_theta,
        "query_pre_attn_scalar": round(model.attention_scale**-2) if model.attention_scale else model.head_dim,
    }


FAMILY = Family(
    "Gemma3ForCausalLM",
    {"num_hidden_layers": 26, "hidden_size": 2304, "intermediate_size": 9216, "vocab_size": 262208}
    | {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "tie_word_embeddings": True}
    | {"max_position_embeddings": 131072, "rope_theta": 1e6, "rope_local_base_freq": 1e4, "query_pre_attn_scalar": 256}
    | {"sliding_window": 4096, "sliding_window_pattern": 6, "layer_types": None},
    {"norm_position": "around", "qk_norm": True, "zero_centered_norm": True, "scale_embeddings": True}
    | {"parts": {"mlp": "geglu"}},
    read=lambda settings: {"attention_scale": settings["query_pre_attn_scalar"] ** -0.5},
    write=_write,
    only={"hidden_act": None, "hidden_activation": (("gelu_pytorch_tanh",), "this family's MLP has gelu_pytorch_tanh")},
    is_local=lambda settings, layer: (layer + 1) % settings["sliding_window_pattern"],
    local_theta="rope_local_base_freq",
    heads_divide_dim=True,
    other_types=("gemma3",),
)
