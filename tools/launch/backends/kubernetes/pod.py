"""The first process of every pod: `python -m ...pod COMMAND ARGUMENTS`. It imports nothing heavy.

It stays connected to the supervisor, and starts an agent whenever the supervisor asks. If there is no supervisor, the
pod that gets a lock on the shared volume runs one. Index 0 tries at once, and the others after `PATIENCE` seconds,
since Kubernetes does not replace a pod that is still Terminating on a dead node.
"""

import contextlib
import errno
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from longstride.data.base.errors import Exit, InputError
from longstride.data.base.lock import machine_name, try_lock
from longstride.tools.launch import wire
from longstride.tools.launch.backends.base import AGENT, python_command

FINAL = 86
"""The exit code that fails the Job. Neither Python nor a signal gives it."""
CONTACT_FILE = "LONGSTRIDE_CONTACT_FILE"
"""Names the file in which the supervisor writes `ADDRESS PORT SECRET REPLY`, for the pods' user alone to read. A pod
identifies itself with SECRET, and the supervisor with REPLY."""
ADDRESS, JOB, PODS, PATIENCE = "LONGSTRIDE_POD_ADDRESS", "LONGSTRIDE_JOB", "LONGSTRIDE_PODS", "LONGSTRIDE_PATIENCE"
ONCE = "LONGSTRIDE_ONCE"
"""Set for `doctor` and `drill`. Only index 0 runs such a command, and the user waits for its result."""
_HEAD = "longstride.tools.launch.backends.kubernetes.head"
_CALL_SECONDS = 2.0


class Pod:
    def __init__(self, arguments: Sequence[str]) -> None:
        self._arguments, self._index = arguments, int(os.environ["JOB_COMPLETION_INDEX"])
        self._file, self._patience = Path(os.environ[CONTACT_FILE]), float(os.environ[PATIENCE])
        self._head = self._agent = 0
        """The process ids of the supervisor and the agent, or 0 while that process is not running."""
        self._code: int | None = None
        self._line: socket.socket | None = None
        self._contact: list[str] = []
        self._is_leaving = self._is_used = False
        self._unread, self._heard = b"", time.monotonic()
        self._locks, self._has_complained = contextlib.ExitStack(), False

    def run(self) -> int:
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
            signal.signal(number, lambda *_: self._leave())
        with self._locks:
            while self._code is None and (not self._is_leaving or self._head or self._agent):
                if self._line is None and not self._is_leaving:
                    self._call()
                self._talk()
                self._reap()
            if self._code in (Exit.DONE, FINAL) and ONCE not in os.environ:
                with contextlib.suppress(OSError):  # The other pods live on for a moment, and must not start again.
                    self._file.with_suffix(".ended").write_text(f"{os.environ[JOB]} {self._code}")
        with contextlib.suppress(OSError):
            self._report()
        return Exit.PREEMPTED if self._code is None else self._code

    def _leave(self) -> None:
        """Begin to shut down. The supervisor then has all ranks save, and hangs up on this pod's agent."""
        self._is_leaving = True
        if self._head:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._head, signal.SIGTERM)

    def _call(self) -> None:
        try:
            os.listdir(self._file.parent)  # Or a network file system may go on saying that the file is not there.
            address, port, secret, _ = contact = self._file.read_text().split()
            self._line = socket.create_connection((address, int(port)), _CALL_SECONDS)
            self._line.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * self._patience))
            self._line.sendall(wire.introduction(secret, machine_name()))
        except (OSError, ValueError) as error:
            self._line, is_overdue = None, time.monotonic() - self._heard > self._patience
            if is_overdue and not self._has_complained:
                self._has_complained = True
                print(f"No supervisor answers. Do all pods share the volume? {error}", file=sys.stderr)
            if not self._head and (self._index == 0 or (is_overdue and ONCE not in os.environ)):
                self._try_to_lead()
            return
        if contact != self._contact:
            self._end_agent()  # The ranks of a supervisor that is gone may still hold the GPUs and the run folder.
            print(f"Pod {self._index} on {machine_name()} has joined the supervisor at {address}.", file=sys.stderr)
        self._contact, self._unread = contact, b""

    def _try_to_lead(self) -> None:
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            lock = contextlib.ExitStack() if ONCE in os.environ else try_lock(self._file.with_suffix(".lock"))
        except (OSError, InputError) as error:
            if isinstance(error, OSError) and error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                raise  # The error may be transient, so let Kubernetes start another pod.
            print(f"error: The run folder cannot be used: {error}", file=sys.stderr)
            self._code = FINAL
            return
        if lock is not None:
            self._locks.enter_context(lock)
            ended = self._file.with_suffix(".ended")
            job, _, code = (ended.read_text() if ended.exists() else "").partition(" ")
            if job == os.environ[JOB] and code:
                self._code = int(code)
            elif not self._is_leaving:
                self._head = _spawn([*python_command(_HEAD), *self._arguments], os.environ)
                if self._is_leaving:  # The signal came in between.
                    self._leave()

    def _report(self) -> None:
        if self._line:
            state = "leaving" if self._is_leaving else "used" if self._is_used else "new"
            self._line.sendall(f"{self._index} {os.environ[ADDRESS]} {state}\n".encode())

    def _talk(self) -> None:
        if self._line is None:
            time.sleep(wire.BEAT_SECONDS)
            return
        try:
            self._report()
            if select.select([self._line], [], [], wire.BEAT_SECONDS)[0]:
                if not (more := self._line.recv(1 << 12)):
                    raise ConnectionError
                *orders, self._unread = (self._unread + more).split(b"\n")
                for reply, _, contact in (order.decode(errors="replace").partition(" ") for order in orders):
                    if reply == self._contact[-1] and not self._is_leaving:
                        self._end_agent()
                        self._is_used = True
                        self._agent = _spawn(python_command(AGENT), os.environ | {wire.CONTACT_VARIABLE: contact})
            self._heard, self._has_complained = time.monotonic(), False
        except OSError:
            self._line.close()
            self._line = None
            time.sleep(wire.BEAT_SECONDS)

    def _end_agent(self) -> None:
        for number in (signal.SIGHUP, signal.SIGKILL):
            deadline = time.monotonic() + _CALL_SECONDS
            if self._agent:
                os.kill(self._agent, number)
            while self._agent and time.monotonic() < deadline:
                time.sleep(0.02)
                self._reap()

    def _reap(self) -> None:
        """Collect the children that have exited, including the orphans that a container's first process inherits."""
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._agent:
                    self._agent = 0
                elif ended[0] == self._head:
                    self._head, self._code = 0, pod_code(os.waitstatus_to_exitcode(ended[1]), self._is_leaving)


def pod_code(head: int, was_asked_to_leave: bool) -> int:
    """The pod's exit code, given its supervisor's. `run.time_limit` completes the Job, or it would restart for ever."""
    if head in (Exit.DONE, FINAL):
        return head
    if was_asked_to_leave:
        return Exit.PREEMPTED
    return Exit.DONE if head == Exit.PREEMPTED else Exit.CRASH


def _spawn(command: Sequence[str], env: Mapping[str, str]) -> int:
    return os.posix_spawn(command[0], list(command), env)


if __name__ == "__main__":
    sys.exit(Pod(sys.argv[1:]).run())
