"""Works out a run's status from its folder alone. It only reads, so it is safe beside a live job.

A job that has died counts as a failure at once on its own host, and on other hosts after 15 s of silence.
"""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from longstride.data.base.errors import Exit, InputError, LongstrideError, MissingPathError
from longstride.data.base.lock import has_died
from longstride.data.base.redaction import redact_values
from longstride.data.base.storage import Folder
from longstride.data.base.units import parse_span
from longstride.tools.sweep.promised import distance_from_forecast
from longstride.trainer.checkpoint.format.lineage import LINEAGE_FILE
from longstride.trainer.checkpoint.locate import list_checkpoints
from longstride.trainer.checkpoint.tiers import LocalTier, read_lineage
from longstride.trainer.checkpoint.tiers.claim import CLAIM_FILE
from longstride.trainer.metrics.events import EVENTS_FILE, Record, or_else, read_events, read_records
from longstride.trainer.metrics.fields import LATEST_TIME, is_sound, is_sound_step
from longstride.trainer.metrics.goodput import add_up, count_failures, read_ledger
from longstride.trainer.metrics.goodput_recorder import read_open_stretch
from longstride.trainer.metrics.step_log import METRICS_FILE
from longstride.trainer.run.alerts import ALERTS

_RECENT_BYTES = 64 << 10
_SILENT_SECONDS = 15.0


def read_status(run_dir: Path, now: float) -> dict[str, Any]:
    if not run_dir.is_dir():
        raise MissingPathError(f"{run_dir}: there is no such run folder.")
    if not (events := read_events(run_dir)) and not any(
        (run_dir / name).exists() for name in (EVENTS_FILE, LINEAGE_FILE)
    ):
        raise InputError(f"{run_dir} has no {EVENTS_FILE}: it is not a run folder, or its job has not started yet.")
    ledger = or_else(lambda: read_ledger(run_dir, events), add_up([], count_failures(events)))
    recent = list(read_records(run_dir / METRICS_FILE, is_sound_step, _RECENT_BYTES))
    live = or_else(lambda: read_open_stretch(run_dir), None)
    live = live if live and is_sound(live, "alive", "phase") else None
    start, last = _last(events, "start") or {}, recent[-1] if recent else {}
    is_dead = has_died(run_dir / CLAIM_FILE)
    state = run_state(events, None if is_dead else live, now)
    is_gone = is_dead or (state != "running" and now - start.get("time", 0) > _SILENT_SECONDS)
    if crash := uncounted_crash(events) if is_gone or state == "error" else None:
        ledger = replace(ledger, failures=ledger.failures + 1)
    remaining = seconds_left(recent, start.get("total_tokens"))
    counts = Counter(event["event"] for event in events)
    return {
        "run": str(run_dir),
        "state": state,
        "phase": live["phase"] if live and state == "running" else None,
        "silent_seconds": max(now - max(events[-1]["time"] if events else 0, live["alive"] if live else 0), 0.0),
        "step": last.get("step", start.get("step") or 0),
        "stage_start": start.get("stage_start") or 0,
        "total_steps": start.get("total_steps"),
        "tokens": last.get("tokens"),
        "total_tokens": start.get("total_tokens"),
        "loss": last.get("loss"),
        "tokens_per_second": typical(recent, "tokens_per_second"),
        "mfu": typical(recent, "mfu"),
        "expert_load_max": typical(recent, "expert_load_max"),
        "grad_norm": last.get("grad_norm"),
        "step_seconds": typical(recent, "step_seconds"),
        "slowest_rank_seconds": typical(recent, "slowest_rank_seconds"),
        "device_memory_bytes": last.get("device_memory_bytes"),
        "last_verified": _aged(_last_verified(run_dir), now),
        "last_local": _aged(_last_local(run_dir, events), now),
        "last_archived": _aged(last_archived(events), now),
        "remaining_seconds": remaining,
        "expected_finish": now + remaining if remaining is not None and state == "running" else None,
        "goodput": ledger.goodput,
        "ledger": ledger.to_json(),
        "last_failure": redact_values(crash or _last(events, "attempt_failed")),
        "stragglers": stragglers(events),
        "forecast": or_else(lambda: distance_from_forecast(run_dir, start), None),
        "save_interval": _in_seconds(start.get("save_every"), recent, events),
        "archive_interval": _in_seconds(start.get("archive_every"), recent, events),
        "first_step": next((event.get("step") or 0 for event in events if event["event"] == "start"), 0),
        "alerts": {name: counts[name] for name in ALERTS},
    }


def read_statuses(run_dirs: Iterable[Path]) -> list[dict[str, Any]]:
    """The status of each run. One that cannot be read, perhaps since it has not started, has only an `error`."""
    reports = []
    for run_dir in run_dirs:
        try:
            reports.append(read_status(run_dir, time.time()))
        except (LongstrideError, OSError) as error:
            reports.append({"run": str(run_dir), "error": str(error)})
    return reports


