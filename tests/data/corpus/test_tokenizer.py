import json
import subprocess
import sys

import pytest

from longstride.data.base.errors import InputError
from longstride.data.corpus.tokenizer import load_tokenizer
from support.commands import child_environment

TEXT = "naïve café, 中文 and code: x = 1\n"


@pytest.fixture
def folder(tmp_path):
    from tokenizers import ByteLevelBPETokenizer

    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TEXT] * 3, 280, special_tokens=["<s>", "</s>", "<stop>"], show_progress=False)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


def test_a_new_process_finds_a_tokenizer_of_the_hub_in_its_cache(folder, tmp_path):
    """Only a new process shows whether the hub's lazily imported modules are there."""
    model, commit = tmp_path / "hub/models--owner--name", "0" * 40
    (model / "refs").mkdir(parents=True)
    (model / "refs/main").write_text(commit)
    (model / "snapshots" / commit).mkdir(parents=True)
    (folder / "tokenizer.json").rename(model / "snapshots" / commit / "tokenizer.json")
    script = "from longstride.data.corpus.tokenizer import load_tokenizer; load_tokenizer('owner/name')"
    env = child_environment(HF_HUB_OFFLINE=1, HF_HUB_CACHE=tmp_path / "hub")
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_text_round_trips_and_byte_lengths_add_up(folder):
    for tokenizer in map(load_tokenizer, ("bytes", folder, folder / "tokenizer.json")):
        ids = tokenizer.encode(TEXT)
        assert tokenizer.decode(ids) == TEXT
        assert tokenizer.byte_lengths()[[*ids, tokenizer.eos_id]].sum() == len(TEXT.encode())


def test_the_tokenizers_own_settings_name_its_separator(folder):
    assert (load_tokenizer(folder).bos_id, load_tokenizer(folder).eos_id) == (0, 1)
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "<stop>"}}))
    assert load_tokenizer(folder).eos_id == 2


def test_identity_ignores_how_the_file_is_laid_out(folder):
    path, before = folder / "tokenizer.json", load_tokenizer(folder).identity
    path.write_text(json.dumps(json.loads(path.read_text()), indent=7))
    assert load_tokenizer(folder).identity == before


def test_what_is_not_a_tokenizer_is_refused(tmp_path):
    with pytest.raises(InputError, match="cannot be read"):
        load_tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(InputError, match="is not a Hugging Face tokenizer"):
        load_tokenizer(tmp_path)
