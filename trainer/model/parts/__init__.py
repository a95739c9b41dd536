"""The parts that `model.parts` can name. A new one is a module here and a line in `PARTS`."""

from longstride.data.base.extensions import Registry
from longstride.trainer.config.model import ModelConfig
from longstride.trainer.model.parts.mixture import Mixture
from longstride.trainer.model.parts.part import Part

PARTS = {
    "norm": Registry("norm", {"rms_norm": f"{__name__}.rms_norm:RmsNorm"}),
    "attention": Registry("attention", {"grouped_query": f"{__name__}.grouped_query:GroupedQueryAttention"}),
    "mlp": Registry("mlp", {"swiglu": f"{__name__}.swiglu:SwiGlu", "geglu": f"{__name__}.swiglu:GeGlu"}),
    "layer": Registry("layer"),
}


def find_part(model: ModelConfig, kind: str) -> Part:
    name = getattr(model.parts, kind)
    part: Part = PARTS[kind].find(name, model.options.get(name, {}), f"model.parts.{kind}")(model)
    return Mixture(part, model.experts) if kind == "mlp" and model.experts else part
