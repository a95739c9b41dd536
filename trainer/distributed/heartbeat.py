"""A rank's heartbeat: a small local file that it rewrites at each change of phase, and that its agent reads.

Imports only the standard library, so that an agent starts at once.
"""

import json
import os
import signal
from typing import NamedTuple

HEARTBEAT_FILE_VARIABLE = "LONGSTRIDE_PULSE_FILE"
"""The variable that names the file. A process that has it is supervised."""
KEPT_SUFFIX = ".kept"
"""The suffix of files that a rank leaves beside its heartbeat file for the next attempt."""
STACKS_SIGNAL = signal.SIGUSR2
_SIZE = 512


class Heartbeat(NamedTuple):
    phase: str
    deadline: float
    """Seconds that may pass before the next heartbeat."""
    serial: int = 0
    step: int | None = None
    resumed: int | None = None
    """The step that the process restored, once it has."""
    outcome: str | None = None
    pace: float | None = None
    """The longest recent wait for a step or a batch, once the steps are regular."""
    own: float = 0.0
    """Seconds so far in which the rank waited for no other: it got a batch ready, or was suspended."""
    probe: tuple[float, float] | None = None
    """The best and the second worst of the recent times that its devices took for the test matmuls."""

    def __str__(self) -> str:
        return f"phase {self.phase}" + ("" if self.step is None else f" after step {self.step}")


def is_supervised() -> bool:
    return bool(os.environ.get(HEARTBEAT_FILE_VARIABLE))


def write_heartbeat(descriptor: int, heartbeat: Heartbeat) -> None:
    os.pwrite(descriptor, json.dumps(heartbeat).encode().ljust(_SIZE), 0)


def read_heartbeat(descriptor: int) -> Heartbeat | None:
    """None before the first heartbeat, or in the middle of a write."""
    try:
        return Heartbeat(*json.loads(os.pread(descriptor, _SIZE, 0)))
    except (ValueError, TypeError):
        return None


def explain_stall(heartbeat: Heartbeat) -> str:
    advice = "" if heartbeat.phase == "exit" else f" If it needs longer, raise launch.deadlines.{heartbeat.phase}."
    return f"made no progress for {heartbeat.deadline:g} s in {heartbeat}.{advice}"
