"""Ends a process that has no supervisor when it stays in one phase past the deadline."""

import contextlib
import faulthandler
import math
import os
import signal
import threading
import time
from collections.abc import Callable

from longstride.data.base.errors import Exit
from longstride.trainer.distributed.heartbeat import Heartbeat, explain_stall

_STDERR = 2
_TICK = 0.25
_LINGER = 2.0
_ALARM_MARGIN = 10


class Watchdog:
    def __init__(self, rank: int, current: Callable[[], Heartbeat]) -> None:
        self._rank, self._current = rank, current
        self._closed = threading.Event()
        # A call that hangs while it holds the interpreter's lock stops this thread too, so SIGALRM is the
        # fallback. It is off on a terminal, where it would kill a job that was only suspended with Ctrl-Z.
        self._has_alarm = signal.getsignal(signal.SIGALRM) == signal.SIG_DFL and not os.isatty(_STDERR)
        if self._has_alarm:
            faulthandler.register(signal.SIGALRM, file=_STDERR, chain=True)
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()

    def arm(self, heartbeat: Heartbeat) -> None:
        if self._has_alarm:
            signal.alarm(min(math.ceil(heartbeat.deadline) + _ALARM_MARGIN, 2**31 - 1))

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        if self._has_alarm:
            signal.alarm(0)
            faulthandler.unregister(signal.SIGALRM)

    def _watch(self) -> None:
        seen, waited = self._current(), 0.0
        while not self._closed.wait(_TICK):  # Counting ticks leaves out the time that the process was suspended.
            heartbeat = self._current()
            seen, waited = heartbeat, waited + _TICK if heartbeat is seen else 0.0
            if waited > heartbeat.deadline:
                self._end(heartbeat)

    def _end(self, heartbeat: Heartbeat) -> None:
        with contextlib.suppress(OSError):
            os.write(_STDERR, f"error: Rank {self._rank} {explain_stall(heartbeat)} Its stacks:\n".encode())
            faulthandler.dump_traceback(file=_STDERR)
        time.sleep(_LINGER)  # The ranks that wait for this one reach their deadline too, and show their stacks.
        os._exit(Exit.CRASH)
