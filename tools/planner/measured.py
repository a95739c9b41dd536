"""Reads what `doctor` and earlier runs have measured, for use in a plan."""

import json
import statistics
from collections import deque
from collections.abc import Iterable
from pathlib import Path

from pydantic import BaseModel, ConfigDict, NonNegativeFloat, PositiveFloat, PositiveInt, ValidationError

from longstride.data.base import durable
from longstride.data.base.errors import InputError
from longstride.trainer.checkpoint.policy.cadence import DOCTOR_FILE
from longstride.trainer.config.foreign import saved_config
from longstride.trainer.costs.size import flops_per_token
from longstride.trainer.metrics.events import Record, read_events, read_records
from longstride.trainer.metrics.step_log import METRICS_FILE
from longstride.trainer.run.folder import CONFIG_FILE
from longstride.trainer.run.recipe import read_recipe

VERSION = 1
_RECENT_STEPS = 1000


class Figures(BaseModel):
    """One set of measurements on one cluster. With a `version`, it is also the format of `doctor.json`."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    device_kind: str
    devices: PositiveInt
    hosts: PositiveInt | None = None
    device_memory: PositiveInt | None = None
    matmul_flops: PositiveFloat | None = None
    """FLOP/s of the slowest device in a large matmul."""
    model_flops: PositiveFloat | None = None
    """FLOP/s of one device in training."""
    read_rate: PositiveFloat | None = None
    checkpoint_bytes: PositiveInt | None = None
    """The size of the checkpoint that the times below were measured with."""
    save_stall_seconds: NonNegativeFloat | None = None
    write_seconds: PositiveFloat | None = None
    save_seconds: PositiveFloat | None = None
    """The time from the start of a save until it is verified and sealed."""
    restore_seconds: PositiveFloat | None = None
    local_stall_seconds: PositiveFloat | None = None
    local_restore_seconds: PositiveFloat | None = None


Measurements = dict[str, Figures]
"""Sets of figures, keyed by their origin. The first set that has a figure wins."""


def first(measurements: Measurements, figure: str) -> tuple[float, str] | None:
    """A figure and its origin."""
    found = ((getattr(figures, figure), origin) for origin, figures in measurements.items())
    return next(((value, origin) for value, origin in found if value is not None), None)


def read_measurements(run_dir: Path) -> Measurements:
    """Read a run folder's measurements, if it exists. Those from real training win over the doctor's."""
    try:
        found = {f"the run in {run_dir}": read_run(run_dir), str(run_dir / DOCTOR_FILE): _read_doctor(run_dir)}
    except OSError as error:
        raise InputError(f"{run_dir}: its measurements cannot be read: {error}") from error
    return {origin: figures for origin, figures in found.items() if figures is not None}


def write_doctor_figures(run_dir: Path, figures: Figures) -> Path:
    path = run_dir / DOCTOR_FILE
    durable.write_json(path, {"version": VERSION, **figures.model_dump(exclude_none=True)})
    return path


def _read_doctor(run_dir: Path) -> Figures | None:
    path = run_dir / DOCTOR_FILE
    if not path.is_file():
        return None
    try:
        record = json.loads(path.read_bytes())
        if record["version"] > VERSION:
            raise InputError(
                f"{path} has format version {record['version']}, and this Longstride reads up to {VERSION}. "
                "Upgrade it, or run `longstride doctor` again."
            )
        return Figures.model_validate(record)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(f"{path} is damaged. Run `longstride doctor` again, or remove it.") from error


def read_run(run_dir: Path) -> Figures | None:
    """The figures of the last job that trained, since an earlier job may have had other devices."""
    steps = deque(read_records(run_dir / METRICS_FILE), maxlen=_RECENT_STEPS)
    events = read_events(run_dir)
    try:
        starts = [e for e in events if e["event"] == "start" and steps and e["time"] <= steps[-1]["time"]]
        if not starts:
            return None
        start = starts[-1]
        since = [event for event in events if event["time"] >= start["time"]]
        flops = _model_flops(run_dir, [step for step in steps if step["time"] >= start["time"]])
        sealed = [event for event in since if event["event"] == "sealed"]
        restored = [event for event in events if event["event"] == "restored"]
        saves = [event for event in since if event["event"] == "save"]
        return Figures(
            device_kind=start["device_kind"],
            devices=start["devices"],
            model_flops=flops and flops / start["devices"],
            checkpoint_bytes=sealed[-1]["bytes"] if sealed else None,
            save_stall_seconds=_median(since, "lost_seconds") or _median(saves, "blocked_seconds"),
            write_seconds=_median(sealed, "written_seconds"),
            save_seconds=_median(sealed, "seconds"),
            restore_seconds=_median((e for e in restored if e.get("tier") != "local"), "seconds"),
            local_stall_seconds=_median((e for e in since if e["event"] == "saved_locally"), "blocked_seconds"),
            local_restore_seconds=_median((e for e in restored if e.get("tier") == "local"), "seconds"),
        )
    except (KeyError, TypeError, ValidationError) as error:
        raise InputError(f"{run_dir}: its metrics.jsonl or events.jsonl is not as `train` writes it.") from error


def _model_flops(run_dir: Path, steps: Iterable[Record]) -> float | None:
    """The median FLOP/s of all devices together. Each step counts at its own sequence length."""
    config, saved = saved_config(run_dir / CONFIG_FILE), read_recipe(run_dir)
    rates = [
        rate * flops_per_token(config.model, saved[1].shape(step["step"])[1] if saved else config.data.seq_len)
        for step in steps
        if (rate := step.get("tokens_per_second"))
    ]
    return statistics.median(rates) if rates else None


def _median(records: Iterable[Record], key: str) -> float | None:
    values = [record[key] for record in records if record.get(key)]
    return statistics.median(values) if values else None
