"""W&B offline, and MLflow with a folder for its store or a server of the test's own."""

import contextlib
import json
import socket
import sqlite3
import sys

import pytest

from longstride.data.base.errors import InputError
from longstride.trainer.config import Config
from longstride.trainer.config.loader import with_overrides
from longstride.trainer.metrics import follower, trackers
from longstride.trainer.metrics.events import append_record
from longstride.trainer.metrics.sinks import SinkContext
from longstride.trainer.metrics.step_log import records_after
from support.commands import call
from support.runs import metrics, records, tiny_config, wait_until
from support.tracked import wandb_records

EVALUATION = "eval={every: 2 steps, max_tokens: 256, sets: {code: {path: 'builtin:code-validation'}}}"


@pytest.fixture(scope="module")
def tracked(tmp_path_factory):
    """Steps 1 and 2, then 3 and 4, and then those again at another rate. MLflow is turned on at the second start."""
    import wandb

    folder = tmp_path_factory.mktemp("tracked")
    train = ("train", tiny_config(folder), "train.length=4 steps", "log.wandb={project: tests, mode: offline}")
    train += (EVALUATION, "log.tracker_wait=5 min")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("CONFIG", "DATA", "CACHE"):
            patch.setenv(f"WANDB_{name}_DIR", str(folder))
        call(*train, "--stop-at", 2).expect(0)
        call(*train, f"log.mlflow.uri={folder}/store").expect(0)
        first = metrics(folder / "run")
        call(*train, f"log.mlflow.uri={folder}/store", "--rewind", 2, "optimizer.lr=1e-2", "--accept-changes").expect(0)
        wandb.teardown()
    return folder, [(line["step"], line["loss"]) for line in first + metrics(folder / "run")[2:]]


@pytest.mark.slow
def test_wandb_gets_one_run_through_a_resume_and_a_rewind(tracked):
    folder, losses = tracked
    files = sorted(folder.glob("run/wandb/offline-run-*/*.wandb"))
    found = [record for file in files for record in wandb_records(file)]
    runs = {(r.run.run_id, r.run.project, r.run.display_name) for r in found if r.HasField("run")}
    assert len(files) == 3 and [run[1:] for run in runs] == [("tests", "run")]
    rows = [{i.key or i.nested_key[0]: json.loads(i.value_json) for i in r.history.item} for r in found]
    assert [(row["train/step"], row["train/loss"]) for row in rows if "train/source_loss/prose" in row] == losses
    assert {row["eval/step"] for row in rows if "eval/sets/code/loss" in row} == {2, 4}
    assert ("train/*", "train/step") in {(r.metric.glob_name, r.metric.step_metric) for r in found}


def test_mlflow_gets_one_run_with_the_steps_from_before_it_was_turned_on(tracked):
    from mlflow import MlflowClient

    folder, losses = tracked
    client = MlflowClient(str(folder / "store"))
    [run] = client.search_runs([client.get_experiment_by_name("longstride").experiment_id])
    assert (run.info.status, run.info.run_name, run.data.params["model.dim"]) == ("FINISHED", "run", "32")
    assert [(point.step, point.value) for point in client.get_metric_history(run.info.run_id, "train/loss")] == losses
    assert run.data.metrics["train/loss"] == losses[-1][1] != losses[3][1]
    assert (run.data.params["optimizer.lr"], run.data.tags["now.optimizer.lr"]) == ("0.003", "0.01")
    assert run.data.metrics["eval/loss"] == records(folder / "run/eval.jsonl")[-1]["loss"]


