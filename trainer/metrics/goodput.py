"""The goodput ledger: where a run's wall time went, added up from `events.jsonl` across all its starts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from longstride.trainer.metrics.events import EVENTS_FILE, Record, read_events
from longstride.trainer.metrics.goodput_recorder import check_version, read_open_stretch

CATEGORIES = {
    "useful": "useful steps",
    "recomputed": "recomputed steps",
    "save_stalls": "save stalls",
    "data_waits": "data waits",
    "evaluation": "evaluation",
    "compilation": "compilation",
    "restore": "restore",
    "startup": "start-up",
    "downtime": "downtime",
}
_CATEGORY_OF_PHASE = {
    "start": "startup",
    "join": "startup",
    "restore": "restore",
    "compile": "compilation",
    "data": "data_waits",
    "step": "useful",
    "save": "save_stalls",
    "finish": "save_stalls",
    "evaluate": "evaluation",
}
_RESTART_PHASES = {"join": "join", "start": "startup", "restore": "restore", "compile": "compilation"}


@dataclass(frozen=True)
class Ledger:
    seconds: dict[str, float]
    """Seconds by category. They add up to the time from the first start to the last sign of life."""
    useful_steps: int
    recomputed_steps: int
    """Steps whose result was lost to a failure or abandoned by going back."""
    failures: int
    restarts: list[dict[str, float]] = field(default_factory=list)
    """The seconds of each recovery from a failure, by phase. They are counted in the categories too."""

    @property
    def wall_seconds(self) -> float:
        return sum(self.seconds.values())

    @property
    def goodput(self) -> float:
        return self.seconds["useful"] / self.wall_seconds if self.wall_seconds else 0.0

    def to_json(self) -> dict[str, Any]:
        counts = {"useful_steps": self.useful_steps, "recomputed_steps": self.recomputed_steps}
        trouble = {"failures": self.failures, "restarts": self.restarts}
        return {"wall_seconds": self.wall_seconds, "seconds": self.seconds, **trouble, **counts}


@dataclass
class _Work:
    """Steps `after + 1` to `step`, and the time that they took."""

    after: int
    step: int
    seconds: float


def read_ledger(run_dir: Path, events: Sequence[Record] | None = None) -> Ledger:
    still_open = read_open_stretch(run_dir)
    events = read_events(run_dir) if events is None else events
    stretches = [check_version(event, run_dir / EVENTS_FILE) for event in events if event["event"] == "ledger"]
    stretches += [still_open] if still_open else []
    return replace(add_up(stretches, count_failures(events)), restarts=split_restarts(stretches, events))


def split_restarts(stretches: Iterable[Record], events: Iterable[Record]) -> list[dict[str, float]]:
    """Times each restart by phase, from the last progress before the failure to the end of the next first step."""
    notices = [event["noticed"] for event in events if event["event"] == "attempt_failed" and event.get("noticed")]
    ordered, restarts = list(_without_repeats(stretches)), []
    for lost, start, steps in zip(ordered, ordered[1:], ordered[2:], strict=False):
        noticed = next((at for at in notices if lost["since"] < at <= start["since"]), None)
        if noticed is not None and (first := steps.get("first_step")):
            noticed = max(noticed, lost["until"])
            phases = {"detection": noticed - lost["until"], "relaunch": max(start["since"] - noticed, 0.0)}
            phases |= dict.fromkeys([*_RESTART_PHASES.values(), "first_step"], 0.0)
            for phase, spent in (*start["seconds"].items(), *first.items()):
                phases[_RESTART_PHASES.get(phase, "first_step")] += spent
            restarts.append(phases)
    return restarts


def add_up(stretches: Iterable[Record], failures: int = 0) -> Ledger:
    """Sums the ledger's stretches of time. Gaps are downtime. A stretch from an earlier step undoes the later work."""
    seconds = dict.fromkeys(CATEGORIES, 0.0)
    standing: list[_Work] = []
    until, recomputed_steps = None, 0
    for stretch in _without_repeats(stretches):
        # If a clock jumped ahead and was then corrected, the negative gap cancels the false downtime.
        seconds["downtime"] = max(seconds["downtime"] + (0.0 if until is None else stretch["since"] - until), 0.0)
        until = stretch["until"]
        lost = _undo(standing, stretch["from_step"])
        recomputed_steps += lost.step - lost.after
        seconds["recomputed"] += lost.seconds
        seconds["useful"] = max(seconds["useful"] - lost.seconds, 0.0)
        for phase, spent in stretch["seconds"].items():
            seconds[_CATEGORY_OF_PHASE.get(phase, "downtime")] += spent
        # A process may save a step in the last second of its life, which no stretch shows.
        after = standing[-1].step if standing else stretch["from_step"]
        standing.append(_Work(after, stretch["from_step"], 0.0))
        standing.append(_Work(stretch["from_step"], stretch["step"], stretch["seconds"].get("step", 0.0)))
    return Ledger(seconds, sum(work.step - work.after for work in standing), recomputed_steps, failures)


def count_failures(events: Iterable[Record]) -> int:
    """Counts the jobs that ended in an error or without a `stop`, and attempts that failed before their `start`."""
    failures, is_open = 0, False
    for event in events:
        if event["event"] == "start":
            failures, is_open = failures + is_open, True
        elif event["event"] == "attempt_failed":
            failures, is_open = failures + 1, False
        elif event["event"] == "stop" and event.get("outcome") != "error":
            is_open = False
    return failures


def _undo(standing: list[_Work], step: int) -> _Work:
    """Take out the work after `step`, and return it. Within a stretch all steps count as equally long."""
    lost = _Work(0, 0, 0.0)
    while standing and standing[-1].step > step:
        work = standing.pop()
        steps = work.step - max(work.after, step)
        seconds = work.seconds * steps / (work.step - work.after) if work.step > work.after else work.seconds
        lost.step, lost.seconds = lost.step + steps, lost.seconds + seconds
        if work.after < step:
            standing.append(_Work(work.after, step, work.seconds - seconds))
    return lost


def _without_repeats(stretches: Iterable[Record]) -> Iterable[Record]:
    """Drops duplicates: a stretch may be read both while it was open and once it was closed."""
    longest: dict[float, Record] = {}
    for stretch in stretches:
        if stretch["until"] >= longest.get(stretch["since"], stretch)["until"]:
            longest[stretch["since"]] = stretch
    return longest.values()
