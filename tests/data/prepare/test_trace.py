"""Tracing agrees, in both directions, with the batches that the loader really gives."""

import shutil
from collections import defaultdict

import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml

from longstride.data.base import durable
from longstride.data.corpus.manifest import write_corpus
from longstride.data.pipeline import Loader
from longstride.data.prepare import tables
from longstride.data.sampling.recipe import continue_recipe
from longstride.trainer.config.loader import dump_config, load_config
from longstride.trainer.run.recipe import RECIPE_FILE, open_run_data, with_corpus_checked
from longstride.trainer.run.schedule import TrainingSchedule
from support.commands import call
from support.texts import prepare_records, prose, rows_of

STEPS = 14
TEXTS = {f"{name}{n}": prose(f"{name}{n}", 2 + n % 9) for name in "ab" for n in range(16)} | {"b16": prose("a3", 5)}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """Two sources of several shards and row groups, read for over an epoch, with a change of shape on the way."""
    folder = tmp_path_factory.mktemp("trace")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tables, "_GROUP_ROWS", 2)
        for name in "ab":
            records = [{"id": key, "url": f"u/{key}", "text": text} for key, text in TEXTS.items() if key[0] == name]
            records += [{"id": f"{name}-copy", "text": records[0]["text"]}, {"id": f"{name}-empty", "text": ""}]
            held_out = ["--validation", 0.1] if name == "b" else []
            prepare_records(folder / name, records, "shards.size=200 B", "dedup.near=off", *held_out)
    sources = {name: {"path": str(folder / name / "out/train"), "weight": 1} for name in "ab"}
    phase = {"after": "6 steps", "seq_len": 48, "batch_size": 2}
    settings = {
        "run": {"dir": str(folder / "run")},
        "model": {"vocab_size": 257},
        "data": {"seq_len": 32, "sources": sources, "phases": [phase]},
        "train": {"batch_size": 4, "length": f"{STEPS} steps"},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))
    return folder / "config.yaml"


def trace(*arguments):
    return call("data", "trace", *arguments, "--json").expect(0).json


def traced_tokens(row):
    """What a row must hold if it is the stretch of those documents that tracing says."""
    ids = [token for document in row["documents"] for token in [*TEXTS[document["id"]].encode(), 256]]
    skipped = row["offset"] - row["documents"][0]["offset"]
    return ids[skipped : skipped + row["documents"][-1]["positions"][1]]


def test_both_directions_match_the_loader(config):
    settings = load_config(config)
    catalog, recipe, _ = open_run_data(settings)
    loader = Loader(recipe, catalog, settings.data, vocab_size=257, last_step=STEPS)
    reads, shards_crossed = defaultdict(list), 0
    for step in range(1, STEPS + 1):
        batch, rows = next(loader).batch, trace(config, "--step", step)["rows"]
        windows = np.concatenate([batch.tokens, batch.labels[:, -1:]], axis=1).tolist()
        assert [traced_tokens(row) for row in rows] == windows
        for row, window in zip(rows, windows, strict=True):
            assert all(window[document["positions"][1] - 1] == 256 for document in row["documents"][:-1])
            shards_crossed += len({document["shard"] for document in row["documents"]}) > 1
            for document in row["documents"]:
                reads[document["id"]].append({"step": step, "row": row["row"]})
    loader.close()
    assert shards_crossed and len(reads) > 25
    for name in list(reads)[::2]:
        (found,) = (found for found in trace(config, "--document", name)["documents"] if found["id"] == name)
        assert found["reads"] == reads[name]


def test_a_document_is_found_by_url_or_hash_and_under_other_ids(config):
    by_id = trace(config, "--document", "a3")
    assert [(document["data_source"], document["id"]) for document in by_id["documents"]] == [("a", "a3"), ("b", "b16")]
    sha256 = by_id["documents"][0]["sha256"]
    assert all(trace(config, "--document", name) == by_id for name in ("u/a3", sha256, sha256[:12].upper()))
    assert trace(config, "--document", "a3", "--until", 5)["steps"] == [step for step in by_id["steps"] if step <= 5]


def test_what_was_left_out_says_why_and_a_dropped_copy_leads_to_its_original(config):
    copy = trace(config, "--document", "a-copy")
    assert copy["left_out"][0]["reason"] == "exact_duplicate"
    assert copy["steps"] == trace(config, "--document", "a0")["steps"] != []
    held_out = trace(config, "--document", rows_of(config.parent / "b/out/validation")[0]["id"])
    assert (held_out["left_out"][0]["reason"], held_out["steps"]) == ("validation", [])
    assert "was dropped: empty" in call("data", "trace", config, "--document", "a-empty").expect(0).out


