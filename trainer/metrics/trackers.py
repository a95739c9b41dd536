"""Sends the metrics to Weights & Biases and MLflow.

How far a tracker has got is kept under `longstride_sent`, in W&B's summary or in a tag of MLflow.
"""

import importlib.util
import os
import re
import time
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlparse

from longstride.data.base import durable
from longstride.data.base.errors import InputError, missing_extra
from longstride.data.base.redaction import redact_values
from longstride.trainer.config.changes import flatten
from longstride.trainer.config.log import LogConfig
from longstride.trainer.config.private import require_secrets
from longstride.trainer.metrics.follower import FILES, Follower, Point, Sent
from longstride.trainer.metrics.sinks import TrackerStatus

_SENT, _RUN_ID = "longstride_sent", "longstride_run_id"
_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")


def check_installed(config: LogConfig) -> None:
    """Refuses at the start a tracker that is not installed, since a tracker's later failures do not stop the run."""
    for name in ("wandb", "mlflow"):
        if getattr(config, name) and not importlib.util.find_spec(name):
            raise missing_extra(name, name)
    if config.mlflow:
        require_secrets("log.mlflow.uri", config.mlflow.uri)
        default = "mlruns" if any(Path("mlruns").glob("[0-9]*/meta.yaml")) else "sqlite:///mlflow.db"  # MLflow's own.
        _check_mlflow_store(config.mlflow.uri or os.environ.get("MLFLOW_TRACKING_URI") or default)


def _check_mlflow_store(uri: str) -> None:
    scheme = uri if uri in ("databricks-uc", "uc") else urlparse(uri).scheme
    plugins = metadata.entry_points(group="mlflow.tracking_store").names
    if scheme in ("", "file", "http", "https", "databricks", *plugins):
        return
    if scheme.partition("+")[0] not in _DATABASES:
        raise InputError(f"log.mlflow.uri: MLflow has no store for {scheme}: addresses. Is its plugin installed?")
    if not (importlib.util.find_spec("sqlalchemy") and importlib.util.find_spec("alembic")):
        raise missing_extra(f"SQLAlchemy with Alembic for MLflow's {scheme} database", "mlflow")
    sqlalchemy = importlib.import_module("sqlalchemy")
    try:
        sqlalchemy.make_url(uri).get_dialect().import_dbapi()
    except (ImportError, ValueError, sqlalchemy.exc.ArgumentError) as error:
        raise InputError(f"log.mlflow.uri: this {scheme} database cannot be used: {error}") from None


class WeightsAndBiases(Follower):
    name = "wandb"

    def connect(self) -> Sent:
        import wandb

        context = self.context
        self._run = wandb.init(
            **self.settings.model_dump() | {"name": self.settings.name or context.run_dir.name},
            id=context.run_id,
            resume="allow",
            reinit="create_new",
            dir=context.run_dir,
            config=redact_values(context.config.model_dump(mode="json")),
            allow_val_change=True,
            # Its metadata has the command line and git's remote URL, and either may hold a secret.
            settings=wandb.Settings(console="off", silent=True, x_disable_meta=True, disable_git=True),
        )
        for group in FILES:  # W&B's own step may never fall, so it would drop the steps that a rewind takes again.
            self._run.define_metric(f"{group}/*", step_metric=f"{group}/step")
        place = quote(f"{self.settings.entity or ''} {self.settings.project} {context.run_id}", safe="")[-200:]
        self._offline = context.run_dir / "wandb" / f"sent-{place}.json" if self._run.offline else None
        return Sent.read(self._offline) if self._offline else _sent_by(dict(self._run.summary))

    def send(self, points: list[Point], sent: Sent) -> None:
        for _, values in points:
            self._run.log(values)
        self._run.summary[_SENT] = sent.encode()

    def disconnect(self, ending: TrackerStatus, sent: Sent) -> None:
        if ending == "preempted":
            self._run.mark_preempting()
        self._run.finish(exit_code=int(ending != "finished"))
        if self._offline:  # Only now is W&B's file whole. A kill loses an unknown part of it.
            durable.write_bytes(self._offline, sent.encode().encode())


class MLflow(Follower):
    name = "mlflow"

    def connect(self) -> Sent:
        from mlflow import MlflowClient

        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")  # Otherwise MLflow refuses a folder as `uri`.
        self._client = MlflowClient(self.settings.uri)
        run = self._find_run()
        self._run_id = run.info.run_id
        self._client.update_run(self._run_id, status="RUNNING")
        self._log_config(run.data.params, run.data.tags)
        return _sent_by(run.data.metrics | run.data.tags)

    def send(self, points: list[Point], sent: Sent) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(_plain(name), value, int(1000 * (record.get("time") or time.time())), record["step"])
            for record, values in points
            for name, value in values.items()
        ]
        self._client.log_batch(self._run_id, metrics=metrics, synchronous=True)
        self._client.set_tag(self._run_id, _SENT, sent.encode(), synchronous=True)

    def disconnect(self, ending: TrackerStatus, sent: Sent) -> None:
        self._client.set_terminated(self._run_id, "KILLED" if ending == "preempted" else ending.upper())

    def _find_run(self) -> Any:
        client, context, settings = self._client, self.context, self.settings
        known = client.get_experiment_by_name(settings.experiment)
        experiment = known.experiment_id if known else client.create_experiment(settings.experiment)
        name = settings.name or context.run_dir.name
        for run in client.search_runs([experiment], f"tags.{_RUN_ID} = '{context.run_id}'"):
            if run.data.metrics.get("train/step", 0) <= (context.total_steps or context.last_step):
                return run
            # MLflow shows the highest step as a run's result, and no later point would replace this abandoned one.
            client.update_run(run.info.run_id, status="KILLED", name=f"{name} (abandoned)")
            client.delete_tag(run.info.run_id, _RUN_ID)
        return client.create_run(experiment, tags={_RUN_ID: context.run_id}, run_name=name)

    def _log_config(self, params: Mapping[str, str], tags: Mapping[str, str]) -> None:
        """MLflow lets no parameter change, so each keeps its first value, and a tag has the present one."""
        from mlflow.entities import Param, RunTag

        config = redact_values(self.context.config.model_dump(mode="json"))
        values = {_plain(key): str(value) for key, value in flatten(config)}
        changed = [key for key in values.keys() & params.keys() if values[key] != params[key] or f"now.{key}" in tags]
        self._client.log_batch(
            self._run_id,
            params=[Param(key, values[key]) for key in values.keys() - params.keys()],
            tags=[RunTag(f"now.{key}", values[key]) for key in changed],
        )


def _sent_by(latest: Mapping[str, Any]) -> Sent:
    """How far a tracked run has got. One from an earlier release has only the latest value of each curve."""
    steps = (int(latest.get(f"{group}/step", 0)) for group in FILES)
    return Sent.decode(latest[_SENT]) if _SENT in latest else Sent(*steps)


def _plain(name: str) -> str:
    """Makes a name that MLflow accepts: a short one that could be a relative path."""
    return "/".join(re.sub(r"[^\w. -]", "_", part).strip(".") or "_" for part in name[:240].split("/"))
