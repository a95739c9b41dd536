import pytest

from longstride.data.base.errors import InputError
from longstride.tools.hf.architecture import from_settings, to_settings
from longstride.tools.hf.families import FAMILIES
from longstride.trainer.config.model import ModelConfig
from longstride.trainer.model.layer_kinds import layer_kinds
from support.hugging_face import SETTINGS

LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
OLMO = {"norm_position": "after", "qk_norm": "whole"}
GEMMA = dict(FAMILIES["gemma3_text"].model)
EXPERTS = {"count": 4, "active": 2, "mlp_dim": 8}
QWEN_MIXTURE = {"model_type": "qwen3_moe", "architectures": None}


@pytest.mark.parametrize(
    ("keys", "family"),
    [
        ({"kv_heads": 2, "tie_embeddings": True, "rope_theta": 5e5, "rope_scaling": {"factor": 32}}, "llama"),
        ({"qk_norm": True, "norm_eps": 1e-6}, "qwen3"),
        ({"heads": 3, "head_dim": 32}, "mistral"),
        ({"window": 64, "rope_scaling": {"kind": "yarn", "attention_factor": 1.5}}, "mistral"),
        ({"qkv_bias": True, "window": 64, "window_pattern": "GL"}, "qwen2"),
        (OLMO, "olmo2"),
        (OLMO | {"window": 8, "window_pattern": "LLG", "local_rope_theta": 1e4}, "olmo3"),
        ({"rope_pattern": "RRN"}, "smollm3"),
        (GEMMA | {"window": 8, "local_rope_theta": 50, "attention_scale": 0.25}, "gemma3_text"),
        ({"experts": EXPERTS | {"mlp_dim": 768}}, "mixtral"),
        ({"qk_norm": True, "experts": EXPERTS | {"dense_layers": 1, "normalize": False}}, "qwen3_moe"),
    ],
)
def test_a_model_survives_the_round_trip(keys, family):
    model = ModelConfig(**keys)
    settings = to_settings(model, max_length=9000, dtype="float32")
    assert settings["model_type"] == family
    assert from_settings(settings, "config.json") == (model, 8 * 8192 if "yarn" in str(keys) else 9000)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"window": 8, "window_pattern": "LG", "norm_position": "around"}, "model.norm_position"),
        ({"attention_scale": 0.3}, "model.attention_scale"),
        ({"experts": EXPERTS | {"score": "sigmoid"}}, "has model.experts.score=sigmoid together"),
        ({"experts": EXPERTS | {"shared": 1}}, "has model.experts.shared=1 together"),
        ({"qk_norm": True, "qkv_bias": True}, "has model.qk(_norm|v_bias)=true together"),
        (OLMO | {"window": 8, "window_pattern": "LG", "local_rope_theta": 50}, "model.local_rope_theta=50"),
    ],
)
def test_a_model_that_no_family_computes_is_not_exported(keys, named):
    with pytest.raises(InputError, match=named):
        to_settings(ModelConfig(**keys), max_length=64, dtype="float32")


@pytest.mark.parametrize(("keys", "family"), [({}, "llama"), ({"window": 64, "window_pattern": "GL"}, "smollm3")])
def test_biases_with_another_tokenizer_than_qwens_go_to_another_family(keys, family):
    model = ModelConfig(qkv_bias=True, **keys)
    settings = to_settings(model, max_length=9000, dtype="float32", qwen_tokenizer=False)
    assert (settings["model_type"], from_settings(settings, "config.json")[0]) == (family, model)


@pytest.mark.parametrize(
    "keys",
    [
        {"qkv_bias": True, "window": 8, "window_pattern": "GGGL"},
        {"qk_norm": True, "window": 8},
        GEMMA | {"window": 8, "window_pattern": "LG", "local_rope_theta": 50},
        GEMMA,
    ],
)
def test_versions_that_know_no_layer_types_find_the_same_windows(keys):
    model = ModelConfig(**keys)
    settings = to_settings(model, max_length=9000, dtype="float32")
    del settings["layer_types"]
    assert layer_kinds(from_settings(settings, "config.json")[0]) == layer_kinds(model)


def test_version_5s_spelling_of_rope_is_read():
    rope = LLAMA3 | {"rope_theta": 7e5, "original_max_position_embeddings": 32}
    model, _ = from_settings(SETTINGS | {"rope_parameters": rope}, "config.json")
    assert (model.rope_theta, model.rope_scaling.factor, model.rope_scaling.original_length) == (7e5, 32, 32)


def test_what_a_config_leaves_out_is_as_in_transformers():
    short = {key: value for key, value in SETTINGS.items() if key not in ("num_key_value_heads", "rope_theta")}
    model, _ = from_settings(short, "config.json")
    assert (model.kv_heads, model.rope_theta, model.norm_eps, model.tie_embeddings) == (4, 1e4, 1e-6, False)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt2"}, 'model_type is "gpt2"'),
        ({"model_type": ["llama"]}, "model_type"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
        ({"model_type": "qwen3", "architectures": None, "attention_bias": True}, "attention_bias"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, 'rope_scaling is of type "dynamic"'),
        ({"rope_parameters": {"rope_type": "yarn"}}, "factor"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2, "mscale": 1}}, "mscale"),
        ({"final_logit_softcapping": 30}, "final_logit_softcapping"),
        (QWEN_MIXTURE | {"mlp_only_layers": [1]}, "mlp_only_layers"),
        (QWEN_MIXTURE | {"decoder_sparse_step": 2}, "decoder_sparse_step"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": LLAMA3}, "original_length"),
        ({"rope_scaling": "yes"}, "RoPE"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"auto_map": {"AutoModel": "mine.Model"}}, "auto_map"),
        ({"model_type": "mistral", "architectures": None, "sliding_window": "wide"}, "its windows"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_hidden_layers": 10**9}, "layers"),
        ({"max_position_embeddings": "long"}, "max_position_embeddings"),
    ],
)
def test_what_cannot_be_represented_is_refused_by_name(changes, named):
    with pytest.raises(InputError, match=named):
        from_settings(SETTINGS | changes, "config.json")
