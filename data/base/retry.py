"""Retries with back-off, for reads and writes of storage."""

import logging
import random
import time
from collections.abc import Callable
from typing import TypeVar

from longstride.data.base.errors import LongstrideError
from longstride.data.base.redaction import redact

log = logging.getLogger(__name__)
T = TypeVar("T")
READ_PATIENCE = 10.0
"""Seconds for which a failing read of a checkpoint is tried again."""


def retrying(what: str, action: Callable[[], T], *, patience: float) -> T:
    """Run `action`, and again with back-off while it fails, for up to `patience` seconds; then raise its last error.

    Stores raise many kinds of exception, so all are retried except Longstride's own errors and a missing file.
    """
    deadline, wait = time.monotonic() + patience, 0.1
    while True:
        try:
            return action()
        except (LongstrideError, FileNotFoundError):
            raise
        except Exception as error:
            if time.monotonic() + wait > deadline:
                raise
            log.warning(
                "%s failed (%s); trying again in %.1f s", what, redact(f"{type(error).__name__}: {error}"), wait
            )
            time.sleep(wait * random.uniform(0.8, 1.0))  # Jitter keeps thousands of hosts from retrying in step.
            wait = min(2 * wait, 10.0)
