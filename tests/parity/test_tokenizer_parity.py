"""Both versions of transformers give an exported tokenizer's BOS and EOS as Longstride means them."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from tokenizers import ByteLevelBPETokenizer

from longstride.data.corpus.tokenizer import load_tokenizer
from support.commands import call
from support.hugging_face import llama_tokenizer, random_tensors, write_model

pytestmark = pytest.mark.parity

SCRIPT = """
import json, sys, transformers
loaded = map(transformers.AutoTokenizer.from_pretrained, sys.argv[1:])
print(json.dumps([[one("a").input_ids, one.bos_token_id, one.eos_token_id, len(one)] for one in loaded]))
"""
SOURCES = {
    "normalized": ({"normalized": True}, [[1, 3, 68], 1, 2, 98]),
    "added": ({"template": "$A", "add_bos_token": True}, [[1, 3, 68], 1, 2, 98]),
    "removed": ({"template": "<s> $A </s>", "add_bos_token": False}, [[3, 68], 1, 2, 98]),
    "null": ({"template": "$A", "bos_token": None}, [[3, 68], None, 2, 98]),
}


@pytest.mark.parametrize("version", [4, 5])
def test_transformers_adds_bos_only_where_the_model_has_it(tmp_path, version):
    for name, (settings, _) in SOURCES.items():
        source = llama_tokenizer(write_model(tmp_path / f"{name}-source", random_tensors()), **settings)
        call("import", source, "--out", tmp_path / f"{name}-model").expect(0)
        call("export", tmp_path / f"{name}-model", "--out", tmp_path / name).expect(0)
    environment = os.environ | ({"PYTHONPATH": os.environ["TRANSFORMERS4"]} if version == 4 else {})
    command = [sys.executable, "-P", "-c", SCRIPT, *(tmp_path / name for name in SOURCES)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [expected for _, expected in SOURCES.values()]


@pytest.mark.parametrize(("kind", "family"), [("Qwen2Tokenizer", "qwen2"), ("GPT2Tokenizer", "llama")])
def test_a_model_with_biases_splits_text_as_it_was_trained(tmp_path, kind, family):
    from transformers import AutoTokenizer

    text, tensors = "It's 2048 cafe\u0301s.\n\n", random_tensors(np.float32)
    tensors |= {
        n.replace("weight", "bias"): t[:, 0].copy() for n, t in tensors.items() if "attn" in n and "o_proj" not in n
    }
    tensors |= {name: np.zeros((300, 16), np.float32) for name in ("lm_head.weight", "model.embed_tokens.weight")}
    source = write_model(tmp_path / "source", tensors, model_type="qwen2", architectures=None, vocab_size=300)
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([text] * 3, 300, special_tokens=["<s>", "</s>"], show_progress=False)
    trained.save_model(str(source))
    (source / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": kind, "add_bos_token": True}))
    call("import", source, "--out", tmp_path / "model").expect(0)
    call("export", tmp_path / "model", "--out", out := tmp_path / "export").expect(0)
    ours, theirs = load_tokenizer(tmp_path / "model"), AutoTokenizer.from_pretrained(out)
    assert json.loads((out / "config.json").read_text())["model_type"] == family
    assert (theirs(text).input_ids, len(theirs)) == ([0, *ours.encode(text)], ours.vocab_size)
