"""The agent, which runs on each host. It starts the host's ranks and standbys, and reports on them to the supervisor.

It kills them when the supervisor's pipe closes or falls silent, and on Linux the kernel kills them if the agent dies.
It starts no thread, and imports nothing heavy.
"""

import contextlib
import os
import select
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

from longstride.tools.launch import wire
from longstride.tools.launch.standby import STANDBY_VARIABLE
from longstride.tools.launch.verdict import Stuck
from longstride.tools.launch.worker import Worker
from longstride.trainer.distributed.gpus import nvlink_domain, pci_addresses, visible_gpus
from longstride.trainer.distributed.heartbeat import KEPT_SUFFIX, STACKS_SIGNAL
from longstride.trainer.distributed.numa import cores_beside
from longstride.trainer.distributed.rank_info import RANK, free_port
from longstride.trainer.parallel.install import has_cuda_plugin

_POLL_SECONDS = 0.1
_STACKS_SECONDS = 3.0
_REAP_SECONDS = 120.0
"""A killed process may take long to give back pinned memory, and until then it holds its GPUs."""
_MISSED_TIMEOUTS = 4
"""The agent leaves once the supervisor has been silent for this many heartbeat timeouts."""


class Agent:
    def __init__(self, scratch: Path) -> None:
        self._scratch, self._inbox = scratch, wire.Inbox(sys.stdin.fileno())
        self._orders: wire.Orders | None = None
        self._workers: list[Worker] = []
        self._standbys: dict[int, Worker] = {}
        """Keyed by the index, among this host's ranks, of the rank that each will become."""
        self._heard = self._spoke = time.monotonic()
        self._complained = self._has_stepped = False

    def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
            signal.signal(number, lambda number, _: self._signal(number))
        signal.signal(signal.SIGHUP, lambda *_: sys.exit(1))
        _greet()
        try:
            while not self._inbox.closed:
                if select.select([self._inbox.descriptor], [], [], _POLL_SECONDS)[0]:
                    self._heard = time.monotonic()
                    for message in self._inbox.read():
                        self._obey(message)
                elif self._is_abandoned():
                    break
                self._look()
        finally:
            for worker in (*self._workers, *self._standbys.values()):
                worker.kill()

    def _obey(self, message: wire.Message) -> None:
        match message:
            case wire.Orders():
                self._orders = message
                with contextlib.suppress(OSError):  # A host may lack the folder: the paths in the config are absolute.
                    os.chdir(message.folder)
            case wire.Start() if self._orders:
                self._start(self._orders, message)
            case wire.StandBy() if self._orders:
                self._start_standbys(self._orders)
            case wire.Greet():
                _greet()
            case wire.Signal(number):
                self._signal(number)
            case wire.Abort(stacks):
                self._abort(stacks)

    def _start(self, orders: wire.Orders, start: wire.Start) -> None:
        logs, config = Path(orders.logs), self._scratch / "config.yaml"
        if not _appears(logs, orders.heartbeat_timeout / 2):
            raise OSError(f"it cannot see {logs}, which must be on storage that all hosts share")
        if not self._has_stepped:  # The kept list of shards may be why the last attempt failed.
            for path in self._scratch.glob(f"*{KEPT_SUFFIX}"):
                path.unlink()
        self._complained = self._has_stepped = False
        config.write_text(orders.config)
        arguments = [*orders.command, str(config), *start.flags]
        for index, rank in enumerate(start.ranks):
            place, log = start.place | {RANK: str(rank)}, logs / f"rank-{rank}.log"
            env = os.environ | orders.environment | place
            standby = self._take_standby(index)
            self._workers.append(standby or Worker(arguments, env, _cores(orders, index), self._scratch, log))
            self._workers[-1].assign(rank, arguments, place, log)
        _say(wire.Started([(worker.rank, worker.process.pid) for worker in self._workers]))

    def _start_standbys(self, orders: wire.Orders) -> None:
        config = self._scratch / "standby.yaml"
        env = os.environ | orders.environment | {STANDBY_VARIABLE: str(config)}
        with contextlib.suppress(OSError):  # Without them a restart only takes longer.
            config.write_text(orders.config)
            for index in range(orders.processes if orders.standby else 0):
                if index not in self._standbys:
                    self._standbys[index] = Worker([], env, _cores(orders, index), self._scratch, log=None)

    def _take_standby(self, index: int) -> Worker | None:
        if (standby := self._standbys.pop(index, None)) and not standby.is_standing_by():
            standby.close()
            return None
        return standby

    def _signal(self, number: int) -> None:
        for worker in self._workers:
            worker.process.send_signal(number)

    def _is_abandoned(self) -> bool:
        patience = _MISSED_TIMEOUTS * (self._orders.heartbeat_timeout if self._orders else 3600)
        return time.monotonic() - self._heard > patience

    def _look(self) -> None:
        if not (orders := self._orders):
            return
        for worker in list(self._workers):
            has_exited = worker.process.poll() is not None
            worker.refresh()
            if worker.has_stepped() and not self._has_stepped:
                self._has_stepped = True
                self._start_standbys(orders)  # Earlier, their imports would slow the job's own start.
            while worker.rank == 0 and (text := worker.new_output()):
                _say(wire.Output(text))
            if has_exited:
                self._report_exit(worker, by_us=False)
            elif not self._complained and (
                complaint := worker.complaint(orders.start_deadline, orders.heartbeat_timeout)
            ):
                self._complained = True
                _say(Stuck(worker.rank, complaint, worker.is_suspended()))
        self._beat()

    def _beat(self) -> None:
        if self._workers and time.monotonic() - self._spoke >= wire.BEAT_SECONDS:
            self._spoke = time.monotonic()
            _say(wire.Alive([(worker.rank, worker.report(), worker.is_suspended()) for worker in self._workers]))

    def _abort(self, stacks: bool) -> None:
        self._look()
        if stacks:
            for worker in self._workers:
                worker.ask_for_stacks()
            deadline = time.monotonic() + _STACKS_SECONDS
            while time.monotonic() < deadline and not all(worker.has_shown_stacks() for worker in self._workers):
                time.sleep(0.02)
        # These exits are our doing: the signal for stacks kills a rank that has no handler yet, and may crash one.
        ours = [worker.process.poll() in (None, -STACKS_SIGNAL, -signal.SIGSEGV) for worker in self._workers]
        for worker in self._workers:
            worker.kill()
        deadline = time.monotonic() + _REAP_SECONDS
        for worker, by_us in zip(list(self._workers), ours, strict=True):
            while worker.process.poll() is None:
                if time.monotonic() > deadline:
                    raise OSError(f"rank {worker.rank} outlives SIGKILL, so a driver or a mount is stuck")
                time.sleep(0.01)
                self._beat()
            self._report_exit(worker, by_us)

    def _report_exit(self, worker: Worker, by_us: bool) -> None:
        self._workers.remove(worker)
        tail = "" if by_us else worker.tail()
        worker.close()
        _say(wire.Ended(worker.rank, None if by_us else worker.process.returncode, worker.heartbeat, tail))


