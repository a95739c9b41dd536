"""The supervisor's end of the pipe to one host's agent."""

import contextlib
import os
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from longstride.tools.launch import wire


class Link:
    def __init__(self, host: str, ranks: range, command: Sequence[str], log: Path) -> None:
        self.host, self.running = host, set(ranks)
        self.greeting: wire.Message | None = None
        self.heard = time.monotonic()
        self._log, self._unsent = log, b""
        with log.open("wb") as stderr:
            # In a session of its own, so that a signal to the supervisor's group does not cut the connection.
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr, start_new_session=True
            )
        assert self._process.stdin is not None and self._process.stdout is not None
        self._stdin, self._stdout = self._process.stdin, self._process.stdout
        os.set_blocking(self._stdin.fileno(), False)
        self.inbox = wire.Inbox(self._stdout.fileno())

    def send(self, kind: str, **fields: Any) -> None:
        """Never blocks: what a frozen host does not take goes out with a later message."""
        self._unsent += wire.encode(kind, **fields)
        with contextlib.suppress(BlockingIOError, BrokenPipeError):
            self._unsent = self._unsent[os.write(self._stdin.fileno(), self._unsent) :]

    def hang_up(self) -> None:
        self._stdin.close()

    def reap(self, patience: float) -> str:
        """End the connection, and return the last thing that ssh, srun or the agent complained of."""
        self._stdin.close()
        try:
            self._process.wait(patience)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._stdout.close()
        with contextlib.suppress(OSError):
            if lines := self._log.read_text(errors="replace").strip().splitlines():
                return lines[-1].strip()
            self._log.unlink()
        return ""
