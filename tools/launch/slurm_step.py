"""Starts the agents of some hosts as one Slurm step, however many there are. Each then calls the supervisor."""

import contextlib
import os
import queue
import re
import secrets
import socket
import subprocess
import threading
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from longstride.data.base.errors import Exit
from longstride.tools.launch import slurm, wire
from longstride.tools.launch.cluster import Cluster
from longstride.tools.launch.link import Link, end_process
from longstride.tools.launch.verdict import AttemptVerdict
from longstride.trainer.distributed.hostlist import expand_hosts
from longstride.trainer.distributed.rank_info import free_port

_SPEAK_SECONDS = 5.0
_ENDED_TASKS = re.compile(r"^srun: error: (\S+): tasks? [\d,-]+: (.*)$", re.MULTILINE)
_FAILED_LAUNCH = re.compile(r"Task launch for \S+ failed on node ([^\s:]+): (.*)")


class SlurmStep:
    def __init__(self, cluster: Cluster, ranks: Mapping[str, range], log: Path) -> None:
        assert cluster.slurm_job is not None
        self.links = {host: Link(host, ranks[host]) for host in cluster.hosts}
        self._log, self._complaints, self._secret = log, "", secrets.token_hex(16)
        self._calls: queue.SimpleQueue[tuple[str, socket.socket]] = queue.SimpleQueue()
        self._down = set(cluster.hosts) - set(slurm.nodes_of(cluster.slurm_job) or cluster.hosts)
        port, both = free_port(), socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        self._listener = socket.create_server(("", port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both)
        threading.Thread(target=self._accept, name="agents", daemon=True).start()
        self._srun: subprocess.Popen[bytes] | None = None
        if not self._down:
            with log.open("wb") as output:
                self._srun = subprocess.Popen(
                    cluster.agent_command(",".join(cluster.hosts)),
                    env=os.environ | {wire.CONTACT_VARIABLE: f"{port} {self._secret}"},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )

    def answer_calls(self) -> Iterator[Link]:
        """The links whose agents have called since the last time."""
        while not self._calls.empty():
            node, connection = self._calls.get()
            if (link := self.links.get(node)) and link.running and link.inbox is None:
                link.connect(connection.fileno(), connection)
                yield link
            else:
                connection.close()

    def never_calling(self) -> dict[str, str]:
        """The hosts whose agents will not call, each with the cause; or with none, if another host is the cause."""
        if self._srun is None:
            return {host: "Slurm has taken it out of the job" * (host in self._down) for host in self.links}
        ended = dict.fromkeys(self.links if self._srun.poll() is not None else (), "srun has ended")
        with contextlib.suppress(OSError):
            for nodes, how in _ENDED_TASKS.findall(self._log.read_text(errors="replace")):
                ended |= dict.fromkeys(expand_hosts(nodes), f"its agent did not start ({how})")
        return {host: f"{cause}. See {self._log}" for host, cause in ended.items()}

    def ends_within(self, seconds: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._srun is not None and self._srun.wait(seconds) is not None
        return False

    def review(self, verdict: AttemptVerdict, working: set[Link], ended_later: set[str]) -> AttemptVerdict:
        """A step that fails takes all its agents along, so their loss is no fault of their hosts."""
        hosts = {host for host, link in self.links.items() if link in working}
        if failed := {host: why for host, why in _FAILED_LAUNCH.findall(self._complaints) if host in hosts}:
            host = min(failed)
            return AttemptVerdict(
                Exit.CRASH, f"Host {host} was lost: srun says: {failed[host]}.", blamed=frozenset(failed)
            )
        if self._srun and len(hosts) > 1 and hosts <= verdict.blamed | ended_later:
            said = "".join(self._complaints.splitlines()[-1:])
            return replace(verdict, cause=f"The Slurm step ended on all hosts. {said}".strip(), blamed=frozenset())
        return verdict

    def close(self, patience: float) -> None:
        with contextlib.suppress(OSError), self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)
        list(self.answer_calls())  # The links are hung up, so this closes the late ones.
        if self._srun:
            self._complaints = end_process(self._srun, patience, self._log)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._identify, args=self._listener.accept()[:1], daemon=True).start()

    def _identify(self, connection: socket.socket) -> None:
        connection.settimeout(_SPEAK_SECONDS)
        introduction = b""
        with contextlib.suppress(OSError):  # No more than this is read: the agent's first message follows.
            while (left := wire.INTRODUCTION_BYTES - len(introduction)) and (more := connection.recv(left)):
                introduction += more
        secret, _, node = introduction.strip().partition(b" ")
        if secrets.compare_digest(secret, self._secret.encode()):
            self._calls.put((node.decode(errors="replace"), connection))
        else:
            connection.close()
