"""One rank's process, as its host's agent sees it. Imports only the standard library."""

import contextlib
import ctypes
import functools
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from longstride.trainer.distributed.heartbeat import (
    HEARTBEAT_FILE_VARIABLE,
    STACKS_SIGNAL,
    Heartbeat,
    explain_stall,
    read_heartbeat,
)

_PR_SET_PDEATHSIG = 1
_TAIL_BYTES = 32 << 10
_END_OF_STACKS = re.compile(r"\d in _run_module_as_main\n|\n *\.\.\.\n")
"""The main thread comes last. Its stack ends with this frame, or is cut short with dots."""


class Worker:
    """A rank's process, or a standby if it has no `log`. Call `assign` on either to give it its rank."""

    def __init__(
        self, arguments: Sequence[str], env: Mapping[str, str], cores: set[int] | None, scratch: Path, log: Path | None
    ) -> None:
        self.rank = self._relayed = self._stacks_from = 0
        self.heartbeat: Heartbeat | None = None
        self._heartbeat_file, heartbeat_file = tempfile.mkstemp(dir=scratch)
        self._log, self._suspended_seconds = _open_log(log or Path(os.devnull)), 0.0
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "longstride.tools", *arguments],
            env={**env, HEARTBEAT_FILE_VARIABLE: heartbeat_file, "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL if log else subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            process_group=0,
            preexec_fn=functools.partial(_before_python, cores) if sys.platform == "linux" else None,
        )

    def is_standing_by(self) -> bool:
        return self.process.poll() is None and not self.is_suspended() and bool(read_heartbeat(self._heartbeat_file))

    def assign(self, rank: int, arguments: Sequence[str], place: Mapping[str, str], log: Path) -> None:
        self.rank = rank
        if self.process.stdin:
            os.close(self._log)
            self._log = _open_log(log)
            os.ftruncate(self._heartbeat_file, 0)
            with contextlib.suppress(BrokenPipeError), self.process.stdin as orders:
                orders.write(json.dumps({"arguments": arguments, "place": place, "log": str(log)}).encode())
        self._looked = self._changed = self._running = time.monotonic()

    def refresh(self) -> None:
        before, self._looked = self._looked, time.monotonic()
        if (heartbeat := read_heartbeat(self._heartbeat_file)) and heartbeat != self.heartbeat:
            self.heartbeat, self._changed = heartbeat, self._looked
        if self.is_suspended():
            self._suspended_seconds += self._looked - before
        else:
            self._running = self._looked

    def report(self) -> Heartbeat | None:
        """The rank's heartbeat, with the time that it spent suspended added to its own time."""
        return self.heartbeat and self.heartbeat._replace(own=self.heartbeat.own + self._suspended_seconds)

    def has_stepped(self) -> bool:
        return self.heartbeat is not None and self.heartbeat.step != self.heartbeat.resumed

    def complaint(self, start_deadline: float, heartbeat_timeout: float) -> str | None:
        """How the rank is stuck, if it is. This goes by the last `refresh`, since the agent may have paused since."""
        heartbeat = self.heartbeat or Heartbeat("start", start_deadline)
        if self._looked - self._running > heartbeat_timeout:
            return f"was suspended for {heartbeat_timeout:g} s in {heartbeat}."
        return explain_stall(heartbeat) if self._looked - self._changed > heartbeat.deadline else None

    def is_suspended(self) -> bool:
        try:
            return Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()[0] in "Tt"
        except (OSError, IndexError):
            return False

    def ask_for_stacks(self) -> None:
        with contextlib.suppress(OSError):
            os.write(
                self._log, f"\nEnding rank {self.rank} in {self.heartbeat or 'phase start'}. Its stacks:\n".encode()
            )
            self._stacks_from = os.fstat(self._log).st_size
        if self.is_suspended() and hasattr(libc := ctypes.CDLL(None), "tgkill"):
            # A signal to a stopped process goes to whichever thread wakes first, while the main thread runs on.
            libc.tgkill(self.process.pid, self.process.pid, STACKS_SIGNAL)
        else:
            self.process.send_signal(STACKS_SIGNAL)
        self.process.send_signal(signal.SIGCONT)

    def has_shown_stacks(self) -> bool:
        return self.process.poll() is not None or bool(_END_OF_STACKS.search(self.tail(self._stacks_from)))

    def kill(self) -> None:
        """Kill the process, and any processes that it started."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        os.close(self._log)
        os.close(self._heartbeat_file)

    def new_output(self) -> str:
        """Whole lines that the process has logged since the last call."""
        chunk = os.pread(self._log, _TAIL_BYTES, self._relayed)
        end = chunk.rfind(b"\n") + 1 or len(chunk) // _TAIL_BYTES * _TAIL_BYTES
        self._relayed += end
        return chunk[:end].decode(errors="replace")

    def tail(self, start: int = 0) -> str:
        offset = max(os.fstat(self._log).st_size - _TAIL_BYTES, start)
        return os.pread(self._log, _TAIL_BYTES, offset).decode(errors="replace")


def _open_log(path: Path) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)


def _before_python(cores: set[int] | None) -> None:
    """Runs in the child. Bind it to its cores before it has threads or memory, and make it die with its agent."""
    if cores:
        os.sched_setaffinity(0, cores)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