def _cores(orders: wire.Orders, index: int) -> set[int] | None:
    """The cores beside a rank's GPUs, if the host's ranks divide all its GPUs among them.

    Otherwise the ranks find their cores at the rendezvous.
    """
    env = os.environ | orders.environment
    each, left = divmod(visible_gpus(env), orders.processes)
    if not each or left or orders.devices not in (None, each):
        return None
    return cores_beside(pci_addresses(env, range(index * each, (index + 1) * each)))


def _greet() -> None:
    address = "".join(os.environ.get("SSH_CONNECTION", "").split()[2:3])
    domain = nvlink_domain() if (gpus := visible_gpus(os.environ)) else ""
    _say(wire.Ready(wire.VERSION, socket.gethostname(), address, free_port(), gpus, has_cuda_plugin(), domain))


def _say(message: wire.FromAgent) -> None:
    sys.stdout.buffer.write(wire.encode(message))
    sys.stdout.buffer.flush()


def _appears(folder: Path, patience: float) -> bool:
    """A network file system may take a moment to show a folder that another host has made."""
    deadline = time.monotonic() + patience
    while not folder.is_dir() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        with contextlib.suppress(OSError):
            os.listdir(folder.parent)
    return folder.is_dir()


def _call_back(contact: str) -> None:
    """Agents that a scheduler starts have no pipe of their own to the supervisor, so each opens a connection."""
    address, port, secret, host = os.path.expandvars(contact).split()
    with socket.create_connection((address, int(port))) as connection:
        connection.sendall(wire.introduction(secret, host))
        os.dup2(connection.fileno(), sys.stdin.fileno())
        os.dup2(connection.fileno(), sys.stdout.fileno())


def main() -> None:
    if contact := os.environ.pop(wire.CONTACT_VARIABLE, None):
        try:
            _call_back(contact)
        except OSError as error:
            sys.exit(f"The agent cannot call the supervisor, which may have ended: {error}")
    with contextlib.suppress(ConnectionError), tempfile.TemporaryDirectory(prefix="longstride-agent-") as scratch:
        try:
            Agent(Path(scratch)).run()
        except OSError as error:
            _say(wire.Fault(str(error)))


if __name__ == "__main__":
    main()
