"""Converts between the `model:` section and a config.json, as transformers 4 and 5 write it."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

from longstride.data.base.errors import InputError
from longstride.tools.hf.differences import differences
from longstride.tools.hf.families import FAMILIES
from longstride.tools.hf.family import FULL, LINEAR, SLIDING, Family, OfLayer, Only, Settings, is_linear
from longstride.tools.hf.folding import check_foldable
from longstride.tools.hf.rope_settings import SCALING_KEYS, read_scaling, rope_type, stated_ropes, written_scaling
from longstride.trainer.config.loader import validate
from longstride.trainer.config.model import ModelConfig
from longstride.trainer.config.parts import PartsConfig
from longstride.trainer.model.layer_kinds import layer_kinds, shortest_period, stack_model

NO_BALANCING_BIAS = (
    "The routers have a balancing bias (model.experts.balance=bias). In transformers only those of "
    f"{', '.join(name for name, family in FAMILIES.items() if family.has_balancing_bias)} have one, and their "
    "model.experts.score is sigmoid."
)
_KEYS = {
    "layers": "num_hidden_layers",
    "dim": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "mlp_dim": "intermediate_size",
    "vocab_size": "vocab_size",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
    "rope_theta": "rope_theta",
}
_DEFAULTS: Settings = {"num_key_value_heads": None, "head_dim": None, "tie_word_embeddings": False} | {
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "max_position_embeddings": 2048,
}
_ONLY: Only = {
    "hidden_act": (("silu", "swish"), "this family's MLP has silu"),
    "attention_bias": ((False,), "this family's attention has no bias"),
    "mlp_bias": ((False,), "the MLP has no bias"),
    "partial_rotary_factor": ((1,), "this family's RoPE turns all of a head's features"),
    "rope_interleaved": ((False,), "this family's RoPE pairs each feature with the one half a head away"),
    "attn_logit_softcapping": ((), "scores are not capped"),
    "final_logit_softcapping": ((), "logits are not capped"),
    "use_bidirectional_attention": ((False,), "attention is causal"),
    "router_jitter_noise": ((0,), "the router has no noise"),
    "auto_map": ((), "a model's own code is never run. If the model is plain Llama, remove this key"),
}
_FROM_OUTSIDE = (
    "tie_word_embeddings",
    "quantization_config",
    "auto_map",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
)


def to_settings(model: ModelConfig, *, max_length: int, dtype: str, qwen_tokenizer: bool = True) -> dict[str, Any]:
    """Returns the model's config.json, without token ids, in the first family that computes the same function.

    transformers 5 uses Qwen's pre-tokenizer for every `qwen2` folder. So a model with `qkv_bias` and another tokenizer
    is written as `llama`, or as `smollm3` if it has sliding windows.
    """
    nearest: list[str] | None = None
    # These do not affect the family: `mtp` does not change the logits, and `base` is folded into the weights.
    model = model.model_copy(update={"mtp": None, "base": None})
    names = [*["qwen2"] * (qwen_tokenizer and model.qkv_bias), *(name for name in FAMILIES if name != "qwen2")]
    for name in (name for name in names if FAMILIES[name].has_experts or not model.experts):
        with contextlib.suppress(InputError):
            settings = _written(model, name, FAMILIES[name])
            if not (differing := differences(model, from_settings(settings, name)[0], name)):
                return settings | {"max_position_embeddings": yarn_length(model) or max_length, "torch_dtype": dtype}
            nearest = min(nearest or differing, differing, key=len)
    advice = " If one computes exactly the same as a part of your own, name it in that part's hf_families."
    raise InputError(
        f"None of the families that Longstride exports to has {' and '.join(nearest or ['this shape'])} together with "
        f"this model's other settings.{advice * (model.parts != PartsConfig())}"
    )


def why_not_exportable(model: ModelConfig) -> str | None:
    """Returns why `export` would refuse this model, as far as its config can tell before training."""
    try:
        family = FAMILIES[to_settings(model, max_length=1, dtype="float32")["model_type"]]
        check_foldable(model)
    except InputError as error:
        return str(error)
    is_biased = model.experts and model.experts.balance == "bias"
    return NO_BALANCING_BIAS if is_biased and not family.has_balancing_bias else None


def yarn_length(model: ModelConfig) -> int | None:
    """The context length that a YaRN model must declare, as transformers 4.49 to 4.55 derive the factor from it."""
    scaling = model.rope_scaling
    return round(scaling.factor * scaling.original_length) if scaling and scaling.kind == "yarn" else None


def text_settings(stated: Settings) -> Settings:
    """Maps `model_type` to its family. For a multimodal model, returns the text model's keys and `text_config`."""
    name = next((name for name, each in FAMILIES.items() if stated.get("model_type") in each.other_types), None)
    if name is None or not isinstance(text := stated.get("text_config"), dict):
        return {**stated, "model_type": name} if name and "text_config" not in stated else stated
    outside = {key: stated[key] for key in _FROM_OUTSIDE if stated.get(key) is not None}
    return {"model_type": name, **text, **outside, "architectures": None, "text_config": text}


