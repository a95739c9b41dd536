"""Llama: pre-norm RMSNorm, SwiGLU, RoPE and GQA, with optional biases on all four matmuls of attention."""

from longstride.tools.hf.family import Family, Zeros

FAMILY = Family(
    "LlamaForCausalLM",
    {"attention_bias": False},
    keys={"output_bias": "attention_bias", "qkv_bias": "attention_bias"},
    layout=lambda model: {"self_attn.o_proj.bias": Zeros((model.dim,))} if model.qkv_bias > model.output_bias else {},
    makes_up_for=("output_bias",),
    heads_divide_dim=True,
)
