"""SmolLM3: some layers have no RoPE (NoPE), and only those may have a sliding window."""

from longstride.tools.hf.families.llama import FAMILY as LLAMA
from longstride.tools.hf.families.qwen2 import QWEN
from longstride.tools.hf.family import Settings
from longstride.trainer.model.layer_kinds import layer_kinds, shortest_period


def _lacks_rope(settings: Settings, layer: int) -> bool:
    listed = settings["no_rope_layers"]
    return not (listed[layer] if listed else (layer + 1) % settings["no_rope_layer_interval"])


def _read(settings: Settings) -> Settings:
    letters = "".join("RN"[_lacks_rope(settings, layer)] for layer in range(settings["num_hidden_layers"]))
    return {"rope_pattern": letters[: shortest_period(letters)]}


FAMILY = LLAMA._replace(
    class_name="SmolLM3ForCausalLM",
    defaults=QWEN
    | {"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True, "sliding_window": None}
    | {"attention_bias": False, "layer_types": None, "no_rope_layers": None, "no_rope_layer_interval": 4},
    read=_read,
    write=lambda model: {"no_rope_layers": [int(bool(k.rope)) for k in layer_kinds(model)]},
    is_local=_lacks_rope,
    heads_divide_dim=False,
)
