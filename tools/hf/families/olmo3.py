"""OLMo 3: OLMo 2 with sliding windows in some layers, whose RoPE is never scaled."""

from longstride.tools.hf.families import olmo2
from longstride.tools.hf.family import FULL, SLIDING, Family, Settings
from longstride.tools.hf.rope_settings import written_scaling
from longstride.trainer.config.model import ModelConfig


def _write(model: ModelConfig) -> Settings:
    """States RoPE for both types of layer, as transformers 5 would apply `rope_theta` to the global ones alone."""
    plain = {"rope_type": "default", "rope_theta": model.rope_theta}
    return {"rope_parameters": {FULL: plain | (written_scaling(model.rope_scaling) or {}), SLIDING: plain}}


FAMILY = Family(
    "Olmo3ForCausalLM",
    {"rms_norm_eps": 1e-5, "rope_theta": 5e5, "sliding_window": 4096, "layer_types": None},
    olmo2.FAMILY.model,
    write=_write,
    is_local=lambda _, layer: (layer + 1) % 4,
    local_theta="rope_theta",
)
