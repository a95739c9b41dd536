"""Small models in Hugging Face's format, made and read without transformers."""

import json
from functools import partial
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import AddedToken, Tokenizer, models, normalizers, processors

from longstride.data.packing import Packing, Windows, pack
from longstride.trainer.checkpoint.locate import locate
from longstride.trainer.checkpoint.restore import restore_tree
from longstride.trainer.config import Config
from longstride.trainer.config.mesh import MeshConfig
from longstride.trainer.engine.forward import logits
from longstride.trainer.parallel.mesh import build_mesh
from longstride.trainer.state import abstract_state

SETTINGS = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "num_hidden_layers": 2,
    "hidden_size": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 24,
    "vocab_size": 259,
    "rope_theta": 500000.0,
    "max_position_embeddings": 64,
}
_LAYER = {
    "input_layernorm": (16,),
    "post_attention_layernorm": (16,),
    "self_attn.q_proj": (16, 16),
    "self_attn.k_proj": (8, 16),
    "self_attn.v_proj": (8, 16),
    "self_attn.o_proj": (16, 16),
    "mlp.gate_proj": (24, 16),
    "mlp.up_proj": (24, 16),
    "mlp.down_proj": (16, 24),
}


def random_tensors(dtype=ml_dtypes.bfloat16):
    shapes = {"model.embed_tokens": (259, 16), "lm_head": (259, 16), "model.norm": (16,)}
    shapes |= {f"model.layers.{layer}.{name}": shape for layer in range(2) for name, shape in _LAYER.items()}
    random = np.random.default_rng(0)
    return {f"{name}.weight": random.normal(size=shape).astype(dtype) for name, shape in shapes.items()}


def write_model(folder, tensors, **settings):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(SETTINGS | settings))
    save_file(tensors, folder / "model.safetensors")
    return folder


def llama_tokenizer(folder, template="<s> $A", normalized=False, **settings):
    pieces = ["<unk>", "<s>", "</s>", "▁", *map(chr, range(33, 127))]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [], unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.add_special_tokens([AddedToken(piece, normalized=normalized, special=True) for piece in pieces[:3]])
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 1), ("</s>", 2)])
    tokenizer.enable_truncation(3)
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def read_tensors(folder):
    return {name: tensor for file in Path(folder).glob("*.safetensors") for name, tensor in load_file(file).items()}


def assert_same_tensors(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert found[name].tobytes() == tensor.tobytes(), name


def our_logits(checkpoint, tokens):
    """In float32, for rows that are one document each."""
    saved = locate(checkpoint)
    model = saved.item("config")["model"] | {"compute_dtype": "float32"}
    config, mesh = Config.model_validate({"model": model}), build_mesh(MeshConfig(), jax.devices()[:1])
    params = restore_tree(saved, {"params": abstract_state(config, mesh).params})["params"]
    batch = pack(Windows(np.pad(tokens, [(0, 0), (0, 1)]), None), Packing(False, False, False))
    return np.asarray(jax.jit(partial(logits, config.model, mesh))(params, batch))