def from_settings(stated: Settings, where: str) -> tuple[ModelConfig, int]:
    """Returns the model and context length of a config.json, or refuses each unsupported setting by name."""
    name = stated.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        raise InputError(f"{where}: model_type is {_shown(name)}. Longstride can import {', '.join(FAMILIES)}.")
    family = FAMILIES[name]
    settings = {**_DEFAULTS, **family.defaults, **stated}
    settings |= {key: False for key, usual in family.defaults.items() if type(usual) is bool and settings[key] is None}
    settings["rope_parameters"] = stated.get("rope_parameters") or family.defaults.get("rope_parameters")
    if family.has_experts and "num_local_experts" in stated:  # Version 5's name for it in most families.
        settings[family.keys["experts.count"]] = stated["num_local_experts"]
    max_length = settings["max_position_embeddings"]
    if type(max_length) is not int or max_length < 1:
        raise InputError(f"{where}: max_position_embeddings should be a count, but it is {_shown(max_length)}.")
    if (ropes := stated_ropes(settings)) is None:
        raise InputError(f"{where}: RoPE's settings, rope_scaling and rope_parameters, should be groups of keys.")
    rope, local_rope = ropes
    settings |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if problems := list(_unsupported(family, settings, rope, local_rope)):
        raise InputError("\n".join(f"{where}: {problem}." for problem in problems))
    where = f"{where}, read as model"
    settings["num_hidden_layers"] = validate(ModelConfig, {"layers": settings["num_hidden_layers"]}, where).layers
    try:
        values = {ours: settings[key] for ours, key in {**_KEYS, **family.keys}.items()} | dict(family.model)
        values |= {"rope_scaling": read_scaling(rope, max_length), **family.read(settings)}
        values |= _windows(family, settings, local_rope)
        if settings.get("partial_rotary_factor") not in (None, 1):
            head_dim = values["head_dim"] or values["dim"] // values["heads"]
            values["rope_dim"] = int(float(settings["partial_rotary_factor"]) * int(head_dim))
        values = _with_kinds(family, settings, _nested(values))
    except (TypeError, ValueError, LookupError, ArithmeticError) as error:
        raise InputError(f"{where}: the settings of its windows, layers or RoPE make no sense: {error}.") from error
    return validate(ModelConfig, values, where), max_length


def _nested(values: Settings) -> dict[str, Any]:
    nested = {key: value for key, value in values.items() if "." not in key}
    for dotted in values.keys() - nested.keys():
        section, key = dotted.split(".")
        nested[section] = nested.get(section, {}) | {key: values[dotted]}
    return nested


def _layers_of_type(family: Family, settings: Settings, name: str, otherwise: OfLayer | None) -> list[bool]:
    types = settings.get("layer_types") if "layer_types" in family.defaults else None
    layers = range(settings["num_hidden_layers"])
    return [bool(otherwise and (types[layer] == name if types else otherwise(settings, layer))) for layer in layers]


def _windows(family: Family, settings: Settings, local_rope: Settings) -> Settings:
    is_off = "use_sliding_window" in family.defaults and not settings["use_sliding_window"]
    if is_off or not settings.get("sliding_window"):
        return {}
    if not any(local := _layers_of_type(family, settings, SLIDING, family.is_local)):
        return {}
    return {
        "window": settings["sliding_window"],
        "window_pattern": "".join("GL"[each] for each in _period(local)),
        "local_rope_theta": family.local_theta and local_rope.get("rope_theta", settings[family.local_theta]),
    }


def _with_kinds(family: Family, settings: Settings, values: dict[str, Any]) -> dict[str, Any]:
    """Adds the pattern of layers: which are Gated DeltaNets, and which layers of an MoE model are dense."""
    linear = _layers_of_type(family, settings, LINEAR, family.is_linear)
    dense = [bool(family.is_dense and family.is_dense(settings, layer)) for layer in range(len(linear))]
    if all(dense) or (any(dense) and not any(dense[sum(dense) :] + linear[: sum(dense)])):
        values["experts"] = None if all(dense) else values["experts"] | {"dense_layers": sum(dense)}
        dense = [False] * len(dense)
    if not any(linear):
        values["delta_net"] = None
    delta_net = {"attention": "gated_delta_net", "norm_position": "before" if "norm_position" in values else None}
    kinds = {"plain": {"mlp": "swiglu"}, "linear": delta_net, "linear_plain": delta_net | {"mlp": "swiglu"}}
    pattern = _period([("default", *kinds)[2 * one + other] for one, other in zip(linear, dense, strict=True)])
    return values | {"kinds": {name: kind for name, kind in kinds.items() if name in pattern}, "pattern": pattern}


