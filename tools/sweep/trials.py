"""Reads and writes a sweep's folder: the trials in `sweep.json`, and each one's result. Imports no JAX."""

import functools
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, ValidationError

from longstride.data.base import durable
from longstride.data.base.errors import InputError
from longstride.data.base.schema import OnResume
from longstride.data.base.units import format_count
from longstride.trainer.config.changes import flatten, on_resume
from longstride.trainer.config.foreign import as_recorded
from longstride.trainer.evaluation.results import differences, read_results
from longstride.trainer.metrics.events import Record, read_events

SWEEP_FILE = "sweep.json"
VERSION = 1
SEEDS = ("run.seed", "data.seed")
COLUMNS = ("Trial", "Parameters", "Tokens", "FLOP", "Validation loss")
_FREE_BUT_DECISIVE = ("model.init_from", "model.init_std", "eval.sets", "eval.max_tokens", "eval.seq_len", "divergence")
State = Literal["done", "diverged", "unfinished"]


class Stock(BaseModel):
    """A data source's size, and how much of it a trial reads."""

    share: float
    """The source's share of the trial's tokens."""
    tokens: int
    max_epochs: float | None


class Trial(BaseModel):
    name: str = Field(default="run", pattern=r"^[^./\x00][^/\x00]*$")
    """The name of the trial's run folder."""
    overrides: dict[str, str] = {}
    percentages: dict[str, str] = {}
    """The warm-up and the decay, if they were given as percentages. `config` has the resolved lengths."""
    parameters: PositiveInt
    steps: PositiveInt
    tokens: PositiveInt
    flops: PositiveFloat
    sources: dict[str, Stock]
    fork: int
    """The last step before the decay, whose checkpoint is kept for a longer trial to branch from. 0 means none."""
    config: dict[str, Any]

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """The config by dotted key, with defaults for any keys that an earlier release did not record."""
        return dict(flatten(as_recorded(self.config, f"{SWEEP_FILE}, trial {self.name}").model_dump(mode="json")))


class Result(NamedTuple):
    trial: Trial
    state: State
    loss: float | None = None
    """The validation loss after the last step. Only a trial that is done has one."""
    evaluation: Record = {}

    def cells(self) -> tuple[str, ...]:
        """Returns the trial's row in a table with `COLUMNS`."""
        trial, loss = self.trial, self.state if self.loss is None else f"{self.loss:.4f}"
        return trial.name, format_count(trial.parameters), format_count(trial.tokens), f"{trial.flops:.3g}", loss

    def to_json(self, folder: Path) -> Record:
        figures = self.trial.model_dump(include={"name", "overrides", "parameters", "tokens", "flops"})
        return {"dir": str(folder / self.trial.name), **figures, "state": self.state, "loss": self.loss}


def is_sweep(folder: Path) -> bool:
    return (folder / SWEEP_FILE).is_file()


def read_trials(folder: Path) -> list[Trial]:
    """Returns the trials that `sweep.json` lists, from every sweep into this folder."""
    path = folder / SWEEP_FILE
    if not is_sweep(folder):
        raise InputError(f"{folder} has no {SWEEP_FILE}, so it is not the --out of a sweep.")
    try:
        record = json.loads(path.read_bytes())
        if record["version"] != VERSION:
            raise InputError(f"{path} has version {record['version']}, and this Longstride reads {VERSION}.")
        return [Trial.model_validate(trial) for trial in record["trials"]]
    except ValidationError as error:
        raise InputError(f"{path} is damaged at {'.'.join(map(str, error.errors()[0]['loc']))}.") from None
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} cannot be read: {type(error).__name__}: {error}") from error


def begun_trials(folder: Path) -> list[Trial]:
    """Returns the trials that have a run folder. A new sweep need not keep the others."""
    return [trial for trial in read_trials(folder) if (folder / trial.name).exists()] if is_sweep(folder) else []


def write_trials(folder: Path, trials: Iterable[Trial]) -> None:
    durable.write_json(folder / SWEEP_FILE, {"version": VERSION, "trials": [trial.model_dump() for trial in trials]})


def read_result(folder: Path, trial: Trial) -> Result:
    """Reads the result from the trial's own run folder, so that killing the sweep loses nothing."""
    turns = [event for event in read_events(folder / trial.name) if event["event"] in ("start", "stop")]
    outcome = turns[-1].get("outcome") if turns else None
    if outcome == "diverged":
        return Result(trial, "diverged")
    last = [record for record in read_results(folder / trial.name) if record.get("step") == trial.steps]
    if outcome != "done" or turns[-1].get("step") != trial.steps or not last:
        return Result(trial, "unfinished")
    if last[-1].get("loss") is None:  # It is not finite.
        return Result(trial, "diverged")
    return Result(trial, "done", last[-1]["loss"], last[-1])


def read_sweep(folder: Path) -> list[Result]:
    return [read_result(folder, trial) for trial in read_trials(folder)]


def best_of(results: Sequence[Result]) -> Result | None:
    return min((result for result in results if result.loss is not None), key=lambda r: r.loss or 0, default=None)


def not_comparable(results: Sequence[Result]) -> list[str]:
    """Lists the reasons, if any, why the trials' validation losses cannot be compared."""
    done = [result for result in results if result.evaluation]
    reasons = ((why, other) for other in done[1:] for why in differences(done[0].evaluation, other.evaluation))
    return [f"{done[0].trial.name} and {other.trial.name}: {why}" for why, other in dict(reasons).items()]


@functools.cache
def decides_loss(key: str) -> bool:
    return on_resume(key) is not OnResume.FREE or is_within(key, _FREE_BUT_DECISIVE)


def is_within(key: str, sections: Iterable[str]) -> bool:
    return f"{key}.".startswith(tuple(f"{section}." for section in sections))
