"""Decides when to save, and works out the Young-Daly interval for `checkpoint.every: auto`. Imports no JAX."""

import math
import statistics
from collections import deque
from dataclasses import dataclass, replace
from pathlib import Path

from longstride.data.base.units import Span
from longstride.trainer.checkpoint.format.lineage import FALL_BACK
from longstride.trainer.config.checkpoint import CheckpointConfig
from longstride.trainer.metrics.events import Record, read_events, read_record

DOCTOR_FILE = "doctor.json"
_UNMEASURED_COST = 10.0


def young_daly(cost: float, mtbf: float) -> float:
    """The seconds between saves that waste the least, if each costs `cost` and failures come every `mtbf`."""
    return math.sqrt(2 * cost * mtbf) - cost if cost < mtbf / 2 else mtbf


def wasted_share(interval: float, cost: float, mtbf: float) -> float:
    """The share of time lost to saving and to steps that are repeated after failures, to first order."""
    return interval / (2 * mtbf) + cost / interval


def crosses(every: Span | str, before: tuple[int, int], after: tuple[int, int]) -> bool:
    """Whether the run passed a multiple of `every` between two (step, tokens). False if `every` is a time."""
    if not isinstance(every, Span) or every.unit == "seconds":
        return False
    which = 0 if every.unit == "steps" else 1
    return after[which] // every.amount > before[which] // every.amount


@dataclass
class FailureHistory:
    """The run's training time, failures and cost of a save, over all its jobs."""

    running_seconds: float = 0.0
    failures: int = 0
    save_cost: float = _UNMEASURED_COST
    save_seconds: float = 0.0

    @classmethod
    def from_events(cls, events: list[Record], doctor: Record) -> "FailureHistory":
        seen = cls(0.0, 0, doctor.get("save_stall_seconds") or _UNMEASURED_COST, doctor.get("save_seconds") or 0.0)
        running, last_time = False, 0.0
        for event in events:
            if event["event"] == "start":
                seen.failures += running
            elif running:
                seen.running_seconds += max(event["time"] - last_time, 0.0)
            if event["event"] == "stop" and event.get("outcome") == "error":
                seen.failures += 1
            if event["event"] in ("start", "stop"):
                running = event["event"] == "start"
            if event["event"] == "save_cost":
                seen.save_cost, seen.save_seconds = event["lost_seconds"], event["save_seconds"]
            last_time = event["time"]
        seen.failures += running
        return seen

    @classmethod
    def of_run(cls, run_dir: Path) -> "FailureHistory":
        return cls.from_events(read_events(run_dir), read_record(run_dir / DOCTOR_FILE) or {})

    def interval(self, assumed_mtbf: float) -> float:
        """The assumed time between failures counts as one failure seen, so the run's own record soon outweighs it."""
        mtbf = (assumed_mtbf + self.running_seconds) / (1 + self.failures)
        return max(young_daly(self.save_cost, mtbf), self.save_seconds)


class SaveClock:
    """Says when a cadence in wall time asks for a save, and measures the training time that each save costs."""

    def __init__(self, config: CheckpointConfig, history: FailureHistory) -> None:
        self._config, self._history = config, history
        self.local: SaveClock | None = None
        """The local tier's clock, which this clock advances along with itself."""
        self._since_save = 0.0
        self._usual_steps: deque[float] = deque(maxlen=21)
        self._lost: float | None = None

    @classmethod
    def of_run(cls, config: CheckpointConfig, run_dir: Path | None) -> "SaveClock":
        history = FailureHistory.of_run(run_dir) if run_dir else FailureHistory()
        if config.local.dir is None or run_dir is None:
            return cls(config, history)
        return cls.with_local_tier(config, history, read_events(run_dir))

    @classmethod
    def with_local_tier(cls, config: CheckpointConfig, history: FailureHistory, events: list[Record]) -> "SaveClock":
        """With a local tier, the run folder is needed only after a failure that loses every local copy. Its clock keeps
        running across restarts, or frequent restarts would delay its save for ever. The first local save is due at
        once, so that its cost gets measured."""
        fall_backs = sum(event["event"] == "rewound" and event.get("reason") == FALL_BACK for event in events)
        mtbf = config.mean_time_between_failures / config.local.lost_share
        clock = cls(
            config.model_copy(update={"mean_time_between_failures": mtbf}), replace(history, failures=fall_backs)
        )
        sealed = max((place for place, event in enumerate(events) if event["event"] == "sealed"), default=0)
        clock._since_save = (
            history.running_seconds - FailureHistory.from_events(events[: sealed + 1], {}).running_seconds
        )
        last = next((event for event in reversed(events) if event["event"] == "saved_locally"), {})
        own = replace(history, save_cost=last.get("blocked_seconds") or 0.0, save_seconds=0.0)
        clock.local = cls(config.model_copy(update={"every": config.local.every}), own)
        return clock

    @property
    def interval(self) -> float:
        every = self._config.every
        if every == "auto":
            return self._history.interval(self._config.mean_time_between_failures)
        return every.seconds if isinstance(every, Span) and every.unit == "seconds" else math.inf

    @property
    def due(self) -> bool:
        return self._since_save >= self.interval

    def save_started(self, blocked_seconds: float) -> None:
        self._since_save, self._lost = 0.0, blocked_seconds

    def passed(self, seconds: float) -> None:
        """Counts wall time that went to something other than a step."""
        self._add(seconds)
        if self.local:
            self.local.passed(seconds)

    def step_done(self, seconds: float) -> None:
        self._add(seconds)
        if self.local:
            self.local.step_done(seconds)
        if self._lost is None:
            self._usual_steps.append(seconds)
        elif self._usual_steps:
            self._lost += seconds - statistics.median(self._usual_steps)

    def save_finished(self, save_seconds: float) -> float | None:
        """Returns, once for each save, the training time that it cost: the stall, and the slowing of steps."""
        lost, self._lost = self._lost, None
        if lost is None:
            return None
        self._history.save_cost, self._history.save_seconds = max(lost, 0.001), save_seconds
        return self._history.save_cost

    def _add(self, seconds: float) -> None:
        self._since_save += seconds
        self._history.running_seconds += seconds