def _unsupported(family: Family, settings: Settings, rope: Settings, local_rope: Settings) -> Iterator[str]:
    for key in _KEYS.values():
        if settings.get(key) is None and key not in _DEFAULTS:
            yield f"{key} is missing"
    for key, limit in {**_ONLY, **dict.fromkeys(family.defaults), **family.only}.items():
        if limit and (value := settings.get(key)) is not None and value not in limit[0]:
            yield f"{key} is {_shown(value)}, but in Longstride {limit[1]}"
    quantized = settings.get("quantization_config")
    if quantized is not None and not (
        isinstance(quantized, dict) and quantized.get("quant_method") in ("fp8", "mxfp4")
    ):
        yield f"quantization_config is {_shown(quantized)}, but Longstride reads only the quant_methods fp8 and mxfp4"
    classes = (family.class_name, f"FSDP{family.class_name}", family.class_name.replace("ForCausalLM", "Model"))
    if str(settings.get("architectures") or [family.class_name]).lower() not in [str([c]).lower() for c in classes]:
        yield f"architectures is {_shown(settings['architectures'])}, not the language model {family.class_name}"
    if rope_type(rope) not in ("default", *SCALING_KEYS):
        yield f"rope_scaling is of type {_shown(rope_type(rope))}, but Longstride has only {', '.join(SCALING_KEYS)}"
    if rope_type(local_rope) != "default":
        yield "rope_parameters scales the sliding layers, but in Longstride they have plain RoPE"
    if isinstance(dense := settings.get("mlp_only_layers"), list) and len(dense) > 4096:
        yield "mlp_only_layers lists more than the 4,096 layers that a model may have"
    known = [FULL, *[LINEAR if family.is_linear else SLIDING] * ("layer_types" in family.defaults)]
    types = settings.get("layer_types")
    if isinstance(types, list) and (others := [kind for kind in types if kind not in known]):
        yield f"layer_types has {_shown(others[0])}, but in Longstride this family has only {' and '.join(known)}"


def _written(model: ModelConfig, name: str, family: Family) -> dict[str, Any]:
    """Writes the settings that this family has keys for. The caller checks that nothing was lost."""
    layers = [stack_model(model, kind.stack) for kind in layer_kinds(model)]
    local = [bool(kind.window) for kind in layer_kinds(model)]
    special = {
        "sliding_window": model.window,
        "use_sliding_window": bool(model.window),
        "layer_types": [LINEAR if is_linear(m) else (FULL, SLIDING)[w] for m, w in zip(layers, local, strict=True)],
        "max_window_layers": [*local, True].index(True),  # Before 4.53, transformers knows no `layer_types`.
        "partial_rotary_factor": model.rotary_dim / model.head_dim,
        "mlp_only_layers": [number for number, layer in enumerate(layers) if not layer.experts],
        "mlp_layer_types": ["sparse" if layer.experts else "dense" for layer in layers],
        "first_k_dense_replace": [*(bool(layer.experts) for layer in layers), True].index(True),
    }
    keys = {
        ours: key for ours, key in {**_KEYS, **family.keys}.items() if getattr(model, ours.split(".")[0]) is not None
    }
    settings = {
        "architectures": [family.class_name],
        "model_type": name,
        **{key: reduce(getattr, ours.split("."), model) for ours, key in keys.items()},
        **{key: value for key, value in special.items() if key in family.defaults},
        **({"hidden_act": "silu"} if "hidden_act" not in family.only else {}),
        "initializer_range": model.init_std,
        "max_position_embeddings": 2**62,
        # Version 4 ignores version 5's `rope_parameters`. Both read this, and `rope_theta`.
        "rope_scaling": written_scaling(model.rope_scaling),
        # Without a version of 5 or later, transformers warns that a large tokenizer may have Mistral's old regex bug.
        "transformers_version": "5.0.0",
    }
    if name not in ("llama", "mistral"):  # The other families' default PAD id may be outside the vocabulary.
        settings["pad_token_id"] = None
    return settings | dict(family.write(model))


def _period(items: Sequence[Any]) -> Sequence[Any]:
    return items[: shortest_period(items)]


def _shown(value: Any) -> str:
    return "missing" if value is None else json.dumps(value)[:80]
