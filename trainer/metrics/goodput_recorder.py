"""Records where a process's time goes, as `ledger` events.

Each event covers one stretch of time. The stretch that is still open is kept in `activity.json`, where `status` sees it
and where the next start finds it after a crash. Time is booked only when the training thread moves on, so the time of
a hang is never booked, and counts as downtime.
"""

import contextlib
import os
import threading
import time
from collections import defaultdict
from pathlib import Path

from longstride.data.base.errors import InputError
from longstride.trainer.metrics.events import Events, Record, encode_record, or_else, read_record
from longstride.trainer.metrics.fields import is_sound_stretch

ACTIVITY_FILE = "activity.json"
LEDGER_VERSION = 1
_REFRESH_SECONDS = 1.0
_STRETCH_SECONDS = 120.0


class GoodputRecorder:
    def __init__(self, phase: str) -> None:
        self._clock_offset = time.time() - time.monotonic()
        self._since = self._noted = self._now()
        self._seconds: dict[str, float] = defaultdict(float)
        self._phase, self._from_step, self._step = phase, 0, 0
        self._first_step: Record = {}
        self._has_stepped = False
        self._events, self._path = Events(None), Path()
        self._lock, self._closed = threading.RLock(), threading.Event()
        self._thread: threading.Thread | None = None

    def note(self, phase: str, step: int | None) -> None:
        with self._lock:
            now = self._now()
            self._seconds[self._phase] += now - self._noted
            self._noted, self._phase = now, phase
            if self._thread is not None and not self._has_stepped and (step or 0) > self._step:
                self._has_stepped, self._first_step = True, {"first_step": self._stretch()["seconds"]}
            # A step can only rise within a stretch: `begin` starts a new one when the run goes back.
            self._step = max(self._step, step or 0)

    def begin(self, events: Events, run_dir: Path, step: int) -> None:
        self._events, self._path = events, run_dir / ACTIVITY_FILE
        if self._thread is None:
            self._from_step = step
            if left_open := or_else(lambda: read_open_stretch(run_dir), None):
                self._record(left_open)
            self._thread = threading.Thread(target=self._refresh, name="goodput", daemon=True)
            self._thread.start()
        self._record(self._cut(next_step=step))

    def close(self, outcome: str) -> None:
        if self._thread is not None:
            self._closed.set()
            self._thread.join()
            self._record(self._cut() | {"outcome": outcome})
            with contextlib.suppress(OSError):
                self._path.unlink()

    def _now(self) -> float:
        return time.monotonic() + self._clock_offset

    def _stretch(self) -> Record:
        with self._lock:
            return {
                "version": LEDGER_VERSION,
                "since": round(self._since, 4),
                "until": round(self._noted, 4),
                "from_step": self._from_step,
                "step": self._step,
                "seconds": {phase: round(seconds, 4) for phase, seconds in self._seconds.items()},
                **self._first_step,
            }

    def _cut(self, next_step: int | None = None) -> Record:
        with self._lock:
            stretch = self._stretch()
            self._since, self._first_step = self._noted, {}
            self._from_step = self._step = self._step if next_step is None else next_step
            self._seconds.clear()
            return stretch

    def _record(self, stretch: Record) -> None:
        self._events.write("ledger", **stretch)

    def _refresh(self) -> None:
        partial = self._path.with_name(f".{ACTIVITY_FILE}.partial")
        while True:
            if self._has_stepped and self._noted - self._since >= _STRETCH_SECONDS:
                self._record(self._cut())
            with contextlib.suppress(OSError):  # The next event reports a store that stays broken.
                partial.write_bytes(encode_record(self._stretch() | {"alive": self._now(), "phase": self._phase}))
                os.replace(partial, self._path)
            if self._closed.wait(_REFRESH_SECONDS):
                return


def read_open_stretch(run_dir: Path) -> Record | None:
    stretch = read_record(run_dir / ACTIVITY_FILE, is_sound_stretch)
    return stretch and check_version(stretch, run_dir / ACTIVITY_FILE)


def check_version(stretch: Record, where: Path) -> Record:
    if stretch["version"] > LEDGER_VERSION:
        raise InputError(
            f"{where} holds version {stretch['version']} of the goodput ledger, and this Longstride reads up to "
            f"version {LEDGER_VERSION}. Upgrade Longstride."
        )
    return stretch
