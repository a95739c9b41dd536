"""Qwen3-MoE: Qwen3 with MoE."""

from longstride.tools.hf.families.qwen2 import QWEN
from longstride.tools.hf.family import Family, Settings


def _is_dense(settings: Settings, layer: int) -> bool:
    return layer in (settings["mlp_only_layers"] or []) or bool((layer + 1) % settings["decoder_sparse_step"])


FAMILY = Family(
    "Qwen3MoeForCausalLM",
    QWEN
    | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    | {"norm_topk_prob": False, "mlp_only_layers": None, "decoder_sparse_step": 1},
    {"qk_norm": True},
    {"experts.count": "num_experts", "experts.active": "num_experts_per_tok"}
    | {"experts.mlp_dim": "moe_intermediate_size", "experts.normalize": "norm_topk_prob"},
    is_local=lambda *_: True,
    is_dense=_is_dense,
)
