"""A callback logs metrics and stops the run, at a step that no save, kill or number of processes changes."""

import shutil
from pathlib import Path

import pytest

from longstride.data.base.extensions import REGISTERED
from longstride.trainer.api import Start, load_config, read_metrics, train
from longstride.trainer.callbacks.requests import STOP_DELAY, CallbackRequests, Hook
from longstride.trainer.extensions import InputError
from longstride.trainer.loop import LAG
from longstride.trainer.metrics.sinks import curves
from support.commands import call
from support.runs import Ranks, events, metrics, steps, tiny_config

pytestmark = pytest.mark.usefixtures("one_device")
STOPPER = """
import os
from longstride.trainer.extensions import Callback, register

class Stopper(Callback):
    def __init__(self, context, at):
        self.context, self.at = context, at

    def before_step(self, step, state):
        if str(step) == os.environ.get("CRASH_BEFORE"):
            raise RuntimeError("a crash")
        self.context.log_metric("before", step)

    def after_step(self, finished):
        self.context.log_metric("doubled", 2 * finished.metrics.loss)
        if finished.step == self.at:
            self.context.stop("that is enough")

register("callback", "stopper", Stopper)
"""


@pytest.fixture
def stopper(tmp_path, monkeypatch):
    monkeypatch.setitem(REGISTERED, "callback", {})
    (tmp_path / "stopper.py").write_text(STOPPER)
    return tiny_config(tmp_path), f"extensions={{modules: [{tmp_path}/stopper.py], callbacks: {{stopper: {{at: 2}}}}}}"


def test_a_stop_is_saved_and_holds_until_the_callbacks_options_change(stopper, tmp_path):
    run = tmp_path / "run"
    for _ in range(2):
        assert "by the callback stopper: that is enough" in call("train", *stopper).expect(0).out
        assert steps(run) == [7] and len(metrics(run)) == 7
    assert [(event["outcome"], event["stopped_by"]) for event in events(run, "stop")] == 2 * [
        ("stopped", "stopper: that is enough")
    ]
    for record in metrics(run):
        assert record["extra"] == {"before": record["step"], "doubled": 2 * record["loss"]}
        assert curves("train", record)["train/extra/before"] == record["step"]

    call("train", *stopper, f"run.dir={tmp_path}/branch", "--from", run, "--stop-at", 8).expect(0)
    assert [record["step"] for record in metrics(tmp_path / "branch")] == [8]
    call("train", *stopper, "extensions.callbacks.stopper.at=8").expect(0)
    assert len(metrics(run)) == 13


@pytest.mark.parametrize("every", [1, 4])
def test_saves_and_a_crash_after_the_request_do_not_move_the_stop(stopper, tmp_path, monkeypatch, every):
    config = load_config(stopper[0], [stopper[1], f"checkpoint.every={every} steps"])
    monkeypatch.setenv("CRASH_BEFORE", "7")
    with pytest.raises(RuntimeError, match="a crash"):
        train(config)
    monkeypatch.delenv("CRASH_BEFORE")
    outcome = train(config)
    assert events(tmp_path / "run", "start")[-1]["step"] > 2  # So the callback is not asked again.
    assert (outcome.ending, outcome.step, outcome.stopped_by) == ("stopped", 7, "stopper: that is enough")


def test_with_replays_a_stop_takes_one_more_step_and_only_once(stopper):
    config = load_config(stopper[0], [stopper[1], "divergence.replay_every=5"])
    assert [train(config).step for _ in range(2)] == [8, 8]


@pytest.mark.slow
def test_two_processes_stop_at_the_same_step_as_one_whether_or_not_they_save_on_the_way(stopper, tmp_path):
    for at, every in ((2, "never"), (2, "never"), (8, "1 step")):
        settings = (f"extensions.callbacks.stopper.at={at}", f"checkpoint.every={every}")
        Ranks(2, "train", *stopper, *settings, logs=tmp_path).expect(0)
        assert steps(tmp_path / "run")[-1] == len(metrics(tmp_path / "run")) == at + STOP_DELAY


def test_the_example_stops_at_the_step_that_it_evaluated_and_again_after_a_restart(tmp_path, monkeypatch):
    monkeypatch.setitem(REGISTERED, "callback", {})
    example = shutil.copy(Path(__file__).parents[2] / "examples/early_stop.py", tmp_path)
    overrides = {
        "extensions": {"modules": [example], "callbacks": {"early_stop": {"patience": 2, "min_gain": 9}}},
        "eval": {"every": "2 steps", "max_tokens": 256, "sets": {"code": {"path": "builtin:code-validation"}}},
        "checkpoint.every": "2 steps",  # So step 6 is saved before the evaluation that stops the run.
    }
    config = load_config(tiny_config(tmp_path), overrides)
    assert train(config, Start(stop_at=4)).stopped_by is None
    for _ in range(2):
        outcome = train(config)
        assert (outcome.ending, outcome.step, outcome.evaluation["step"]) == ("stopped", 6, 6)
        assert outcome.stopped_by == "early_stop: the validation loss has not fallen in 2 evaluations"
    logged = [record["extra"] for record in read_metrics(tmp_path / "run", "eval")]
    assert logged == [{"evaluations_since_best": count} for count in range(3)]


def test_a_stop_waits_no_longer_than_its_request_needs_to_reach_every_process():
    assert STOP_DELAY == 2 * LAG + 1


def test_a_request_from_the_wrong_hook_and_a_metric_that_is_no_number_are_refused():
    with pytest.raises(InputError, match=r"context\.stop only in before_step, after_step or after_evaluation"):
        CallbackRequests().add_stop("late")
    for name, value in (("losses", [1, 2]), ("note", "fine"), (3, 1.0)):
        with pytest.raises(InputError, match=f"The callback mine cannot log {name!r} as one number"):
            CallbackRequests(Hook("mine", "train", 1)).add_metric(name, value)
