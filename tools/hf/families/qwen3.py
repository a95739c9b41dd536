"""Qwen3: Qwen2 with QK-norm on each head in place of the biases."""

from longstride.tools.hf.families.qwen2 import FAMILY as QWEN2

FAMILY = QWEN2._replace(
    class_name="Qwen3ForCausalLM", defaults={**QWEN2.defaults, "head_dim": 128}, model={"qk_norm": True}
)
