"""Qwen3-Next: the hybrid layers of `qwen3_5_text`, with the MoE of `qwen2_moe`."""

from longstride.tools.hf.families.qwen2_moe import FAMILY as QWEN2_MOE
from longstride.tools.hf.families.qwen3_5_text import FAMILY as QWEN3_5
from longstride.tools.hf.families.qwen3_5_text import of_delta_net
from longstride.tools.hf.family import Layout, is_linear
from longstride.trainer.config.model import ModelConfig


def _layout(model: ModelConfig) -> Layout:
    """A DeltaNet's input projections are fused into two tensors, and interleaved by key head."""
    layout = {name: how for name, how in QWEN3_5.layout(model).items() if ".in_proj_" not in name}
    if model.delta_net and is_linear(model):
        for names in ("qkvz", "ba"):
            layout[f"linear_attn.in_proj_{names}.weight"] = of_delta_net(*names, groups=model.delta_net.key_heads)
    return layout | QWEN2_MOE.layout(model)


FAMILY = QWEN2_MOE._replace(
    class_name="Qwen3NextForCausalLM",
    defaults={**QWEN3_5.defaults, "num_key_value_heads": 2, "mlp_only_layers": None, "decoder_sparse_step": 1}
    | {"num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": True}
    | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
    model={**QWEN3_5.model, **QWEN2_MOE.model},
    keys={ours: key for ours, key in {**QWEN3_5.keys, **QWEN2_MOE.keys}.items() if ours != "qkv_bias"},
    is_local=None,
    is_linear=QWEN3_5.is_linear,
    layout=_layout,
    mtp=QWEN3_5.mtp,
)
