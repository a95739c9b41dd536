"""A takedown in a real run: exclusion, redaction, and what the run can still prove."""

import shutil

import pytest

from longstride.trainer.run.recipe import read_recipe
from support import faults
from support.commands import COMMAND, call
from support.guides import DOCS
from support.runs import Ranks, assert_same_run, events, tiny_config, trajectory
from support.texts import files_with, prepare_records, prose

SECRET = "Jane Doe lives at 12 Elm Street. " * 3


class Takedown:
    """An epoch of the corpus is about four steps, and the secret is read in each."""

    def __init__(self, folder):
        records = [{"id": f"d{n}", "text": prose(n, 12)} for n in range(12)] + [{"id": "jane", "text": SECRET}]
        prepare_records(folder, records, "shards.size=300 B", "dedup.near=off")
        (folder / "list.txt").write_text("jane\n")
        self.folder, self.exclude = folder, f"data.sources.web.exclude={folder}/list.txt"

    def train(self, name, *more, corpus="out"):
        source, cache = f"{{web: {{path: {self.folder / corpus}/train}}}}", self.folder / f"cache-{name}"
        settings = [f"data.sources={source}", f"data.cache.dir={cache}", "checkpoint.every=4 steps"]
        return ["train", tiny_config(self.folder, name), *settings, "train.length=16 steps", "checkpoint.keep=9", *more]

    def redact(self):
        folder = self.folder
        call("data", "redact", folder / "out", "--documents", folder / "list.txt", "--out", folder / "new").expect(0)
        shutil.rmtree(folder / "out")

    def holders(self, *folders):
        return [name for folder in folders for name in files_with(self.folder / folder, "Elm Street")]

    def trace(self, name):
        return call("data", "trace", self.folder / name, "--document", "jane", "--json").expect(0).json


@pytest.mark.slow
@pytest.mark.usefixtures("one_device")
def test_a_run_goes_on_through_a_takedown_and_says_what_it_can_prove(tmp_path):
    down, run = Takedown(tmp_path), tmp_path / "run"
    for name in ("control", "run"):
        call(*down.train(name, "--stop-at", 4)).expect(0)
    every_read = down.trace("run")["steps"]
    call(*down.train("control", down.exclude)).expect(0)
    assert "From step 5 on" in call(*down.train("run", down.exclude, "--stop-at", 8)).expect(0).err
    call("replay", run, "--steps", "2:8").expect(0)
    assert down.holders("out") and down.holders("cache-run")

    down.redact()
    call(*down.train("run", down.exclude, corpus="new")).expect(0)
    assert_same_run(run, tmp_path / "control")
    assert down.holders("new", "cache-run", "run") == [] and not events(run, "config_changed")
    traced, early = down.trace("run"), [step for step in every_read if step <= 4]
    assert (traced["steps"], traced["documents"][0]["excluded_from"]) == (early, 5) and early != every_read
    rows = call("data", "trace", run, "--step", every_read[-1], "--json").expect(0).json["rows"]
    assert {doc["id"][:9] for row in rows for doc in row["documents"] if doc["excluded"]} == {"redacted:"}
    said = call("replay", run, "--steps", "1:12").expect(2).err
    assert f"Steps {early[0]}:4 can no longer be proven" in said
    assert said.endswith("5:12.\n")
    assert call("replay", run, "--steps", "5:16", "--json").expect(0).json["identical"]


@pytest.mark.slow
@pytest.mark.usefixtures("one_device")
def test_a_rewind_and_a_stage_keep_a_document_out_though_no_list_names_it(tmp_path):
    down = Takedown(tmp_path)
    call(*down.train("run", "--stop-at", 8)).expect(0)
    call(*down.train("control", down.exclude, "--from", f"{tmp_path}/run@4", "--stop-at", 12)).expect(0)
    call(*down.train("run", down.exclude, "--stop-at", 12)).expect(0)
    assert (
        "no longer listed under exclude, and stay out" in call(*down.train("run", "--rewind", 4, "--stop-at", 12)).err
    )
    assert trajectory(tmp_path / "run")[4:] == trajectory(tmp_path / "control")
    call("replay", tmp_path / "run", "--steps", "1:12").expect(0)

    stage = down.train("stage", "--from", tmp_path / "run", "--new-stage", "train.length=4 steps")
    [since] = call("data", "plan", *stage[1:], "--json").expect(0).json["excluded"]["web"]["since"]
    assert since == {"first_step": 5, "documents": 1, "tokens": len(SECRET) + 1}
    call(*stage).expect(0)
    assert max(down.trace("stage")["steps"]) <= 4
    assert [step for step, _ in read_recipe(tmp_path / "stage")[1].stocks["web"].excluded.since] == [5]


@pytest.mark.chaos
def test_two_processes_that_are_killed_between_exclusion_and_redaction(tmp_path, monkeypatch):
    down = Takedown(tmp_path)

    def job(name, *more, command=COMMAND, **where):
        local = [f"checkpoint.local.dir={tmp_path}/local-{name}", "checkpoint.local.every=1 step"]
        return Ranks(2, *down.train(name, *local, *more, **where), logs=tmp_path, command=command)

    for name in ("control", "run"):
        job(name, "--stop-at", 4).expect(0)
    job("control", down.exclude).expect(0)
    monkeypatch.setenv("TEST_FAULTS", str(tmp_path / "faults"))
    monkeypatch.setenv("PYTHONPATH", f"{DOCS.parent}:{DOCS.parent}/tests")
    faults.plant(tmp_path / "faults", "kill", phase="step", step=10)
    with job("run", down.exclude, command=[COMMAND[0], "-m", "support.faults"]) as killed:
        assert killed.processes[0].wait(timeout=300) == -9
    assert down.holders("cache-run")
    down.redact()
    job("run", down.exclude, corpus="new").expect(0)
    assert_same_run(tmp_path / "run", tmp_path / "control")
    assert down.holders("new", "cache-run", "local-run", "run") == []
