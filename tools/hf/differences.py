"""Decides whether two model configs compute the same function of the same weights, however they are written."""

import json
from itertools import chain
from typing import Any

from longstride.tools.hf.families import FAMILIES
from longstride.tools.hf.family import is_linear
from longstride.tools.hf.rope_settings import written_scaling
from longstride.tools.hf.tensors import tensor_groups
from longstride.trainer.config.model import ModelConfig
from longstride.trainer.model.layer_kinds import layer_kinds, stack_model
from longstride.trainer.model.parts import find_part

_DECIDED_BY = {
    "window_pattern": ("window",),
    "rope_pattern": ("rope_theta", "local_rope_theta", "rope_scaling"),
    "norm_position": ("kinds",),
    "parts.attention": ("kinds",),
    "parts.mlp": ("kinds",),
    "parts.norm": ("kinds",),
    "parts.layer": ("kinds",),
    "experts.dense_layers": ("kinds", "pattern"),
    "experts.shared": ("experts.shared_mlp_dim",),
    "experts.groups": ("experts.active_groups",),
}
"""For some keys of `_function`, the other config keys that their values depend on."""


def differences(ours: ModelConfig, theirs: ModelConfig, model_type: str) -> list[str]:
    """Lists the settings of `ours` that `theirs`, a model of the family `model_type`, does not reproduce."""
    family, mine, other = FAMILIES[model_type], _function(ours), _function(theirs)
    found = {
        key for key, value in mine.items() if value != other.get(key) and (value or key not in family.makes_up_for)
    }
    stacks, claimed = [ours, *(stack_model(ours, name) for name in {kind.stack for kind in layer_kinds(ours)})], False
    for kind in ("norm", "attention", "mlp"):
        if (key := f"parts.{kind}") in found:
            alike = {getattr(each.parts, kind) for each in stacks if model_type in find_part(each, kind).hf_families()}
            if all(a == b or a in alike for a, b in zip(mine[key], other[key], strict=True)):
                found, claimed = found - {key}, True
    if family.heads_divide_dim and ours.dim % ours.heads:
        found.add("heads")
    if claimed and not found:
        own, known = ({tensor.name for tensor in chain(*tensor_groups(each, model_type))} for each in (ours, theirs))
        return [f"{name} as it is here" for name in sorted(own ^ known)[:1]]
    mine, other = _flat(ours), _flat(theirs)
    named = []
    for key in sorted(found):
        causes = [each for each in mine if _is_within(each, key, *_DECIDED_BY.get(key, ()))]
        causes = [each for each in causes if mine[each] != other.get(each)] or [key]
        named += [f"model.{each}=" + json.dumps(mine.get(each)).strip('"') for each in causes]
    return list(dict.fromkeys(named))


def _function(model: ModelConfig) -> dict[str, Any]:
    """Describes what the model computes, by dotted key. A setting that differs between layers is a list."""
    kinds, experts, scaling = layer_kinds(model), model.experts, written_scaling(model.rope_scaling)
    layers = [stack_model(model, kind.stack) for kind in kinds]
    attending = [kind for kind, layer in zip(kinds, layers, strict=True) if not is_linear(layer)]
    ropes = {None: None, "local": (model.local_rope_theta, None), "global": (model.rope_theta, scaling)}
    covered = ("options", *chain(*_DECIDED_BY.values()))
    values = {key: value for key, value in _flat(model).items() if not _is_within(key, *covered)} | {
        "window_pattern": [kind.window for kind in attending],
        "rope_pattern": [ropes[kind.rope] for kind in attending],
        "rope_dim": model.rotary_dim,
        "attention_scale": f"{model.attention_scale or model.head_dim**-0.5:.6g}",
        "norm_position": [layer.norm_position for layer in layers],
        "mlp_dim": None if all(layer.experts for layer in layers) else model.mlp_dim,
        "experts.dense_layers": [not layer.experts for layer in layers],
    }
    for kind in ("norm", "attention", "mlp", "layer"):
        values[f"parts.{kind}"] = [getattr(each.parts, kind) for each in layers + [model] * (kind == "norm")]
    if experts:
        values["experts.shared"] = experts.shared_width
        values["experts.groups"] = experts.active_groups < experts.groups and (experts.active_groups, experts.groups)
    if model.delta_net:
        values["delta_net.norm_eps"] = model.delta_net.norm_eps or model.norm_eps
    return values


def _flat(model: ModelConfig) -> dict[str, Any]:
    """Returns the model's architecture under the dotted keys that a user would set."""
    flat: dict[str, Any] = {}
    for key, value in model.architecture().items():
        flat |= {f"{key}.{inner}": each for inner, each in value.items()} if isinstance(value, dict) else {key: value}
    return flat


def _is_within(key: str, *sections: str) -> bool:
    return key in sections or key.partition(".")[0] in sections
