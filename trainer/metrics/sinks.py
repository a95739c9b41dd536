"""Where a run's metrics go. To add a destination, subclass `Sink` in a new file and list it in `SINKS`."""

import contextlib
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from longstride.data.base.extensions import Registry
from longstride.trainer.config import Config
from longstride.trainer.config.changes import flatten
from longstride.trainer.metrics.events import Record

log = logging.getLogger(__name__)
Group = Literal["train", "eval"]
TrackerStatus = Literal["finished", "preempted", "failed"]
"""How a tracker shows the end of a job. One that exits 0 has finished, even if it was asked to stop early."""
NOT_CURVES = ("step", "time", "version", "worst_row")
"""Trackers get every number in a record as a curve, except these."""
SINKS = Registry(
    "sink",
    {
        "jsonl": "longstride.trainer.metrics.step_log:JsonLines",
        "tensorboard": "longstride.trainer.metrics.tensorboard:TensorBoard",
        "progress": "longstride.trainer.metrics.progress:ProgressDisplay",
        "wandb": "longstride.trainer.metrics.trackers:WeightsAndBiases",
        "mlflow": "longstride.trainer.metrics.trackers:MLflow",
    },
)


@dataclass(frozen=True)
class SinkContext:
    config: Config
    step: int
    """The step that training starts after. Any records of later steps are out of date, and are about to come again."""
    last_step: int
    last_tokens: int
    abandoned_records: Path | None = None
    """Where to move the records of those later steps, if the run has gone back."""
    run_id: str = ""
    total_steps: int = 0
    """The last step of the whole run. `last_step` is the last step of this job."""

    @property
    def run_dir(self) -> Path:
        return Path(self.config.run.dir)


class Sink:
    """A destination of metrics, opened on rank 0 at each start and rewind. It must not block the training thread."""

    essential = False
    """Whether its failure stops the job. Any other sink that fails is reported and left out until the next start."""

    def __init__(self, context: SinkContext) -> None:
        self.context = context

    def write(self, group: Group, record: Record) -> None:
        """Takes a line of metrics.jsonl or of eval.jsonl, which it must not change."""

    def sync(self) -> None:
        """Called before each save."""

    def flush(self, ending: TrackerStatus = "finished") -> None:
        """Called after the last step, and may wait."""

    def close(self) -> None:
        """Called at the end, even after an error."""


class Sinks:
    """All of `SINKS`, behind one call."""

    def __init__(self, context: SinkContext) -> None:
        self._open: list[Sink] = []
        for kind in SINKS.all().values():
            try:
                self._open.append(kind(context))
            except Exception as error:
                _report(kind, error)

    def each(self, call: Callable[[Sink], None]) -> None:
        for sink in list(self._open):
            try:
                call(sink)
            except Exception as error:
                _report(type(sink), error)
                self._open.remove(sink)
                with contextlib.suppress(Exception):
                    sink.close()


def curves(group: str, record: Record) -> dict[str, float]:
    """The numbers in a record, by names such as `train/source_loss/web`. A loss that was not finite is NaN."""
    return {
        f"{group}/{key.replace('.', '/')}": math.nan if value is None else float(value)
        for key, value in flatten(record)
        if (isinstance(value, int | float) and key not in NOT_CURVES)
        or (value is None and key in ("loss", "grad_norm"))
    }


def _report(kind: type[Sink], error: Exception) -> None:
    if kind.essential:
        raise error
    log.warning("The run goes on without the metrics sink %s, which failed: %r", kind.__name__, error)
