"""The supervisor's end of the connection to one host's agent."""

import contextlib
import os
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from longstride.tools.launch import wire


class Link:
    def __init__(self, host: str) -> None:
        self.host, self.running = host, set[int]()
        self.greeting: wire.Ready | None = None
        self.has_answered = False
        """Whether the agent is already running, so that its next greeting need not wait for a login or a scheduler."""
        self.heard = 0.0
        """When the agent last sent a message, by the supervisor's clock."""
        self.inbox: wire.Inbox | None = None
        """None until the agent is connected."""
        self._outbox: IO[bytes] | socket.socket | None = None
        self._unsent = b""

    def connect(self, incoming: int, outgoing: IO[bytes] | socket.socket) -> None:
        os.set_blocking(outgoing.fileno(), False)
        self.inbox, self._outbox = wire.Inbox(incoming), outgoing

    def send(self, *messages: wire.ToAgent) -> None:
        """Send without blocking. Bytes that a frozen host does not accept go out with a later message."""
        if self._outbox is not None:
            self._unsent += b"".join(map(wire.encode, messages))
            with contextlib.suppress(OSError):
                self._unsent = self._unsent[os.write(self._outbox.fileno(), self._unsent) :]

    def hang_up(self) -> None:
        self.running = set()
        if self._outbox is not None:
            self._outbox.close()

    def reap(self, patience: float) -> str:
        """After `hang_up`, wait for the agent to end. Returns the last error line from it or its connection."""
        return ""


class ProcessLink(Link):
    """A link through the input and output of a process, which is the agent itself or ssh."""

    def __init__(self, host: str, command: Sequence[str], log: Path) -> None:
        super().__init__(host)
        self._log = log
        with log.open("wb") as stderr:
            # In a session of its own, so that a signal to the supervisor's group does not cut the connection.
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr, start_new_session=True
            )
        assert self._process.stdin is not None and self._process.stdout is not None
        self._stdout = self._process.stdout
        self.connect(self._stdout.fileno(), self._process.stdin)

    def reap(self, patience: float) -> str:
        lines = end_process(self._process, patience, self._log).splitlines()
        self._stdout.close()
        return lines[-1].strip() if lines else ""


def end_process(process: subprocess.Popen[bytes], patience: float, log: Path) -> str:
    """Kill the process unless it ends within `patience` seconds, and return its log, which is removed if empty."""
    try:
        process.wait(patience)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    with contextlib.suppress(OSError):
        if text := log.read_text(errors="replace").strip():
            return text
        log.unlink()
    return ""
