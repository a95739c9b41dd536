import json
import socket

import jax.numpy as jnp
import pytest

from longstride.tools.launch.status import read_status
from longstride.trainer.checkpoint.manager import Checkpointer
from longstride.trainer.metrics.events import append_record
from support.commands import call


@pytest.fixture
def run(tmp_path):
    """A job that has done 30 of 100 steps of 1,000 tokens, at 500 tokens a second, and was last heard at time 1,000."""
    events = [
        {"event": "start", "time": 900, "step": 0, "total_steps": 100, "total_tokens": 100_000},
        {"event": "archived", "time": 940, "step": 10},
        {"event": "archived", "time": 950, "step": 40},
        {"event": "rewound", "time": 960, "step": 20},
    ]
    for event in events:
        append_record(tmp_path / "events.jsonl", event)
    for step, rate in [(28, 5), (29, 500), (30, 500)]:
        record = {"step": step, "tokens": 1000 * step, "loss": 2.5, "tokens_per_second": rate, "mfu": rate / 1250}
        append_record(tmp_path / "metrics.jsonl", record)
    stretch = {"version": 1, "since": 900, "until": 1000, "from_step": 0, "step": 30, "alive": 1000, "phase": "save"}
    (tmp_path / "activity.json").write_text(json.dumps(stretch | {"seconds": {"step": 60, "compile": 40}}))
    return tmp_path


def test_a_live_run(run):
    report = read_status(run, now=1001)
    assert (report["state"], report["phase"], report["step"], report["loss"]) == ("running", "save", 30, 2.5)
    assert (report["goodput"], report["mfu"], report["expected_finish"]) == (0.6, 0.4, 1001 + 140)
    assert report["last_archived"] == {"step": 10, "age_seconds": 61}


def test_a_run_that_fell_silent_is_down_and_has_no_finish(run):
    report = read_status(run, now=2000)
    assert (report["state"], report["silent_seconds"], report["expected_finish"]) == ("down", 1000, None)


@pytest.mark.parametrize(("code", "state"), [(0, "stopped"), (75, "preempted"), (2, "error")])
def test_a_launch_that_ends_before_training_is_over_until_the_next(run, code, state):
    append_record(run / "events.jsonl", {"event": "launch", "time": 1100})
    append_record(run / "events.jsonl", {"event": "launch_ended", "time": 1101, "exit": code})
    assert read_status(run, now=1102)["state"] == state
    append_record(run / "events.jsonl", {"event": "launch", "time": 1103})
    assert read_status(run, now=1104)["state"] == "starting"


def test_the_command_shows_the_newest_verified_step_and_the_ledger(run):
    with Checkpointer(run) as checkpointer:
        checkpointer.save(20, {"weights": jnp.ones(4)})
    assert call("status", run, "--json").expect(0).json["last_verified"]["step"] == 20
    lines = [" ".join(line.split()) for line in call("status", run).expect(0).out.splitlines()]
    assert {"step 30 of 100", "MFU 40.0%", "useful steps 60.0 s 60.0%", "wall time 100.0 s 100.0%"} <= set(lines)


def test_what_is_not_a_run_is_refused(tmp_path):
    assert "no such run folder" in call("status", tmp_path / "typo").expect(2).err
    assert "not a run folder" in call("status", tmp_path).expect(2).err


def test_a_crash_with_no_supervisor_counts_at_once_and_only_once(run):
    def failures(now):
        report = read_status(run, now)
        return report["state"], report["ledger"]["failures"], (report["last_failure"] or {}).get("cause", "")[:13]

    assert [failures(1001), failures(2000)] == [("running", 0, ""), ("down", 1, "The job ended")]
    (run / ".claim").write_text(f"process 1 on {socket.gethostname()}\n")  # As a kill leaves it: named, and not locked.
    assert failures(1001) == ("down", 1, "The job ended")
    append_record(run / "events.jsonl", {"event": "start", "time": 3000, "step": 30})
    append_record(run / "events.jsonl", {"event": "stop", "time": 3001, "step": 30, "outcome": "error", "cause": "No."})
    assert failures(3002) == ("error", 2, "No.")
    append_record(run / "events.jsonl", {"event": "attempt_failed", "time": 3002, "cause": "Rank 1."})
    assert failures(4000) == ("down", 2, "Rank 1.")
