"""What W&B, MLflow and TensorBoard would show. Their libraries are replaced, so that no history reaches a server."""

import json
import sys
from collections import defaultdict, namedtuple
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace

CURVE = "train/loss"


class Trackers:
    def __init__(self, monkeypatch, host):
        self._host, self.is_down = host, False
        self.forget()
        entities = SimpleNamespace(Metric=namedtuple("Metric", "key value timestamp step"))
        entities.Param = entities.RunTag = namedtuple("Pair", "key value")
        wandb = SimpleNamespace(init=lambda **named: WandbRun(self, **named), Settings=dict)
        mlflow = SimpleNamespace(MlflowClient=lambda uri: MlflowClient(self, uri))
        for name, module in {"wandb": wandb, "mlflow": mlflow, "mlflow.entities": entities}.items():
            module.__spec__ = ModuleSpec(name, None)
            monkeypatch.setitem(sys.modules, name, module)
        monkeypatch.setattr("tensorboardX.event_file_writer.EventsWriter", EventsWriter)
        monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")

    def forget(self):
        self.wandb, self.mlflow = defaultdict(lambda: ({}, {})), []

    def reach(self):
        self._host.check_alive()
        if self.is_down:
            raise ConnectionError("the tracker is down")

    def losses(self, config, run_id):
        """For each tracker that the config names, the last loss that it got for each step."""
        log = config.log
        if log.wandb:
            yield "W&B", self.wandb[log.wandb.entity, log.wandb.project, run_id][0]
        if log.mlflow:
            place = log.mlflow.uri, log.mlflow.experiment
            [run] = [run for run in self.mlflow if run.place == place and run_id in run.data.tags.values()]
            yield "MLflow", run.losses
        if log.tensorboard:
            yield "TensorBoard", EventsWriter.losses(Path(config.run.dir, "tensorboard"))


class WandbRun:
    """Offline, it knows nothing of earlier starts, and a kill loses what it holds."""

    def __init__(self, trackers, entity, project, id, mode, dir, **_):
        trackers.reach()
        self._trackers, self.offline = trackers, mode == "offline"
        self._stored, summary = trackers.wandb[entity, project, id]
        self._losses, self.summary = ({}, {}) if self.offline else (self._stored, summary)
        Path(dir, "wandb").mkdir(exist_ok=True)

    def log(self, values):
        self._trackers.reach()
        self.summary |= values
        if "train/step" in values:
            self._losses[values["train/step"]] = values.get(CURVE)

    def finish(self, **_):
        self._trackers.reach()
        self._stored |= self._losses

    def define_metric(self, *_, **__):
        pass

    mark_preempting = define_metric


class MlflowClient:
    def __init__(self, trackers, uri):
        trackers.reach()
        self._trackers, self._uri, self._runs = trackers, uri, trackers.mlflow

    def get_experiment_by_name(self, name):
        return SimpleNamespace(experiment_id=(self._uri, name))

    def search_runs(self, experiments, query):
        wanted = query.split("'")[1]
        return [run for run in self._runs if run.place in experiments and wanted in run.data.tags.values()]

    def create_run(self, experiment, tags, **_):
        data, info = SimpleNamespace(tags=tags, params={}, metrics={}), SimpleNamespace(run_id=len(self._runs))
        self._runs.append(SimpleNamespace(place=experiment, data=data, info=info, losses={}))
        return self._runs[-1]

    def log_batch(self, number, metrics=(), **_):
        self._trackers.reach()
        run = self._runs[number]
        for key, value, _, step in metrics:
            if key in ("train/step", "eval/step"):
                run.data.metrics[key] = max(value, run.data.metrics.get(key, 0))
            run.losses |= {step: value} if key == CURVE else {}

    def set_tag(self, number, key, value, **_):
        self._trackers.reach()
        self._runs[number].data.tags[key] = value

    def delete_tag(self, number, key):
        del self._runs[number].data.tags[key]

    def update_run(self, *_, **__):
        self._trackers.reach()

    set_terminated = update_run


class EventsWriter:
    """It writes JSON, since the real one's checksums are slow."""

    def __init__(self, prefix, suffix):
        self._path = Path(f"{prefix}.{len(list(Path(prefix).parent.glob('events.*'))):04}")
        self._lines = []
        self.flush()

    def write_event(self, event):
        losses = [value.simple_value for value in event.summary.value if value.tag == CURVE]
        self._lines.append([event.step, event.HasField("session_log"), losses])

    def flush(self):
        self._path.write_text(json.dumps(self._lines))

    close = flush

    @staticmethod
    def losses(folder):
        shown = {}
        for path in sorted(folder.glob("events.*")):
            for step, is_restart, losses in json.loads(path.read_text()):
                shown = {earlier: loss for earlier, loss in shown.items() if not is_restart or earlier < step}
                shown |= dict.fromkeys([step] * len(losses), *losses)
        return shown
