"""OLMo 2: a norm after each sublayer instead of before it, and QK-norm over all heads together."""

from longstride.tools.hf.family import Family

FAMILY = Family("Olmo2ForCausalLM", {"rms_norm_eps": 1e-5}, {"norm_position": "after", "qk_norm": "whole"})
