"""Qwen3.5's text model: a hybrid of Gated DeltaNet and gated attention; QK-norm, partial RoPE, zero-centered norms."""

from longstride.tools.hf.family import Family, Joined, Layout, MtpNames, is_linear
from longstride.trainer.config.model import ModelConfig

DELTA_NET = {
    "delta_net.key_heads": "linear_num_key_heads",
    "delta_net.value_heads": "linear_num_value_heads",
    "delta_net.key_head_dim": "linear_key_head_dim",
    "delta_net.value_head_dim": "linear_value_head_dim",
    "delta_net.conv_size": "linear_conv_kernel_dim",
}


def of_delta_net(*names: str, groups: int = 1) -> Joined:
    return Joined(tuple(f"attention/{name}" for name in names), groups, is_convolution=names[0].endswith("_conv"))


def _layout(model: ModelConfig) -> Layout:
    if not is_linear(model):
        return {"self_attn.q_proj.weight": Joined(("attention/q", "attention/gate"), model.heads)}
    return {
        **{f"linear_attn.in_proj_{names}.weight": of_delta_net(*names) for names in ("qkv", "z", "b", "a")},
        "linear_attn.conv1d.weight": of_delta_net("q_conv", "k_conv", "v_conv"),
        "linear_attn.A_log": of_delta_net("a_log"),
        "linear_attn.dt_bias": of_delta_net("dt_bias"),
        "linear_attn.norm.weight": of_delta_net("norm"),
        "linear_attn.out_proj.weight": of_delta_net("o"),
    }


FAMILY = Family(
    "Qwen3_5ForCausalLM",
    {"num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 32768, "partial_rotary_factor": 0.25}
    | {"layer_types": None, "full_attention_interval": 4}
    | dict(zip(DELTA_NET.values(), (16, 32, 128, 128, 4), strict=True)),
    {"qk_norm": True, "attention_gate": True, "zero_centered_norm": True},
    DELTA_NET,
    is_linear=lambda settings, layer: (layer + 1) % settings["full_attention_interval"],
    layout=_layout,
    mtp=MtpNames(
        "mtp_num_hidden_layers",
        "mtp.layers.0",
        "mtp.pre_fc_norm_embedding",
        "mtp.pre_fc_norm_hidden",
        "mtp.fc",
        "mtp.norm",
    ),
    other_types=("qwen3_5",),
)
