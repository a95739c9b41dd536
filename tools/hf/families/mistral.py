"""Mistral: a sliding window in every layer. Unlike in Llama, `dim` need not be a multiple of `heads`."""

from longstride.tools.hf.family import Family

FAMILY = Family(
    "MistralForCausalLM",
    {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    is_local=lambda settings, _: settings["sliding_window"] < settings["max_position_embeddings"],
)
