"""Every tracker ends with the true history, whatever it missed on the way. A job here is its sinks and no model."""

import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from longstride.trainer.config import Config
from longstride.trainer.metrics.sinks import SinkContext, Sinks
from support.commands import call
from support.runs import metrics, tiny_config, wait_until
from support.tracked import mlflow_curve, tensorboard_curve, wandb_curve, wandb_starts


@pytest.fixture(autouse=True)
def _wandb_stays_here(tmp_path, monkeypatch):
    for name in ("CONFIG", "DATA", "CACHE"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    yield
    sys.modules["wandb"].teardown() if "wandb" in sys.modules else None


def trackers(run):
    return {"tensorboard": True, "wandb": {"project": "p", "mode": "offline"}, "mlflow": {"uri": f"{run}/store"}}


def job(run, start, end, loss, log, *, total=8, ending="finished"):
    log = {"tensorboard": False, "tracker_wait": 300} | log
    config = Config(run={"dir": str(run)}, log=log, eval={"sets": {"a": {"path": "builtin:code"}}})
    sinks = Sinks(SinkContext(config, start, end, end, run_id="abc", total_steps=total))
    for step in range(start + 1, end + 1):
        record = {"step": step, "tokens": step, "loss": loss, "time": time.time(), "mfu": None}
        record |= {"tokens_per_second": 1.0, "step_seconds": 1.0}
        for group in ("train", "eval")[: 2 - step % 2]:
            sinks.each(lambda sink, group=group, record=record: sink.write(group, record))
    if ending:
        sinks.each(lambda sink: sink.flush(ending))
        sinks.each(lambda sink: sink.close())


def curves(run, name):
    return [tensorboard_curve(run, name), wandb_curve(run, name), mlflow_curve(run / "store", name)]


@pytest.mark.parametrize(
    ("unseen", "losses"),
    [
        ([(2, 4)], [1, 1, 2, 2, 9, 9, 9, 9]),
        ([(0, 7)], [2, 2, 2, 2, 2, 2, 2, 9]),
        ([(4, 6), (1, 3), (3, 8)], [1, 3, 3, 4, 4, 4, 4, 4]),
    ],
)
def test_steps_that_were_taken_again_unseen_are_sent(tmp_path, unseen, losses):
    job(tmp_path, 0, 6, 1.0, trackers(tmp_path))
    for loss, (start, end) in enumerate(unseen, 2):
        job(tmp_path, start, end, float(loss), {})
    job(tmp_path, unseen[-1][1], 8, 9.0, trackers(tmp_path))
    assert curves(tmp_path, "train/loss") == [dict(enumerate(losses, 1))] * 3
    assert curves(tmp_path, "eval/loss") == [{step: losses[step - 1] for step in (2, 4, 6, 8)}] * 3


def test_a_loss_that_is_not_finite_replaces_an_abandoned_one(tmp_path):
    job(tmp_path, 0, 1, 1.0, trackers(tmp_path))
    job(tmp_path, 0, 1, math.nan, trackers(tmp_path))
    assert all(math.isnan(float(curve[1])) for curve in curves(tmp_path, "train/loss"))


def test_abandoned_steps_beyond_a_runs_new_end_are_not_its_result(tmp_path):
    from mlflow import MlflowClient

    log = trackers(tmp_path) | {"wandb": None}
    job(tmp_path, 0, 6, 1.0, log)
    job(tmp_path, 2, 4, 2.0, log, total=4)
    client = MlflowClient(str(tmp_path / "store"))
    runs = client.search_runs([client.get_experiment_by_name("longstride").experiment_id])
    shown = {run.info.run_name: (run.info.status, run.data.metrics["train/loss"]) for run in runs}
    assert shown == {tmp_path.name: ("FINISHED", 2), f"{tmp_path.name} (abandoned)": ("KILLED", 1)}
    assert tensorboard_curve(tmp_path, "train/loss") == {1: 1, 2: 1, 3: 2, 4: 2}


def test_a_preempted_job_is_not_shown_as_finished(tmp_path):
    run, log = tmp_path / "run", ("log.wandb={project: p, mode: offline}", f"log.mlflow.uri={tmp_path}/store")
    call("train", tiny_config(tmp_path), *log, "run.time_limit=1ms", "log.tracker_wait=5 min").expect(75)
    [records] = wandb_starts(run)
    assert any(record.HasField("preempting") for record in records)
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [1]
    [status] = (tmp_path / "store").glob("*/*/meta.yaml")
    assert "status: 5\n" in status.read_text()  # KILLED
    assert wandb_curve(run, "train/loss") == {line["step"]: line["loss"] for line in metrics(run)}


@pytest.mark.slow
def test_a_kill_loses_no_step(tmp_path):
    script = "import sys, time, test_tracked_history as t; run = sys.argv[1]; "
    script += "t.job(run, 0, 6, 1.0, t.trackers(run), ending=None); time.sleep(600)"
    paths = [str(Path(__file__).parent), str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], env=env, start_new_session=True) as killed:
        try:
            wait_until(lambda: any(tmp_path.glob("wandb/offline-run-*/*.wandb")), "W&B's file")
            wait_until(lambda: any(tmp_path.glob("store/*/*/metrics/train/loss")), "MLflow's first points")
        finally:
            os.killpg(killed.pid, signal.SIGKILL)
    job(tmp_path, 4, 8, 2.0, trackers(tmp_path))
    assert curves(tmp_path, "train/loss") == [dict(enumerate([1, 1, 1, 1, 2, 2, 2, 2], 1))] * 3
