"""Captures XLA's messages while it compiles. XLA writes them straight to the process's stderr."""

import contextlib
import logging
import os
import sys
import tempfile
from collections.abc import Iterator

log = logging.getLogger(__name__)

_NOISE = ("Could not find cuda drivers", "before absl::InitializeLog")


def count_rematerializations(messages: list[str]) -> int:
    return sum("involuntary full rematerialization" in message.lower() for message in messages)


@contextlib.contextmanager
def compiler_log() -> Iterator[list[str]]:
    """Collects the lines that XLA writes to stderr, and then passes on all but its remarks that there is no GPU."""
    messages: list[str] = []
    sys.stderr.flush()
    with tempfile.TemporaryFile() as file:
        stderr = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            yield messages
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
            file.seek(0)
            messages += file.read().decode(errors="replace").splitlines()
            for message in messages:
                if not any(noise in message for noise in _NOISE):
                    log.info(message)
