"""What the data pipeline promises, seen through `train`."""

import functools
import itertools
import math
import shutil

import pytest
import yaml

from longstride.data.base.errors import InputError
from longstride.data.corpus import catalog, opening
from longstride.data.corpus.reader import RowReader
from longstride.trainer.config.loader import load_config
from longstride.trainer.run.recipe import open_run_data, with_corpus_checked
from longstride.trainer.run.schedule import TrainingSchedule
from support import shards
from support.commands import call
from support.runs import TINY, assert_same_run, metrics, steps
from support.samples import SAMPLES, write_sample
from support.shards import documents, write_source


def train(folder, sources, *more, vocab_size=shards.VOCAB, **data):
    values = TINY | {
        "run": {"dir": str(folder / "run")},
        "model": TINY["model"] | {"vocab_size": vocab_size, "dim": 16},
        "data": {"seq_len": 32, "sources": sources, **data},
        "train": {"batch_size": 8, "length": "6 steps"},
    }
    (folder / "run.yaml").write_text(yaml.safe_dump(values))
    return call("train", folder / "run.yaml", *more)


def shown_targets(config, step):
    rows = call("data", "show", config, "--step", step, "--json").expect(0).json["rows"]
    return sum(sum(row["loss_mask"]) for row in rows)


@pytest.mark.usefixtures("one_device")
def test_every_format_that_other_tools_wrote_trains(tmp_path):
    # The samples come from different tokenizers, which one run would refuse unless it is told otherwise.
    sources = {name: write_sample(tmp_path, name)[0] | {"tokenizer": "bytes"} for name in SAMPLES}
    train(tmp_path, sources, vocab_size=150_001, seq_len=8).expect(0)
    plan = call("data", "plan", tmp_path / "run.yaml", "--json").expect(0).json
    assert {name: source["tokens_drawn"] for name, source in plan["sources"].items()} == dict.fromkeys(sources, 48)
    assert [math.isfinite(record["loss"]) for record in metrics(tmp_path / "run")] == [True] * 6


@pytest.mark.usefixtures("one_device")
def test_a_moved_corpus_resumes_through_the_cache_and_show_tells_what_was_trained_on(tmp_path):
    sources = {name: write_source(tmp_path / name, documents(300, seed, longest=9)) for seed, name in enumerate("ab")}
    train(tmp_path, sources, "--stop-at", 3).expect(0)
    shutil.move(tmp_path / "b", tmp_path / "moved")
    sources["b"] = {"path": str(tmp_path / "moved"), "weight": 3}
    assert "weight of b: 1 -> 3" in train(tmp_path, sources).expect(2).err
    train(tmp_path, sources, "--accept-changes", cache={"dir": str(tmp_path / "cache")}).expect(0)

    shown = [shown_targets(tmp_path / "run.yaml", step) for step in range(1, 7)]
    assert [record["step_targets"] for record in metrics(tmp_path / "run")] == shown
    plan = call("data", "plan", tmp_path / "run.yaml", "--json").expect(0).json
    assert [phase["sources"]["b"]["share"] for phase in plan["phases"]] == [0.5, 0.75]
    assert len(list(tmp_path.glob("cache/*/*.rows"))) == 3


@pytest.mark.usefixtures("one_device")
def test_a_large_shard_that_is_edited_between_jobs_is_refused_and_resumes_once_it_is_put_back(tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "SMALL_SOURCE_BYTES", 0)
    sources = {"a": write_source(tmp_path / "corpus", documents(300))}
    train(tmp_path, sources, "--stop-at", 3).expect(0)
    shard = tmp_path / "corpus/00000.bin"
    original = shard.read_bytes()
    shard.write_bytes(original[:1000] + bytes([original[1000] ^ 1]) + original[1001:])
    assert "00000.bin changed" in train(tmp_path, sources).expect(2).err
    shard.write_bytes(original)
    train(tmp_path, sources).expect(0)


@pytest.mark.parametrize("fault", ["looks held out", "loss masks in", "usual separator", "right id", "too narrow"])
def test_a_run_does_not_add_a_doubtful_source_unasked_but_goes_on_with_one(tmp_path, monkeypatch, fault):
    folder, docs = tmp_path / "input_ids", [[50256, *document] for document in documents(40)]
    source = write_source(folder, docs, "llmc" if fault == "usual separator" else "raw")
    if fault == "looks held out":
        shards.write_raw(folder / "val", docs)
    elif fault == "loss masks in":
        (tmp_path / "label_mask").mkdir()
    elif fault == "right id":
        monkeypatch.setattr(catalog, "SEPARATOR_SEARCH", 100)
        source["eos_id"] = 5000
    vocab_size = 128_256 if fault == "too narrow" else 50_257
    config = load_config(shards.config_file(tmp_path, {"a": source}, vocab_size=vocab_size))
    opened, recipe, _ = open_run_data(config)
    check = functools.partial(with_corpus_checked, TrainingSchedule(config, recipe), opened)
    with pytest.raises(InputError, match=f"(?s){fault}.*--accept-changes"):
        check(None, 0, accept_changes=False)
    assert check(check(None, 0, accept_changes=True).recipe, 5, accept_changes=False).recipe == recipe


def test_a_limit_on_epochs_fails_before_the_first_step(tmp_path):
    sources = {"small": write_source(tmp_path / "small", documents(20))}
    assert "max_epochs is 1" in train(tmp_path, sources, max_epochs=1).expect(2).err
    assert not metrics(tmp_path / "run")


@pytest.mark.usefixtures("one_device")
def test_an_empty_mount_point_is_bad_input_in_a_new_run_and_a_fault_once_the_run_has_read_it(tmp_path):
    sources = {"a": write_source(tmp_path / "away", documents(300)) | {"path": str(tmp_path / "mount")}}
    (tmp_path / "mount").mkdir()
    assert "holds no token files" in train(tmp_path, sources).expect(2).err
    (tmp_path / "away").replace(tmp_path / "mount")
    train(tmp_path, sources, "--stop-at", 1).expect(0)
    (tmp_path / "mount").rename(tmp_path / "away")
    (tmp_path / "mount").mkdir()
    assert "Is a mount missing?" in train(tmp_path, sources).expect(70).err


@pytest.mark.usefixtures("one_device")
def test_no_step_stays_that_read_a_shard_after_it_was_rewritten(tmp_path, monkeypatch):
    sources = {"a": write_source(tmp_path / "corpus", documents(300))}
    shard, control, read = tmp_path / "corpus/00000.bin", tmp_path / "control", RowReader.read
    control.mkdir()
    train(control, sources).expect(0)
    original, batches = shard.read_bytes(), itertools.count(1)

    def rewriting(*arguments, **keywords):
        if next(batches) == 6:
            shard.write_bytes(original[100:] + original[:100])
        return read(*arguments, **keywords)

    monkeypatch.setattr(RowReader, "read", rewriting)
    assert "00000.bin has changed under the job" in train(tmp_path, sources).expect(2).err
    assert steps(tmp_path / "run") == [len(metrics(tmp_path / "run"))]
    shard.write_bytes(original)
    train(tmp_path, sources).expect(0)
    assert_same_run(tmp_path / "run", control / "run")
