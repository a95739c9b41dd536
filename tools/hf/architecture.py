"""Between the `model:` section and transformers' config.json, in the spellings of both its versions 4 and 5."""

import contextlib
import json
from collections.abc import Iterator
from itertools import chain
from typing import Any

from longstride.data.base.errors import InputError
from longstride.tools.hf.families import FAMILIES, Family, Settings, has_rope
from longstride.tools.hf.tensors import tensor_groups
from longstride.trainer.config.loader import validate
from longstride.trainer.config.model import ModelConfig, PartsConfig, RopeScaling
from longstride.trainer.model.layer_kinds import layer_kinds, shortest_period
from longstride.trainer.model.parts import find_part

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
}
_ROPE_KEYS = {
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_length"),
    "yarn": ("factor", "beta_fast", "beta_slow", "attention_factor", "original_length"),
    "linear": ("factor",),
}
_ORIGINAL = "original_max_position_embeddings"
_LAYER_TYPES = ("full_attention", "sliding_attention")
_ACTIVATIONS = {"swiglu": ("hidden_act", "silu", "swish"), "geglu": ("hidden_activation", "gelu_pytorch_tanh")}

_DECIDED_BY = {"window_pattern": ("window",), "rope_pattern": ("rope_theta", "local_rope_theta", "rope_scaling")}

_DEFAULTS: Settings = {"num_key_value_heads": None, "head_dim": None, "tie_word_embeddings": False} | {
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "max_position_embeddings": 2048,
}
_ONLY: dict[str, tuple[tuple[Any, ...], str]] = {
    "attention_bias": ((False,), "this family's attention has no bias"),
    "mlp_bias": ((False,), "the MLP has no bias"),
    "partial_rotary_factor": ((1,), "RoPE turns all of a head's features"),
    "rope_interleaved": ((False,), "RoPE pairs each feature with the one half a head away"),
    "mscale": ((), "YaRN has only its attention_factor"),
    "truncate": ((True,), "YaRN's ramp begins and ends at whole features"),
    "attn_logit_softcapping": ((), "scores are not capped"),
    "final_logit_softcapping": ((), "logits are not capped"),
    "use_bidirectional_attention": ((False,), "attention is causal"),
    "router_jitter_noise": ((0,), "the router has no noise"),
    "decoder_sparse_step": ((1,), "only the first layers can be dense"),
    "quantization_config": ((), "quantized weights cannot be trained"),
    "auto_map": ((), "a model's own code is never run. If the model is plain Llama, remove this key"),
}


def to_settings(model: ModelConfig, *, max_length: int, dtype: str, qwen_tokenizer: bool = True) -> dict[str, Any]:
    """The config.json of a model, without its token ids: that of the first family from which it reads back the same.

    transformers 5 splits text as Qwen does for any `qwen2` folder, so a model with another tokenizer cannot be one.
    """
    nearest: list[str] | None = None
    names = [*["qwen2"] * (qwen_tokenizer and model.qkv_bias), *(name for name in FAMILIES if name != "qwen2")]
    for name in names:
        with contextlib.suppress(InputError):
            settings = _written(model, name, FAMILIES[name])
            if not (differing := _differences(model, from_settings(settings, name)[0], name)):
                return settings | {"max_position_embeddings": yarn_length(model) or max_length, "torch_dtype": dtype}
            nearest = min(nearest or differing, differing, key=len)
    advice = " If one computes exactly the same as a part of your own, name it in that part's hf_families."
    raise InputError(
        f"None of the families that Longstride exports to has {' and '.join(nearest or ['this shape'])} together with "
        f"this model's other settings.{advice * (model.parts != PartsConfig())}"
    )


def yarn_length(model: ModelConfig) -> int | None:
    """The context that a model with YaRN must declare: transformers 4.49 to 4.55 work the factor out from that."""
    scaling = model.rope_scaling
    return round(scaling.factor * scaling.original_length) if scaling and scaling.kind == "yarn" else None


def from_settings(stated: Settings, where: str) -> tuple[ModelConfig, int]:
    """The model of a config.json and its longest sequence. All that Longstride cannot represent is refused by name."""
    name = stated.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        raise InputError(f"{where}: model_type is {_shown(name)}. Longstride can import {', '.join(FAMILIES)}.")
    family = FAMILIES[name]
    settings = {**_DEFAULTS, **family.defaults, **stated}
    settings["num_experts"] = stated.get("num_local_experts", settings.get("num_experts"))  # Version 5's name for it.
    max_length = settings["max_position_embeddings"]
    if type(max_length) is not int or max_length < 1:
        raise InputError(f"{where}: max_position_embeddings should be a count, but it is {_shown(max_length)}.")
    rope, local_rope = _ropes(settings, where)
    if problems := list(_unsupported(family, settings, rope, local_rope)):
        raise InputError("\n".join(f"{where}: {problem}." for problem in problems))
    values = {ours: settings[key] for ours, key in _KEYS.items()} | dict(family.model)
    if family.may_have_bias:
        values["qkv_bias"] = settings.get("attention_bias") or False
    values["rope_theta"] = rope.get("rope_theta", settings["rope_theta"])
    if (kind := _rope_type(rope)) != "default":
        given = {key: rope.get(_ORIGINAL if key == "original_length" else key) for key in _ROPE_KEYS[kind]}
        if kind == "yarn":
            given = {"factor": None, "original_length": max_length} | {k: v for k, v in given.items() if v is not None}
        values["rope_scaling"] = {"kind": kind} | given
    if family.experts:
        values["experts"] = {ours: settings[key] for ours, key in family.experts.items()}
        values["experts"]["dense_layers"] = len(_dense_layers(family, settings))
    where = f"{where}, read as model"
    try:
        values |= _by_layer(family, settings, local_rope, validate(ModelConfig, values, where))
    except (TypeError, IndexError, KeyError, ArithmeticError) as error:
        raise InputError(f"{where}: the settings of its windows, scale or RoPE make no sense: {error}.") from error
    return validate(ModelConfig, values, where), max_length


