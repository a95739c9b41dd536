"""OLMoE: MoE, and QK-norm over all heads together."""

from longstride.tools.hf.families.qwen3_moe import FAMILY as QWEN3_MOE
from longstride.tools.hf.family import Family

FAMILY = Family(
    "OlmoeForCausalLM",
    {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
    | {"num_experts": 64, "num_experts_per_tok": 8, "norm_topk_prob": False},
    {"qk_norm": "whole"},
    {**QWEN3_MOE.keys, "experts.mlp_dim": "intermediate_size"},
    write=lambda model: {"head_dim": model.dim // model.heads},  # Its QK-norm allows no other head_dim.
    only={"clip_qkv": ((), "queries, keys and values are not clamped")},
    heads_divide_dim=True,
)