def test_a_server_that_never_answers_holds_up_no_step(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        server.settimeout(120)
        silent = f"log.mlflow.uri=http://127.0.0.1:{server.getsockname()[1]}"
        result = call("train", tiny_config(tmp_path), "train.length=4 steps", silent, "log.tracker_wait=0s").expect(0)
        assert len(metrics(tmp_path / "run")) == 4 and "mlflow is still behind" in result.err
        server.accept()[0].close()
        server.close()
        for thread in follower._threads.values():
            thread.join()


def test_a_store_that_comes_back_gets_all_it_missed_under_any_name(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(follower, "_RETRY_SECONDS", 0.01)
    (store := tmp_path / "store").write_text("A file is in the folder's way.")
    config = Config(run={"dir": str(tmp_path)}, log={"mlflow": {"uri": str(store)}, "tracker_wait": 300})
    tracker = trackers.MLflow(SinkContext(config, 0, 450, 0, run_id="abc"))
    for step in range(1, 451):
        append_record(tmp_path / "metrics.jsonl", {"step": step, "loss": None, "source_loss": {"../c++ <&>": step}})
    wait_until(lambda: "Training goes on while mlflow fails" in caplog.text, "the warning")
    store.unlink()
    tracker.flush()
    [curve] = [path for path in store.glob("*/*/metrics/train/source_loss/**/*") if path.is_file()]
    assert [int(line.split()[2]) for line in curve.read_text().splitlines()] == list(range(1, 451))
    assert caplog.text.count("fails") == 1


def test_the_extra_is_enough_for_mlflows_default_database(tmp_path):
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    config = Config(run={"dir": str(tmp_path)}, log={"mlflow": {"uri": uri}, "tracker_wait": 300})
    trackers.check_installed(config.log)
    for step in (1, 2):
        append_record(tmp_path / "metrics.jsonl", {"step": step, "loss": step / 4})
    with contextlib.chdir(tmp_path):  # MLflow puts its folder of artifacts in the working directory.
        trackers.MLflow(SinkContext(config, 0, 2, 0, run_id="abc")).flush()
    with contextlib.closing(sqlite3.connect(tmp_path / "mlflow.db")) as database:
        points = database.execute("select step, value from metrics where key = 'train/loss' order by step").fetchall()
    assert points == [(1, 0.25), (2, 0.5)]


def test_a_line_that_is_being_written_waits_for_the_next_look(tmp_path):
    (path := tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"step": 2}\ndamaged\n{"step": 3}\n{"step": 4}')
    assert [record["step"] for record in records_after(path, 1)] == [2, 3]
    assert not list(records_after(tmp_path / "absent", 0))


@pytest.mark.parametrize(("name", "section"), [("wandb", "{project: tests}"), ("mlflow", "{}")])
def test_a_missing_extra_is_named_before_the_run_starts(tmp_path, monkeypatch, name, section):
    monkeypatch.setitem(sys.modules, name, None)
    assert f"'.[{name}]'" in call("train", tiny_config(tmp_path), f"log.{name}={section}").expect(2).err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("store", "{here}/store"),
        ("", "{here}/mlruns"),
        ("file:store", "file://{here}/store"),
        ("file:./a%20b", "file://{here}/a%20b"),
        ("file:/a/b", "file:///a/b"),
        ("file://localhost/a/b", "file:///a/b"),
        ("sqlite:///my.db?timeout=5", "sqlite:///{here}/my.db?timeout=5"),
        *((same, same) for same in ("sqlite:////a/my.db", "sqlite:///:memory:", "https://me:word@host:5000/a")),
        *((same, same) for same in ("databricks", "databricks://profile", "databricks://scope:prefix")),
        *((same, same) for same in ("mysql+pymysql://me:word@db:3306/a", "arn:aws:sagemaker:eu:1:server/a")),
    ],
)
def test_a_uri_means_what_it_means_to_mlflow(tmp_path, monkeypatch, given, meant):
    monkeypatch.chdir(tmp_path)
    config = Config(log={"mlflow": {"uri": given}})
    assert config.log.mlflow.uri == meant.format(here=tmp_path)
    assert with_overrides(config, []) == config and "word" not in config.model_dump_json() + repr(config)


@pytest.mark.parametrize(
    ("uri", "variable", "message"),
    [
        (None, "", "SQLAlchemy"),
        (None, "postgresql://db/a", "SQLAlchemy"),
        ("sqlite:///a.db", "", "SQLAlchemy"),
        ("s3://bucket/a", "", "no store for s3"),
        ("localhost:5000", "", "no store for localhost"),
        ("postgresql://<hidden>@db/a", "", "give it again"),
    ],
)
def test_a_store_that_could_never_get_a_point_is_refused(tmp_path, monkeypatch, uri, variable, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "sqlalchemy", None)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", variable)
    with pytest.raises(InputError, match=message):
        trackers.check_installed(Config(log={"mlflow": {"uri": uri}}).log)
