"""GLM-4.5: MoE with sigmoid routers, a balancing bias, group-limited routing and shared experts; GQA; partial RoPE."""

from longstride.tools.hf.family import Family, Layout, MtpNames, Settings, Zeros
from longstride.trainer.config.model import ModelConfig


def _write(model: ModelConfig) -> Settings:
    shared = {"n_shared_experts": model.experts.shared_width // model.experts.mlp_dim} if model.experts else {}
    return shared | {"use_qk_norm": bool(model.qk_norm)}


def _layout(model: ModelConfig) -> Layout:
    """transformers always has a shared expert, so a model without one gets one of width zero."""
    shapes = {"gate": (0, model.dim), "up": (0, model.dim), "down": (model.dim, 0)}
    is_empty = model.experts and not model.experts.shared
    return {f"mlp.shared_experts.{name}_proj.weight": Zeros(shape) for name, shape in shapes.items() if is_empty}


MIXTURE = (
    {"experts.count": "n_routed_experts", "experts.active": "num_experts_per_tok"}
    | {"experts.mlp_dim": "moe_intermediate_size", "experts.shared": "n_shared_experts"}
    | {"experts.groups": "n_group", "experts.active_groups": "topk_group"}
    | {"experts.normalize": "norm_topk_prob", "experts.scale": "routed_scaling_factor"}
)
FAMILY = Family(
    "Glm4MoeForCausalLM",
    {"num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5}
    | {"attention_bias": False, "use_qk_norm": False, "first_k_dense_replace": 1}
    | {"n_routed_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1408, "n_shared_experts": 1}
    | {"n_group": 1, "topk_group": 1, "norm_topk_prob": True, "routed_scaling_factor": 1.0},
    {"experts": {"score": "sigmoid", "balance": "bias"}},
    MIXTURE | {"qkv_bias": "attention_bias", "qk_norm": "use_qk_norm"},
    write=_write,
    is_dense=lambda settings, layer: layer < settings["first_k_dense_replace"],
    layout=_layout,
    mtp=MtpNames(
        "num_nextn_predict_layers",
        *(f"model.layers.{{}}{name}" for name in ("", ".enorm", ".hnorm", ".eh_proj", ".shared_head.norm")),
    ),
    has_balancing_bias=True,
)