def _ropes(settings: Settings, where: str) -> tuple[Settings, Settings]:
    """Those of global and of local layers."""
    old, new = (settings.get(key) or {} for key in ("rope_scaling", "rope_parameters"))
    by_type = [new.get(kind) or {} for kind in _LAYER_TYPES] if isinstance(new, dict) else []
    if wrong := [each for each in (old, new, *by_type) if not isinstance(each, dict)]:
        raise InputError(f"{where}: RoPE's settings should be a group of keys, but they are {_shown(wrong[0])}.")
    return (by_type[0] | old, by_type[1]) if any(by_type) else (old or new, {})


def _by_layer(family: Family, settings: Settings, local_rope: Settings, model: ModelConfig) -> Settings:
    """The keys that attention takes beyond its shape."""

    def pattern(letters: str, chosen: list[Any]) -> str:
        return (text := "".join(letters[bool(each)] for each in chosen))[: shortest_period(text)]

    name, layers, window = settings["model_type"], range(model.layers), settings.get("sliding_window")
    values: dict[str, Any] = {"rope_pattern": pattern("NR", [has_rope(settings, layer) for layer in layers])}
    if "query_pre_attn_scalar" in family.defaults:
        values["attention_scale"] = settings["query_pre_attn_scalar"] ** -0.5
    if "use_sliding_window" in family.defaults and not settings["use_sliding_window"]:
        return values
    if not family.is_local or not window or (name == "mistral" and window >= settings["max_position_embeddings"]):
        return values
    types = settings.get("layer_types") if "layer_types" in family.defaults else None
    if any(local := [types[n] == _LAYER_TYPES[1] if types else family.is_local(settings, n) for n in layers]):
        values |= {"window": window, "window_pattern": pattern("GL", local)}
        if name in ("gemma3_text", "olmo3"):
            theta = settings["rope_local_base_freq"] if name == "gemma3_text" else model.rope_theta
            values["local_rope_theta"] = local_rope.get("rope_theta", theta)
    return values


def _unsupported(family: Family, settings: Settings, rope: Settings, local_rope: Settings) -> Iterator[str]:
    for key in _KEYS.values():
        if settings.get(key) is None and key not in _DEFAULTS:
            yield f"{key} is missing"
    key, *activations = _activation(family)
    only = _ONLY | {key: (tuple(activations), f"this family's MLP has {activations[0]}")}
    if family.may_have_bias:
        del only["attention_bias"]
    for key, (allowed, reason) in only.items():
        if (value := rope.get(key, settings.get(key))) is not None and value not in allowed:
            yield f"{key} is {_shown(value)}, but in Longstride {reason}"
    classes = (family.class_name, f"FSDP{family.class_name}", family.class_name.replace("ForCausalLM", "Model"))
    if str(settings.get("architectures") or [family.class_name]).lower() not in [str([c]).lower() for c in classes]:
        yield f"architectures is {_shown(settings['architectures'])}, not the language model {family.class_name}"
    if _rope_type(rope) not in ("default", *_ROPE_KEYS):
        yield f"rope_scaling is of type {_shown(_rope_type(rope))}, but Longstride has only {', '.join(_ROPE_KEYS)}"
    if _rope_type(local_rope) != "default":
        yield "rope_parameters scales the sliding layers, but in Longstride they have plain RoPE"
    known = _LAYER_TYPES if "layer_types" in family.defaults else _LAYER_TYPES[:1]
    types = settings.get("layer_types")
    if isinstance(types, list) and (others := [kind for kind in types if kind not in known]):
        yield f"layer_types has {_shown(others[0])}, but in Longstride this family has only {' and '.join(known)}"
    if not isinstance(dense := _dense_layers(family, settings), list) or dense != list(range(len(dense))):
        yield f"mlp_only_layers is {_shown(dense)}, but in Longstride only the first layers can be dense"


