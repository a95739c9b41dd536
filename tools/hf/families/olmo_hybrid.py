"""OLMo Hybrid: OLMo 2 with pre-norm Gated DeltaNet layers, whose `delta_net.norm_eps` is 1e-5. RoPE is optional."""

from longstride.data.base.errors import InputError
from longstride.tools.hf.families import olmo2
from longstride.tools.hf.families.qwen3_5_text import DELTA_NET, of_delta_net
from longstride.tools.hf.family import Family, Layout, Settings, is_linear
from longstride.trainer.config.model import ModelConfig
from longstride.trainer.model.layer_kinds import layer_kinds, stack_model


def _read(settings: Settings) -> Settings:
    """A `rope_theta` of null means no RoPE."""
    heads = settings["linear_num_key_heads"] or settings["num_attention_heads"]
    width = settings["linear_key_head_dim"] or int(0.75 * settings["hidden_size"] / heads)
    return {
        "delta_net.key_heads": heads,
        "delta_net.value_heads": settings["linear_num_value_heads"] or settings["num_attention_heads"],
        "delta_net.key_head_dim": width,
        "delta_net.value_head_dim": settings["linear_value_head_dim"] or 2 * width,
    } | ({"rope_pattern": "N", "rope_theta": 10_000.0} if settings["rope_theta"] is None else {})


def _write(model: ModelConfig) -> Settings:
    attending = [kind for kind in layer_kinds(model) if not is_linear(stack_model(model, kind.stack))]
    if not 0 < len(attending) < model.layers:
        raise InputError("This family's class needs layers of both kinds.")
    return {} if attending[0].rope else {"rope_theta": None, "rope_scaling": None}


def _layout(model: ModelConfig) -> Layout:
    """An export has three convolutions, as the releases do. An import reads them as one."""
    names = {f"{name}_proj.weight": name for name in "qkvabo"} | {f"{n}_conv1d.weight": f"{n}_conv" for n in "qkv"}
    names |= {"g_proj.weight": "z", "A_log": "a_log", "dt_bias": "dt_bias", "o_norm.weight": "norm"}
    layout: Layout = {f"linear_attn.{theirs}": of_delta_net(ours) for theirs, ours in names.items()}
    layout["linear_attn.conv1d.weight"] = of_delta_net("q_conv", "k_conv", "v_conv")
    return layout if is_linear(model) else {}


FAMILY = Family(
    "OlmoHybridForCausalLM",
    dict.fromkeys(("layer_types", *DELTA_NET.values()))
    | {"max_position_embeddings": 65536, "linear_conv_kernel_dim": 4, "linear_allow_neg_eigval": True},
    {**olmo2.FAMILY.model, "delta_net": {"norm_eps": 1e-5}},
    DELTA_NET | {"delta_net.negative_eigenvalues": "linear_allow_neg_eigval"},
    read=_read,
    write=_write,
    is_linear=lambda settings, layer: layer % 4 != min(3, settings["num_hidden_layers"] - 1),
    names={"attention_layer_norm": "input_layernorm", "feedforward_layer_norm": "post_attention_layernorm"},
    layout=_layout,
    concatenates={".conv1d.weight": (".q_conv1d.weight", ".k_conv1d.weight", ".v_conv1d.weight")},
)
