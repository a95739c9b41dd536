"""Qwen2: biases on q, k and v, and optional sliding windows in the later layers."""

from longstride.tools.hf.family import Family

QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "use_sliding_window": False}
FAMILY = Family(
    "Qwen2ForCausalLM",
    QWEN | {"num_key_value_heads": 32, "max_window_layers": 28, "layer_types": None},
    {"qkv_bias": True},
    is_local=lambda settings, layer: layer >= settings["max_window_layers"],
)
