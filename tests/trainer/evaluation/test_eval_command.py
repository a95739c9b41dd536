import shutil

import pytest

from support.commands import call
from support.evaluated import EVALUATING, SHORT
from support.runs import assert_same_run, records, snapshot, tiny_config


def test_evaluation_leaves_the_trajectory_alone(evaluated_run, tmp_path):
    call("train", tiny_config(tmp_path), *SHORT).expect(0)
    assert_same_run(evaluated_run, tmp_path / "run")


def test_a_run_is_evaluated_once_at_each_due_step_and_at_its_end(evaluated_run):
    results = records(evaluated_run / "eval.jsonl")
    assert [(result["step"], result["not_comparable"]) for result in results] == [(5, []), (10, []), (12, [])]
    assert results[-1]["loss"] < results[0]["loss"]


@pytest.mark.slow
def test_the_command_repeats_the_runs_figures_on_any_number_of_hosts(evaluated_run, tmp_path, monkeypatch):
    before, during = snapshot(evaluated_run), records(evaluated_run / "eval.jsonl")[-1]
    monkeypatch.chdir(tmp_path)
    alone = call("eval", evaluated_run, "--json").expect(0).json
    hosts = ("--processes", 2, "--devices-per-process", 1)
    together = call("eval", evaluated_run, "eval.batch_size=6", *hosts, "--json").expect(0).json
    for result in (alone, together):
        assert (result["step"], result["tokens"], result["not_comparable"]) == (12, during["tokens"], [])
        for name, expected in during["sets"].items():
            assert result["sets"][name]["targets"] == expected["targets"]
            assert result["sets"][name]["bits_per_byte"] == pytest.approx(expected["bits_per_byte"], rel=1e-6)
    assert snapshot(evaluated_run) == before and not any(tmp_path.iterdir())


def test_other_packing_is_flagged(evaluated_run):
    shown = call("eval", f"{evaluated_run}@8", "data.packing=stream").expect(0).out
    assert "step 8" in shown
    assert "Not comparable with the run's own results: prose: the mask differs (attention true, then false" in shown


def test_a_run_that_changes_its_sets_says_so(evaluated_run, tmp_path):
    shutil.copytree(evaluated_run, tmp_path / "run")
    result = call("train", tiny_config(tmp_path), *EVALUATING, "eval.max_tokens=500", "--rewind", 8).expect(0)
    assert "Not comparable with the run's earlier results: code: the split differs" in result.err
    flags = [(r["step"], len(r["not_comparable"])) for r in records(tmp_path / "run" / "eval.jsonl")]
    assert flags == [(5, 0), (10, 2), (12, 0)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "seen=builtin:code"], "seen is not held out"),
        (["--set", "web"], "NAME=PATH"),
        (["--set", "web=no/such/folder"], "no/such/folder"),
        (["eval.sets={}"], "names no validation set"),
        (["optimizer.lr=1"], "optimizer does not affect"),
        (["eval.batch_size=3"], "eval.batch_size (3) is not a multiple"),
        (["model.layers=2"], "does not fit this model"),
        (["--against", "no/such/file"], "no such file"),
    ],
)
def test_bad_requests_are_refused(evaluated_run, arguments, message):
    assert message in call("eval", evaluated_run, *arguments).expect(2).err
