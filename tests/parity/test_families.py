"""Each family with random weights: what transformers saves is imported, differentiated and exported again."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from longstride.data.packing import Packing, Windows, pack
from longstride.tools.hf.families import FAMILIES
from longstride.tools.hf.tensors import tensor_groups
from longstride.trainer.checkpoint.locate import locate
from longstride.trainer.checkpoint.restore import restore_tree
from longstride.trainer.config import Config
from longstride.trainer.config.loader import with_overrides
from longstride.trainer.model.params import flatten
from longstride.trainer.parallel.mesh import build_mesh
from longstride.trainer.state import abstract_state
from support.commands import call
from support.hugging_face import our_logits, read_tensors
from support.models import gradients

pytestmark = pytest.mark.parity

TOKENS = np.random.default_rng(0).integers(203, size=(2, 41))
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
SIZES |= {"num_hidden_layers": 4, "vocab_size": 203, "pad_token_id": None, "bos_token_id": 0, "eos_token_id": 1}
ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 16}
YARN, LINEAR = (
    {"rope_type": "yarn", "beta_fast": 2.0, "beta_slow": 0.2} | ORIGINAL,
    {"rope_type": "linear", "factor": 8.0},
)
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | ORIGINAL
SETTINGS = {
    "llama": {"rope_parameters": LLAMA3 | {"rope_theta": 5e5}},
    "mistral": {"sliding_window": 7},
    "qwen2": {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 3, "rope_scaling": dict(YARN)},
    "qwen3": {"tie_word_embeddings": True, "head_dim": 16},
    "olmo2": {},
    "olmo3": {"sliding_window": 7, "rope_scaling": dict(YARN)},
    "smollm3": {},
    "gemma3_text": {
        "sliding_window": 7,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 24,
        "rope_scaling": LINEAR,
    },
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 16, "mlp_only_layers": [0]},
}
LOAD = """
import sys, numpy, torch, transformers
tokens = torch.tensor(numpy.load(sys.argv[1]))
for folder in sys.argv[2:]:
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values()), loading
    numpy.save(f"{folder}-{transformers.__version__[0]}.npy", model(tokens).logits.detach().numpy())
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """For each family: transformers' model, its logits, its gradients saved as a model, and our import and export."""
    import torch
    import transformers

    folder, tokens = tmp_path_factory.mktemp("families"), torch.from_numpy(TOKENS)
    for family in FAMILIES:
        config = transformers.AutoConfig.for_model(family, **SIZES | SETTINGS[family])
        model = transformers.AutoModelForCausalLM.from_config(config)
        torch.manual_seed(0)
        for weight in model.parameters():
            weight.data.normal_(mean=float(weight.ndim == 1), std=0.2)
        model.save_pretrained(folder / family, max_shard_size="100KB")
        logits = model(tokens[:, :-1]).logits
        np.save(folder / f"{family}.npy", logits.detach().numpy())
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
        if FAMILIES[family].experts:
            model.save_pretrained(folder / f"{family}-fused", save_original_format=False)
        for weight in model.parameters():
            weight.data.copy_(weight.grad)
        model.save_pretrained(folder / f"{family}-gradients")
        call("import", folder / family, "--out", folder / f"{family}-ours").expect(0)
        call("export", folder / f"{family}-ours", "--out", folder / f"{family}-export").expect(0)
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_are_transformers(folder, family):
    saved, batch = locate(folder / f"{family}-ours"), pack(Windows(TOKENS, None), Packing(False, False, False))
    error = np.abs(our_logits(saved.location, TOKENS[:, :-1]) - np.load(folder / f"{family}.npy")).max()
    config = Config.model_validate({"model": saved.item("config")["model"]})
    unbalanced = ["model.experts.balance=none"] * bool(config.model.experts)
    config = with_overrides(config, ["model.compute_dtype=float32", "model.scan=true", *unbalanced])
    mesh = build_mesh(config.mesh, jax.devices()[:1])
    params = restore_tree(saved, {"params": abstract_state(config, mesh).params})["params"]
    ours, theirs = (
        flatten({"params": gradients(config, mesh, params, batch)[1]}),
        read_tensors(folder / f"{family}-gradients"),
    )
    tensors = [tensor for group in tensor_groups(config.model, family) for tensor in group]
    largest = max(np.abs(each).max() for each in theirs.values())
    errors = {
        t.name: np.abs(t.view(ours[t.array][t.piece]) - theirs[t.name]).max()
        / (np.abs(theirs[t.name]).max() + largest / 1e3)
        for t in tensors
    }
    print(f"{family}: logits {error:.1e}, gradients {max(errors.values()):.1e}")
    assert errors.keys() == theirs.keys() and error < 1e-4
    assert max(errors.values()) < 1e-3, max(errors, key=errors.get)


@pytest.mark.parametrize("family", [name for name, family in FAMILIES.items() if family.experts])
def test_experts_that_transformers_saved_fused_are_the_same_weights(folder, family):
    assert any("gate_up_proj" in name for name in read_tensors(folder / f"{family}-fused"))
    call("import", folder / f"{family}-fused", "--out", folder / f"{family}-fused-ours").expect(0)
    assert locate(folder / f"{family}-fused-ours").arrays == locate(folder / f"{family}-ours").arrays


@pytest.mark.parametrize("version", [4, 5])
def test_exports_give_the_same_logits_in_transformers(folder, version):
    np.save(folder / "tokens.npy", TOKENS[:, :-1])
    environment = os.environ | ({"PYTHONPATH": os.environ["TRANSFORMERS4"]} if version == 4 else {})
    command = [sys.executable, "-P", "-c", LOAD, folder / "tokens.npy", *(folder / f"{f}-export" for f in FAMILIES)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for family in FAMILIES:
        assert f'"model_type": "{family}"' in (folder / f"{family}-export" / "config.json").read_text()
        error = np.abs(np.load(folder / f"{family}-export-{version}.npy") - np.load(folder / f"{family}.npy")).max()
        assert error < 1e-4, family