def test_a_far_step_costs_no_replay_and_reads_as_text(config):
    far = (config, f"train.length={10**12} steps", "--step", 10**12, "--row", 1)
    (row,) = trace(*far)["rows"]
    assert row["row"] == 1 and row["epoch"] > 10**10
    assert row["documents"][0]["sha256"][:16] in call("data", "trace", *far).expect(0).out
    assert "u/a5" in call("data", "trace", config, "--document", "a5").expect(0).out


def test_a_run_folder_answers_by_its_own_history_and_corpus(config, tmp_path):
    settings = load_config(config)
    (tmp_path / "config.yaml").write_text(dump_config(settings))
    jumped = open_run_data(settings).recipe.skipping(1, 2)
    durable.write_json(tmp_path / RECIPE_FILE, {"step": 4, "recipe": jumped.to_json()})
    assert trace(tmp_path, "--step", 2)["rows"] == trace(config, "--step", 4)["rows"]
    swapped = f"data.sources.a.path={config.parent}/b/out/train"
    assert "not the corpus" in call("data", "trace", tmp_path, swapped, "--step", 2).expect(2).err


def test_a_source_without_provenance_gives_its_shard_and_offset(config, tmp_path):
    plain = f"data.sources.a.path={write_corpus(tmp_path / 'plain', [prose(0, 200)], tokenizer='bytes')}"
    rows = trace(config, plain, "--step", 1)["rows"]
    assert {(row["source"], row["documents"] is None) for row in rows} == {("a", True), ("b", False)}
    assert trace(config, plain, "--document", "b-copy")["untraceable"] == ["a"]
    assert "no provenance: 00000.bin" in call("data", "trace", config, plain, "--step", 1).expect(0).out


def test_bad_questions_and_bad_tables_are_refused(config, tmp_path):
    for arguments, message in [
        ([], "either --step"),
        (["--document", "a1", "--row", 0], "either --step"),
        (["--step", STEPS + 1], "ends at step 14"),
        (["--step", 7, "--row", 2], "rows 0 to 1"),
        (["--document", "nobody"], "No document"),
    ]:
        assert message in call("data", "trace", config, *arguments).expect(2).err
    copy = shutil.copytree(config.parent / "a/out/train", tmp_path / "copy")
    path, question = copy / "00000.provenance.parquet", (config, f"data.sources.a.path={copy}", "--document", "a1")
    table = pq.read_table(path)
    pq.write_table(table[1:], path)
    assert "but its shard has" in call("data", "trace", *question).expect(2).err
    pq.write_table(table.replace_schema_metadata({"longstride.provenance.version": "2"}), path)
    assert "provenance format 2" in call("data", "trace", *question).expect(2).err
    path.write_bytes(b"PAR1")
    assert "cannot be read" in call("data", "trace", *question).expect(2).err


@pytest.fixture
def replaced(config, tmp_path):
    """A run that read a copy of source a for 6 steps, and then only b. Also the steps that read a document of a."""
    copy = shutil.copytree(config.parent / "a/out/train", tmp_path / "a")
    before = load_config(config, [f"data.sources.a.path={copy}"])
    after = before.model_copy(
        update={"data": before.data.model_copy(update={"sources": {"b": before.data.sources["b"]}})}
    )
    catalog, recipe, _ = open_run_data(before)
    recipe = with_corpus_checked(TrainingSchedule(before, recipe), catalog, None, 0, accept_changes=False).recipe
    recipe = continue_recipe(recipe, open_run_data(after).recipe, 6, accept_changes=True)
    (tmp_path / "config.yaml").write_text(dump_config(after))
    durable.write_json(tmp_path / RECIPE_FILE, {"step": 6, "recipe": recipe.to_json()})
    steps = trace(config, "--document", "a5", "--until", 6)["steps"]
    assert steps
    return tmp_path, steps


def test_a_replaced_source_is_traced_even_when_its_tokens_have_been_deleted(config, replaced):
    run, steps = replaced
    for shard in (run / "a").glob("*.bin"):
        shard.unlink()
    assert trace(run, "--document", "a5")["steps"] == steps
    assert trace(run, "--step", 2) == trace(config, "--step", 2)


@pytest.mark.parametrize("overwritten", [False, True])
def test_a_replaced_source_that_is_lost_gives_no_answer_until_it_is_named(config, replaced, overwritten):
    run, steps = replaced
    (run / "a").rename(run / "moved")
    if overwritten:
        shutil.copytree(config.parent / "b/out/train", run / "a")
    for question in (("--document", "a5"), ("--document", "b16"), ("--step", 2)):
        assert "data.sources.a.path=PATH" in call("data", "trace", run, *question).expect(2).err
    assert trace(run, f"data.sources.a.path={run / 'moved'}", "--document", "a5")["steps"] == steps
    assert trace(run, "--step", 7)["rows"]
