"""The supported model families. Each is a module that is named after its `model_type` and defines `FAMILY`.

The first line of each module's docstring describes the family in docs/reference/model-families.md.
"""

from importlib import import_module

from longstride.tools.hf.family import Family

_IN_ORDER = (  # An export uses the first family that computes the same function as the model.
    *("llama", "mistral", "qwen2", "qwen3", "olmo2", "olmo3", "smollm3", "gemma3_text"),
    *("mixtral", "qwen3_moe", "qwen2_moe", "olmoe", "glm4_moe", "deepseek_v3", "glm4_moe_lite", "gpt_oss"),
    *("qwen3_5_text", "qwen3_next", "olmo_hybrid"),
)
FAMILIES: dict[str, Family] = {name: import_module(f"{__name__}.{name}").FAMILY for name in _IN_ORDER}