def uncounted_crash(events: Sequence[Record]) -> Record | None:
    """The crash of a job that is gone, if the ledger lacks it. With no supervisor, only the next start records it."""
    if count_failures([*events, {"event": "start"}]) == count_failures(events):
        return None
    return {"cause": "The job ended without recording why. See its output."} | (_last(events, "start", "stop") or {})


def stragglers(events: Sequence[Record]) -> dict[str, str]:
    """The hosts of the last launch that are still slow and in the job, each with the evidence."""
    slow: dict[str, str] = {}
    for event in events:
        if event["event"] == "launch":
            slow.clear()
        elif event["event"] == "straggler":
            slow[str(event.get("host"))] = event.get("cause", "")
        elif event["event"] in ("straggler_recovered", "host_replaced"):
            slow.pop(str(event.get("host")), None)
    return slow


def run_state(events: Sequence[Record], live: Record | None, now: float) -> str:
    """`running`, `starting`, `down`, `gave up`, or the outcome with which the job last stopped."""
    turn = _last(events, "launch", "start", "stop", "attempt_failed", "gave_up") or {"event": "launch", "time": 0}
    if live and abs(now - live["alive"]) < _SILENT_SECONDS and turn["event"] != "stop":
        return "running" if turn["event"] == "start" or live["alive"] > turn["time"] else "down"
    ended = _last(events, "launch", "start", "launch_ended") or {}
    if turn["event"] == "stop":  # A job that has saved for its requeue may still fail to get it.
        return "error" if turn["outcome"] == "preempted" and ended.get("exit") == Exit.CRASH else str(turn["outcome"])
    if turn["event"] == "launch" and "exit" in ended:
        return {Exit.DONE: "stopped", Exit.PREEMPTED: "preempted"}.get(ended["exit"], "error")
    return {"launch": "starting", "gave_up": "gave up"}.get(turn["event"], "down")


def typical(recent: Sequence[Record], metric: str) -> float | None:
    """The median, so that a step that ran beside a save does not count."""
    values = [float(record[metric]) for record in recent if record.get(metric)]
    return median(values) if values else None


def seconds_left(recent: Sequence[Record], total_tokens: int | None) -> float | None:
    rate = typical(recent, "tokens_per_second")
    left = max(total_tokens - (recent[-1].get("tokens") or 0), 0) / rate if rate and total_tokens else None
    return left if left is not None and 0 <= left < LATEST_TIME else None


def last_archived(events: Sequence[Record]) -> tuple[int, float] | None:
    """The step and time of the newest archive copy that still stands. It reads events: the archive may be slow."""
    copies: list[tuple[int, float]] = []
    for event in events:
        if event["event"] == "archived":
            copies.append((event["step"], event["time"]))
        elif event["event"] == "rewound":
            copies = [copy for copy in copies if copy[0] <= event["step"]]
    return max(copies, default=None)


def _in_seconds(every: object, recent: Sequence[Record], events: Sequence[Record]) -> float | None:
    """A recorded save interval in seconds, at the present speed. None if it is `never`, or is not known yet."""
    if every == "auto":
        return interval if isinstance(interval := (_last(events, "save_cost") or {}).get("interval"), float) else None
    try:
        span = parse_span(str(every), time=True)
    except ValueError:
        return None
    step, rate = typical(recent, "step_seconds"), typical(recent, "tokens_per_second")
    return {"steps": step and span.amount * step, "tokens": rate and span.amount / rate}.get(span.unit, span.seconds)


def _last_verified(run_dir: Path) -> tuple[int, float] | None:
    if read_lineage(Folder(str(run_dir))) is None:
        return None
    sealed = [(listed.step, listed.sealed_at) for listed in list_checkpoints(run_dir, archive=False)]
    return max(((step, at) for step, at in sealed if at is not None), default=None)


def _last_local(run_dir: Path, events: Sequence[Record]) -> tuple[int, float] | None:
    lineage = read_lineage(Folder(str(run_dir)))
    listed = {found.step for found in LocalTier(run_dir).steps(lineage)} if lineage else set()
    saves = (event for event in reversed(events) if event["event"] == "saved_locally" and event["step"] in listed)
    return next(((event["step"], event["time"]) for event in saves), None)


def _aged(checkpoint: tuple[int, float] | None, now: float) -> dict[str, float] | None:
    return None if checkpoint is None else {"step": checkpoint[0], "age_seconds": max(now - checkpoint[1], 0.0)}


def _last(events: Sequence[Record], *names: str) -> Record | None:
    return next((event for event in reversed(events) if event["event"] in names), None)
