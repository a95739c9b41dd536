"""Records forecasts in a run folder, and compares the run with the last one. Imports neither JAX nor SciPy."""

import time
from pathlib import Path

from longstride.data.base.errors import InputError
from longstride.trainer.evaluation.results import differences, read_results
from longstride.trainer.metrics.events import Record, append_record, read_records
from longstride.trainer.metrics.step_log import METRICS_FILE, last_record

FORECASTS_FILE = "forecasts.jsonl"
VERSION = 1


def record_forecast(run_dir: Path, forecast: Record, source: Path) -> Path:
    """Appends the forecast with the step that the run has reached, so that a late forecast shows as late."""
    step = (last_record(run_dir / METRICS_FILE, 2**31) or {}).get("step", 0)
    made = {"version": VERSION, "time": time.time(), "step": step, "from": str(source.absolute())}
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        append_record(run_dir / FORECASTS_FILE, made | forecast)
    except OSError as error:
        raise InputError(f"The forecast cannot be recorded in {run_dir}: {error.strerror}.") from error
    return run_dir / FORECASTS_FILE


def distance_from_forecast(run_dir: Path, start: Record) -> Record | None:
    """`start` is the job's start event. `gap` is the last validation loss divided by the forecast, minus 1."""
    if not (records := list(read_records(run_dir / FORECASTS_FILE, _is_forecast))):
        return None
    forecast, latest = records[-1], [None, *read_results(run_dir)][-1]
    ours = {"parameters": start.get("parameters"), "tokens": start.get("total_tokens")}
    reasons = [
        f"it is for {forecast[key]:,} {key}" for key, count in ours.items() if count not in (None, forecast[key])
    ]
    if latest and forecast.get("validation"):
        reasons += differences({"sets": forecast["validation"]}, latest)
    loss = latest.get("loss") if latest else None
    return {key: forecast[key] for key in ("loss", "interval")} | {
        "made_at_step": forecast["step"],
        "validation_loss": loss,
        "validation_step": latest.get("step") if latest else None,
        "gap": None if loss is None or reasons else loss / forecast["loss"] - 1,
        "not_comparable": reasons,
    }


def describe_distance(distance: Record, total_steps: int | None) -> str:
    (low, high), gap, step = distance["interval"], distance["gap"], distance["validation_step"]
    late = f", made at step {distance['made_at_step']:,}" if distance["made_at_step"] else ""
    text = f"{distance['loss']:.4f} at the end ({low:.4f} to {high:.4f}){late}"
    if gap is None or step is None:
        return text + "".join(f"; not comparable: {reason}" for reason in distance["not_comparable"][:1])
    side = "within" if low <= distance["validation_loss"] <= high else "outside"
    ending = f", and {side} the interval" if step == total_steps else ""
    found = f"{distance['validation_loss']:.4f} at step {step:,}"
    return f"{text}; validation was {found}: {abs(gap):.1%} {'above' if gap > 0 else 'below'}{ending}"


def _is_forecast(record: Record) -> bool:
    interval, sets = record.get("interval"), record.get("validation") or {}
    numbers = [
        *map(record.get, ("step", "parameters", "tokens", "loss")),
        *(interval if type(interval) is list else ()),
    ]
    has_sets = isinstance(sets, dict) and all(isinstance(each, dict) for each in sets.values())
    is_whole = len(numbers) == 6 and all(isinstance(n, int | float) and 0 <= n < 1e30 for n in numbers)
    return record.get("version") == VERSION and has_sets and is_whole and record["loss"] > 0
