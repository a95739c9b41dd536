"""The base class of the trackers: a sink whose thread follows metrics.jsonl and eval.jsonl.

The files are the queue, so a step never waits for a tracker, and a tracker gets later whatever it has missed. Steps
that were taken again are told by their records' times, so hosts' clocks must agree to within the time of a restart.
"""

import itertools
import json
import logging
import math
import threading
from pathlib import Path
from typing import NamedTuple

from longstride.data.base.redaction import redact
from longstride.trainer.metrics.events import Record, decode_record
from longstride.trainer.metrics.sinks import Sink, SinkContext, TrackerStatus, curves
from longstride.trainer.metrics.step_log import EVAL_FILE, METRICS_FILE, last_step_made_by, records_after

log = logging.getLogger(__name__)
Point = tuple[Record, dict[str, float]]
"""A record, and its numbers by the name of their curve."""
FILES = {"train": METRICS_FILE, "eval": EVAL_FILE}
_RETRY_SECONDS = 15.0
_BATCH = 200
_threads: dict[tuple[str, Path], threading.Thread] = {}
"""The latest thread of each tracker and run. After a rewind it may still be working, and the next must wait for it."""


class Sent(NamedTuple):
    """The last steps that a tracker has been sent. It is stored with the points, so that both are lost together."""

    train: int = 0
    eval: int = 0
    time: float = math.inf
    """The time of the last training record sent. A newer record of the same step means that the run went back."""

    def encode(self) -> str:
        return json.dumps({"version": 1, **self._asdict(), "time": min(self.time, 1e30)})

    @classmethod
    def decode(cls, text: str | bytes) -> "Sent":
        """A damaged text counts as nothing sent, so everything is sent again."""
        match decode_record(text.encode() if isinstance(text, str) else text):
            case {"version": 1, "train": int(train), "eval": int(evaluated), "time": float(time)}:
                return cls(train, evaluated, time)
        return cls()

    @classmethod
    def read(cls, path: Path) -> "Sent":
        return cls.decode(path.read_bytes() if path.exists() else b"")


class Follower(Sink):
    name: str
    """The tracker's key in the `log:` section."""
    poll_seconds, close_seconds = 2.0, 5.0

    def __init__(self, context: SinkContext) -> None:
        super().__init__(context)
        self.settings = getattr(context.config.log, self.name)
        self.wait_seconds = context.config.log.tracker_wait
        self._closing, self._key = threading.Event(), (self.name, context.run_dir)
        self._ending: TrackerStatus = "failed"
        self._has_ended = False
        if self.settings:
            before = _threads.get(self._key)
            self._thread = _threads[self._key] = threading.Thread(target=self._follow, args=(before,), daemon=True)
            self._thread.start()

    def connect(self) -> Sent:
        """Opens the tracked run, or makes it."""
        raise NotImplementedError

    def go_on_after(self, step: int) -> None:
        """Called once, before any point is sent. The tracker's points after `step` are out of date."""

    def send(self, points: list[Point], sent: Sent) -> None:
        """Stores the points, and then `sent`."""
        raise NotImplementedError

    def disconnect(self, ending: TrackerStatus, sent: Sent) -> None:
        raise NotImplementedError

    def flush(self, ending: TrackerStatus = "finished") -> None:
        self._end(self.wait_seconds, ending)

    def close(self) -> None:
        self._end(min(self.wait_seconds, self.close_seconds), "failed")

    def _end(self, seconds: float, ending: TrackerStatus) -> None:
        if self.settings and not self._closing.is_set():
            self._ending = ending
            self._closing.set()
            self._thread.join(seconds)
            if not self._has_ended:
                log.warning("%s is still behind. The next start sends the rest, even if the run is done.", self.name)

    def _follow(self, before: threading.Thread | None) -> None:
        if before:
            before.join()
        is_last = is_down = is_open = False
        while not is_last:
            is_last = self._closing.is_set()
            try:
                if not is_open:
                    self._sent = self._still_true(self.connect())
                    self.go_on_after(self._sent.train)
                    is_open = True
                self._catch_up()
                if is_last:
                    self.disconnect(self._ending, self._sent)
                    self._has_ended = True
                is_down = False
            except Exception as error:
                if not is_down:
                    cause = redact(f"{type(error).__name__}: {error}")
                    log.warning("Training goes on while %s fails, and it is tried again: %s", self.name, cause)
                is_down = True
            self._closing.wait(_RETRY_SECONDS if is_down else self.poll_seconds)

    def _still_true(self, sent: Sent) -> Sent:
        """Drops from `sent` the steps that the run has taken again while the tracker was down or turned off."""
        step = last_step_made_by(self.context.run_dir / METRICS_FILE, min(sent.train, self.context.step), sent.time)
        return Sent(step, min(sent.eval, step), sent.time)

    def _catch_up(self) -> None:
        for group, file in FILES.items():
            records = records_after(self.context.run_dir / file, getattr(self._sent, group))
            # Once another thread has taken over, the files hold another history.
            while (batch := list(itertools.islice(records, _BATCH))) and _threads[self._key] is self._thread:
                last = batch[-1]
                if group == "train":
                    sent = self._sent._replace(train=last["step"], time=float(last.get("time") or math.inf))
                else:
                    sent = self._sent._replace(eval=last["step"])
                self.send(
                    [(record, curves(group, record) | {f"{group}/step": record["step"]}) for record in batch], sent
                )
                self._sent = sent