def _written(model: ModelConfig, name: str, family: Family) -> dict[str, Any]:
    """As much of the model as the family can say."""
    kinds, scaling, experts = layer_kinds(model), _scaling(model.rope_scaling), model.experts
    local = [bool(kind.window) for kind in kinds]
    special = {
        "sliding_window": model.window,
        "use_sliding_window": bool(model.window),
        "layer_types": [_LAYER_TYPES[each] for each in local],
        # Before 4.53, transformers knows no `layer_types` and goes by these two.
        "max_window_layers": [*local, True].index(True),
        "sliding_window_pattern": [*local, False].index(False) + 1,
        "no_rope_layers": [int(bool(kind.rope)) for kind in kinds],
        "rope_local_base_freq": model.local_rope_theta or model.rope_theta,
        "query_pre_attn_scalar": round(model.attention_scale**-2) if model.attention_scale else model.head_dim,
        "mlp_only_layers": list(range(experts.dense_layers if experts else 0)),
    }
    settings = {
        "architectures": [family.class_name],
        "model_type": name,
        **{key: getattr(model, ours) for ours, key in _KEYS.items()},
        **{key: getattr(experts, ours) for ours, key in family.experts.items() if experts},
        **{key: value for key, value in special.items() if key in family.defaults},
        _activation(family)[0]: _activation(family)[1],
        "initializer_range": model.init_std,
        "max_position_embeddings": 2**62,
        # Version 4 ignores version 5's `rope_parameters`, and would silently use a theta of 10,000. Both read these.
        "rope_theta": model.rope_theta,
        "rope_scaling": scaling,
        # With none, or one before 5, transformers suspects a large tokenizer of a fault that Mistral's once had.
        "transformers_version": "5.0.0",
    }
    if model.qkv_bias and family.may_have_bias:
        settings["attention_bias"] = True
    if name == "olmo3":  # Version 5 would give `rope_theta` to its global layers alone.
        plain = {"rope_type": "default", "rope_theta": model.rope_theta}
        settings["rope_parameters"] = dict(zip(_LAYER_TYPES, (plain | (scaling or {}), plain), strict=True))
    if name not in ("llama", "mistral"):  # Their own default may lie outside the vocabulary.
        settings["pad_token_id"] = None
    return settings


def _differences(ours: ModelConfig, theirs: ModelConfig, family: str) -> list[str]:
    """Our settings for which `theirs` computes something else."""

    def function(model: ModelConfig) -> dict[str, Any]:
        kinds, scaling = layer_kinds(model), _scaling(model.rope_scaling)
        ropes = {None: None, "local": (model.local_rope_theta, None), "global": (model.rope_theta, scaling)}
        values = model.architecture() | {f"parts.{kind}": name for kind, name in model.parts}
        return (
            values
            | dict.fromkeys(("parts", "options", "rope_scaling", "local_rope_theta", "window"))
            | {
                "window_pattern": [kind.window for kind in kinds],
                "rope_pattern": [ropes[kind.rope] for kind in kinds],
                "attention_scale": f"{model.attention_scale or model.head_dim**-0.5:.6g}",
                "mlp_dim": model.mlp_dim if not model.experts or model.experts.dense_layers else None,
            }
        )

    found = {key for key, value in function(ours).items() if value != function(theirs)[key]}
    kinds = [kind for kind, _ in ours.parts if kind not in ("layer", "head")]
    found -= {f"parts.{kind}" for kind in kinds if family in find_part(ours, kind).hf_families()}
    if family in ("llama", "gemma3_text") and ours.dim % ours.heads:  # Their classes insist.
        found.add("heads")
    if not found and ours.parts != theirs.parts:
        own, known = ({tensor.name for tensor in chain(*tensor_groups(each, family))} for each in (ours, theirs))
        return [f"{name} as it is here" for name in sorted(own ^ known)[:1]]
    mine, other = _flat(ours), _flat(theirs)
    named = []
    for key in sorted(found):
        causes = [each for each in mine if each.partition(".")[0] in (key, *_DECIDED_BY.get(key, ()))]
        causes = [each for each in causes if mine[each] != other.get(each)] or [key]
        named += [f"model.{each}=" + json.dumps(mine.get(each)).strip('"') for each in causes]
    return named


def _flat(model: ModelConfig) -> dict[str, Any]:
    """Its architecture, by the keys that a user would set."""
    flat: dict[str, Any] = {}
    for key, value in model.architecture().items():
        flat |= {f"{key}.{inner}": each for inner, each in value.items()} if isinstance(value, dict) else {key: value}
    return flat


def _scaling(scaling: RopeScaling | None) -> dict[str, Any] | None:
    if scaling is None:
        return None
    stated = scaling.model_dump(include=set(_ROPE_KEYS[scaling.kind]), exclude_none=True).items()
    return {"rope_type": scaling.kind} | {_ORIGINAL if key == "original_length" else key: v for key, v in stated}


def _activation(family: Family) -> tuple[str, ...]:
    """Its key, and the values that it may have."""
    return _ACTIVATIONS[family.model.get("parts", {}).get("mlp", "swiglu")]


def _dense_layers(family: Family, settings: Settings) -> Any:
    return (settings["mlp_only_layers"] or []) if "mlp_only_layers" in family.defaults else []


def _rope_type(rope: Settings) -> Any:
    return rope.get("rope_type", rope.get("type", "default"))


def _shown(value: Any) -> str:
    return "missing" if value is None else json.dumps(value)[:80]
