"""gpt-oss: MoE, attention sinks, sliding windows, a clamped SwiGLU, and biases on attention, routers and experts."""

from longstride.tools.hf.families.mixtral import FAMILY as MIXTRAL
from longstride.tools.hf.family import Family, Joined, Layout, Settings
from longstride.tools.hf.rope_settings import written_scaling
from longstride.trainer.config.model import ModelConfig

_CLAMP = {"limit": 7.0, "alpha": 1.702}
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def _read(settings: Settings) -> Settings:
    own = {key: value for key, usual in _CLAMP.items() if (value := settings.get(f"swiglu_{key}", usual)) != usual}
    return {"options": {"clamped_swiglu": own}} if own else {}


def _write(model: ModelConfig) -> Settings:
    """transformers assumes YaRN if no scaling is given, and needs a window size even if no layer uses it."""
    clamp = {f"swiglu_{key}": float(n) for key, n in (_CLAMP | model.options.get("clamped_swiglu", {})).items()}
    scaling = written_scaling(model.rope_scaling) or {"rope_type": "default"}
    return {**clamp, "rope_scaling": scaling, "sliding_window": model.window or 128}


def _layout(model: ModelConfig) -> Layout:
    """The features of the gate and up matrices are interleaved."""
    assert model.experts
    return {
        "mlp.experts.gate_up_proj": Joined(("mlp/gate", "mlp/up"), model.experts.mlp_dim),
        "mlp.experts.gate_up_proj_bias": Joined(("mlp/gate_bias", "mlp/up_bias"), model.experts.mlp_dim),
        "mlp.experts.down_proj": Joined(("mlp/down",)),
        "mlp.experts.down_proj_bias": Joined(("mlp/down_bias",)),
    }


FAMILY = Family(
    "GptOssForCausalLM",
    {"num_key_value_heads": 8, "head_dim": 64, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5}
    | {"rope_theta": 150_000.0, "rope_parameters": _YARN, "sliding_window": 128, "layer_types": None}
    | {"attention_bias": True, "num_local_experts": 128, "num_experts_per_tok": 4},
    {"attention_sinks": True, "parts": {"mlp": "clamped_swiglu"}, "experts": {"biases": True}},
    {**MIXTRAL.keys, "qkv_bias": "attention_bias", "output_bias": "attention_bias"},
    read=_read,
    write=_write,
    is_local=lambda _, layer: layer % 2 == 0,
    names={".mlp.gate.": ".mlp.router."},
    layout=_layout,
    keeps_experts_fused=True,
)
