"""DeepSeek-V3 and Kimi K2: the MoE of `glm4_moe`, with multi-head latent attention (MLA)."""

from longstride.tools.hf.families.glm4_moe import FAMILY as GLM
from longstride.tools.hf.families.glm4_moe import MIXTURE
from longstride.tools.hf.family import Settings
from longstride.trainer.config.model import ModelConfig


def _read(settings: Settings) -> Settings:
    rope_dim = settings["qk_rope_head_dim"]
    return {"head_dim": settings["qk_nope_head_dim"] + rope_dim, "rope_dim": rope_dim, "kv_heads": None}


def _write(model: ModelConfig) -> Settings:
    """In transformers, `head_dim` is the width that RoPE rotates. Inference servers read the last two keys."""
    turned, shared = model.rotary_dim, {key: n for key, n in GLM.write(model).items() if key == "n_shared_experts"}
    sizes = {"head_dim": turned, "qk_rope_head_dim": turned, "qk_nope_head_dim": model.head_dim - turned}
    return {**shared, **sizes, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}


FAMILY = GLM._replace(
    class_name="DeepseekV3ForCausalLM",
    defaults={"max_position_embeddings": 4096, "first_k_dense_replace": 3, "rope_interleave": True}
    | {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    | {"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "n_shared_experts": 1}
    | {"n_group": 8, "topk_group": 4, "norm_topk_prob": True, "routed_scaling_factor": 2.5},
    model={**GLM.model, "parts": {"attention": "latent"}},
    keys=MIXTURE
    | {"latent.q_rank": "q_lora_rank", "latent.kv_rank": "kv_lora_rank", "latent.value_dim": "v_head_dim"}
    | {"rope_interleaved": "rope_interleave"},
    read=_read,
    write=_write,
    only={
        "auto_map": None,  # The releases name code of their own, for versions of transformers that lack the family.
        "scoring_func": (("sigmoid",), "this family's routers have a sigmoid"),
        "topk_method": (("noaux_tc",), "this family's routers have a balancing bias"),
        "moe_layer_freq": ((1,), "only this family's first layers are dense"),
    },
    other_types=("kimi_k2",),
)
