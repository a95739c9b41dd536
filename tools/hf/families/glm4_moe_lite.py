"""GLM-4.7-Flash: like `deepseek_v3`, but any layers may be dense."""

from longstride.tools.hf.families.deepseek_v3 import FAMILY as DEEPSEEK
from longstride.tools.hf.family import Settings


def _is_dense(settings: Settings, layer: int) -> bool:
    return bool(types[layer] != "sparse" if (types := settings["mlp_layer_types"]) else layer == 0)


FAMILY = DEEPSEEK._replace(
    class_name="Glm4MoeLiteForCausalLM",
    defaults={**DEEPSEEK.defaults, "max_position_embeddings": 202752, "rms_norm_eps": 1e-5, "mlp_layer_types": None}
    | {"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256}
    | {"n_routed_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536}
    | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.8},
    is_dense=_is_dense,
    other_types=(),
)
