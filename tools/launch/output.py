"""Writes the supervisor's output, which includes rank 0's. A blocked terminal, pipe or file never holds it up."""

import contextlib
import logging
import logging.handlers
import queue
import re
import time
from collections.abc import Iterator

log = logging.getLogger(__name__)
_MOST_WAITING = 10_000
_MUTE_SECONDS = 5.0
_CRASH_OUTPUT = re.compile(r"error: |Traceback \(|Fatal Python error|terminate called|[EF]\d{4} ")


class OutputRelay:
    """Shows rank 0's output, except a crash. That may only follow from another rank's, which the verdict will show.

    A line that starts with `error: ` counts as a crash, so a rank must log whatever it survives as a warning.
    """

    _muted_until = 0.0

    def show(self, text: str) -> None:
        for line in text.splitlines():
            if _CRASH_OUTPUT.match(line):
                self._muted_until = time.monotonic() + _MUTE_SECONDS
            if time.monotonic() >= self._muted_until and not line.startswith("[Gloo]"):
                log.info("%s", line)


class _DroppingHandler(logging.handlers.QueueHandler):
    dropped = 0

    def enqueue(self, record: logging.LogRecord) -> None:
        assert isinstance(self.queue, queue.Queue)
        if self.queue.qsize() < _MOST_WAITING:
            self.queue.put(record)
        else:
            self.dropped += 1


@contextlib.contextmanager
def logging_in_background() -> Iterator[None]:
    """Within the block, another thread writes the log. Leaving it waits until that is done."""
    logger, waiting = logging.getLogger("longstride"), queue.Queue[logging.LogRecord]()
    handlers, handler = logger.handlers, _DroppingHandler(waiting)
    writer = logging.handlers.QueueListener(waiting, *handlers)
    logger.handlers = [handler]
    writer.start()
    try:
        yield
    finally:
        writer.stop()
        logger.handlers = handlers
        if handler.dropped:
            logger.warning("%d lines were dropped while the output was blocked.", handler.dropped)
