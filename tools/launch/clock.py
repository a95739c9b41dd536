"""The clock by which the supervisor times a host's silence.

It stops while the supervisor is suspended or shared storage does not answer, so that no host is blamed for that.
"""

import contextlib
import logging
import math
import os
import threading
import time
from pathlib import Path

from longstride.trainer.config.launch import LaunchConfig

log = logging.getLogger(__name__)
_PROBE_SECONDS = 0.25
_SHORTEST_PAUSE = 1.0


class SupervisorClock:
    """Counts the seconds in which the supervisor was running and the storage under `folder` answered it."""

    def __init__(self, folder: Path, config: LaunchConfig) -> None:
        self.seconds = 0.0
        self._folder, self._config = folder, config
        self._ticked = self._answered = self._running = time.monotonic()
        self._pause, self._excused_until = "", -math.inf
        self._closed = threading.Event()
        threading.Thread(target=self._probe, name="storage-probe", daemon=True).start()

    @property
    def recent_pause(self) -> str | None:
        """The cause of a pause that has just ended, if it was long enough to make a healthy host miss a deadline."""
        return self._pause if self.seconds <= self._excused_until else None

    def tick(self) -> None:
        """Advance the clock. Call it several times a second."""
        now, config = time.monotonic(), self._config
        elapsed, self._ticked = now - self._ticked, now
        if elapsed > _SHORTEST_PAUSE:
            pause, self._answered = "the supervisor itself was held up", now
        elif now - self._answered > _SHORTEST_PAUSE:
            pause = f"the storage under {self._folder} did not answer"
        else:
            self.seconds, self._running = self.seconds + elapsed, now
            return
        if now - self._running > config.deadlines.save:  # It may be this host's mount alone, so do not wait for ever.
            self.seconds += elapsed
        if now - self._running > min(config.heartbeat_timeout, config.deadlines.step, config.deadlines.data) / 2:
            if self.recent_pause is None:
                log.warning("The hosts' silence does not count for now, as %s.", pause)
            self._pause, self._excused_until = pause, self.seconds + config.heartbeat_timeout

    def close(self) -> None:
        self._closed.set()

    def _probe(self) -> None:
        while not self._closed.wait(_PROBE_SECONDS):
            with contextlib.suppress(OSError):  # An error is an answer too.
                os.utime(self._folder)  # No cache answers this: it goes to the server.
            self._answered = time.monotonic()
