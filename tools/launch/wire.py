"""The protocol between the supervisor and an agent: JSON lines on the agent's standard input and output."""

import json
import os
from typing import Any

VERSION = 3
BEAT_SECONDS = 0.5
CONTACT_VARIABLE = "LONGSTRIDE_SUPERVISOR"
"""Under Slurm: the supervisor's port, and the secret with which an agent introduces itself there."""
INTRODUCTION_BYTES = 320
Message = dict[str, Any]
_MARK = b"longstride "


def encode(kind: str, **fields: Any) -> bytes:
    return _MARK + json.dumps({"kind": kind, **fields}).encode() + b"\n"


class Inbox:
    def __init__(self, descriptor: int) -> None:
        self.descriptor, self.closed = descriptor, False
        self._partial = b""

    def read(self) -> list[Message]:
        """Call when the descriptor is readable. What a login script prints is passed over."""
        try:
            chunk = os.read(self.descriptor, 1 << 16)
        except (ConnectionError, TimeoutError):
            chunk = b""
        self.closed = not chunk
        *lines, self._partial = (self._partial + chunk).split(b"\n")
        return [json.loads(line.partition(_MARK)[2]) for line in lines if _MARK + b'{"kind"' in line]
