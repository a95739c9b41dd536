"""Exports, as both versions of transformers load them."""

import os
import subprocess
import sys

import numpy as np
import pytest

import support
from longstride.data.corpus.manifest import write_corpus
from longstride.tools.hf import exporter
from support.commands import call
from support.hugging_face import our_logits, read_tensors
from support.runs import tiny_config

pytestmark = pytest.mark.parity

TOKENS = np.random.default_rng(0).integers(1003, size=(2, 48))
# Wide initial weights and a high rate make a wrong theta, head order or norm show in the logits.
MODEL = "model={layers: 2, dim: 64, heads: 4, kv_heads: 2, vocab_size: 1003, rope_theta: 500000, init_std: 0.2}"
VARIANTS = {
    "untied": (),
    "tied": ("model.tie_embeddings=true",),
    "qk-norm": ("model.qk_norm=true", "model.head_dim=32"),
    "scaled-rope": ("model.rope_scaling={factor: 8, original_length: 16}",),
    "yarn": ("model.rope_scaling={kind: yarn, factor: 4, original_length: 16}",),
    "biases": ("model.qkv_bias=true",),
    "biases-and-windows": ("model.qkv_bias=true", "model.window=8", "model.window_pattern=GL"),
    "heads-that-do-not-divide": ("model.heads=6", "model.head_dim=8"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds each variant, trained for two steps on a 2 x 2 x 2 mesh, and its export in several files."""
    folder = tmp_path_factory.mktemp("exports")
    np.save(folder / "tokens.npy", TOKENS)
    corpus = write_corpus(folder / "corpus", ["Some text to train on. " * 50], tokenizer="bytes")
    short = (f"data={{seq_len: 48, sources: {{text: {{path: {corpus}}}}}}}", "train.length=2 steps", "optimizer.lr=0.1")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exporter, "FILE_BYTES", 1)
        for name, keys in VARIANTS.items():
            config = tiny_config(folder, f"{name}-run")
            call("train", config, MODEL, *keys, *short, "mesh={data: 2, fsdp: 2, tensor: 2}").expect(0)
            call("export", folder / f"{name}-run", "--out", folder / name).expect(0)
    return folder


@pytest.mark.parametrize("version", [4, 5])
def test_an_export_gives_the_same_logits_in_transformers(folder, version):
    environment = dict(os.environ)
    if version == 4:
        assert "TRANSFORMERS4" in environment, "set TRANSFORMERS4 to a folder with transformers 4, as make parity does"
        environment["PYTHONPATH"] = environment["TRANSFORMERS4"]
    script = os.path.join(os.path.dirname(support.__file__), "transformers_side.py")
    command = [sys.executable, "-P", script, str(version), folder, *(folder / name for name in VARIANTS)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for name in VARIANTS:
        theirs = np.load(folder / f"{name}-{version}.npy")
        error = np.abs(our_logits(folder / f"{name}-run", TOKENS) - theirs).max()
        print(f"transformers {version}, {name}: largest difference {error:.2g}")
        assert theirs.shape[-1] == 1003 and error < 1e-3, name


def test_the_tables_have_no_padding_and_a_tied_one_is_stored_once(folder):
    for name, tables in (("tied", 1), ("untied", 2)):
        rows = [
            len(tensor) for key, tensor in read_tensors(folder / name).items() if "embed" in key or "lm_head" in key
        ]
        assert rows == [1003] * tables
