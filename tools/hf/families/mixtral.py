"""Mixtral: Mistral with a mixture of experts (MoE)."""

from longstride.tools.hf.families.mistral import FAMILY as MISTRAL
from longstride.tools.hf.family import Family

FAMILY = Family(
    "MixtralForCausalLM",
    {**MISTRAL.defaults, "rope_theta": 1e6, "rms_norm_eps": 1e-5, "sliding_window": None}
    | {"num_local_experts": 8, "num_experts_per_tok": 2},
    keys={"experts.count": "num_local_experts", "experts.active": "num_experts_per_tok"}
    | {"experts.mlp_dim": "intermediate_size"},
    is_local=lambda *_: True,
    names={".mlp.": ".block_sparse_moe.", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"},
)
