"""Collects this process's requests to save or stop. They travel in the next step, so all ranks act together."""

import contextlib
import enum
import logging
import os
import signal
import threading
import time
from pathlib import Path
from types import FrameType
from typing import Any, Self

from longstride.trainer.config import RunConfig

log = logging.getLogger(__name__)
STOP_FILE, SAVE_FILE, TRACE_FILE = "STOP", "SAVE", "TRACE"
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
_LOOK_EVERY = 1.0


class LoopRequest(enum.IntFlag):
    """What a process asks of the training loop. The step ORs these bits over all processes."""

    SAVE = 1
    PREEMPT = 2
    """Save and exit 75."""
    STOP = 4
    """Save and exit 0."""
    FAIL = 8
    """This process has an error that the others must hear of."""
    SAVE_LOCALLY = 16
    STOP_SOON = 32
    """A callback's stop, which takes effect at a fixed step however early a process reads it."""


class RequestFile:
    """A file that asks for something once. It stays until that is done, so the request outlives a crash."""

    def __init__(self, path: Path) -> None:
        self._path, self._next_look, self._is_taken = path, 0.0, False
        self._seen: int | None = None
        self._served: int | None = None
        """`_seen` and `_served` are modification times, so touching the file again makes a new request."""

    def is_waiting(self) -> bool:
        if (now := time.monotonic()) >= self._next_look:
            self._next_look, self._seen = now + _LOOK_EVERY, self._touched()
        return self._seen not in (None, self._served)

    def take(self) -> None:
        """Note that work on the waiting request has begun."""
        if self._seen not in (None, self._served):
            self._served, self._is_taken = self._seen, True

    def finish(self) -> None:
        if self._is_taken and self._touched() == self._served:
            with contextlib.suppress(OSError):
                self._path.unlink()
        self._is_taken = False

    def _touched(self) -> int | None:
        try:
            return self._path.stat().st_mtime_ns
        except OSError:
            return None


class StopRequests:
    """Within `with`, SIGTERM, SIGINT and SIGUSR1 ask for a stop instead of ending the process."""

    def __init__(self, config: RunConfig) -> None:
        self.file = Path(config.dir) / STOP_FILE
        self._ends_at = None if config.time_limit is None else time.monotonic() + config.time_limit
        self._wanted = LoopRequest(0)
        self._next_look = 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._on_signal) for number in _SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def wanted(self, *, leader: bool) -> LoopRequest:
        """Only the leader looks at the clock and the shared disk, and at the disk only once a second."""
        now = time.monotonic()
        if leader and self._ends_at is not None and now >= self._ends_at:
            log.info("run.time_limit is reached: saving, then stopping.")
            self._wanted, self._ends_at = self._wanted | LoopRequest.PREEMPT, None
        if leader and now >= self._next_look and LoopRequest.STOP not in self._wanted:
            self._next_look = now + _LOOK_EVERY
            if os.path.exists(self.file):
                log.info("Found %s: saving, then stopping.", self.file)
                self._wanted |= LoopRequest.STOP
        return self._wanted

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        self._wanted |= LoopRequest.PREEMPT
        hurry = " Ctrl-\\ quits without saving." if number == signal.SIGINT else ""
        with contextlib.suppress(OSError):  # Not through logging, whose stream this may have interrupted.
            os.write(2, f"{signal.Signals(number).name}: saving, then stopping.{hurry}\n".encode())
