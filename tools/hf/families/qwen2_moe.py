"""Qwen2-MoE: Qwen2 with MoE and a gated shared expert. A shared expert without a gate can be exported too."""

from longstride.tools.hf.families.qwen3_moe import FAMILY as QWEN3_MOE
from longstride.tools.hf.family import Joined, Layout, Settings, Zeros
from longstride.trainer.config.model import ModelConfig


def _read(settings: Settings) -> Settings:
    width = settings["shared_expert_intermediate_size"]
    return {} if width == settings["moe_intermediate_size"] else {"experts.shared_mlp_dim": width}


def _layout(model: ModelConfig) -> Layout:
    """An ungated shared expert gets a gate of zeros. That halves its output, so its down matrix is doubled."""
    if not model.experts or model.experts.gate_shared:
        return {}
    return {
        "mlp.shared_expert_gate.weight": Zeros((1, model.dim)),
        "mlp.shared_expert.down_proj.weight": Joined(("mlp/shared_down",), factor=2),
    }


FAMILY = QWEN3_MOE._replace(
    class_name="Qwen2MoeForCausalLM",
    defaults={**QWEN3_MOE.defaults, "num_key_value_heads": 16, "num_experts": 60, "num_experts_per_tok": 4}
    | {"moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632}
    | {"qkv_bias": True, "max_window_layers": 28, "layer_types": None},
    model={"experts": {"shared": 1, "gate_shared": True}},
    keys={**QWEN3_MOE.keys, "qkv_bias": "qkv_bias"},
    read=_read,
    write=lambda model: {"shared_expert_intermediate_size": model.experts.shared_width} if model.experts else {},
    is_local=lambda settings, layer: layer % 2 == 0 and layer < settings["max_window_layers"],
    names={".shared_experts.": ".shared_expert."},
    layout=_layout,
    makes_up_for=("experts.gate_shared",),
)
