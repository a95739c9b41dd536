"""The supervisor's back end inside a Job. A host is a node, and is present while a pod on it keeps reporting."""

import contextlib
import logging
import math
import os
import secrets
import socket
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from longstride.tools.launch import wire
from longstride.tools.launch.backends.base import AgentGroup, Backend, Role
from longstride.tools.launch.backends.calling import CallingAgents, Switchboard
from longstride.tools.launch.backends.kubernetes.pod import ADDRESS, CONTACT_FILE, JOB, ONCE, PATIENCE, PODS
from longstride.tools.launch.link import Link
from longstride.tools.launch.logs import free_a_full_disk, last_hosts
from longstride.tools.launch.options import LaunchOptions
from longstride.trainer.distributed.rank_info import free_port
from longstride.trainer.distributed.rendezvous import allow_many_sockets

log = logging.getLogger(__name__)
_SETTLE_SECONDS = 5.0
"""How long to wait for all running pods to connect, so that a quicker spare does not take another pod's ranks."""


@dataclass
class _Caller:
    line: socket.socket
    index: int
    address: str
    state: str
    """`new`, `used` once it has run an agent, or `leaving`."""
    is_connected: bool = True

    @property
    def is_usable(self) -> bool:
        return self.is_connected and self.state != "leaving"


class KubernetesBackend(Backend):
    was_requeued = True  # Each launch is a new Job, so an earlier supervisor with this id belongs to this launch.

    def __init__(self, options: LaunchOptions) -> None:
        self.job, self._file, pods = os.environ[JOB], Path(os.environ[CONTACT_FILE]), int(os.environ[PODS])
        self._callers: dict[str, _Caller] = {}
        port, secret, self._reply = free_port(), secrets.token_hex(16), secrets.token_hex(16)
        allow_many_sockets()
        free_a_full_disk(self._file.parents[1])
        self._switchboard = Switchboard(port, secret, self._attend)
        with tempfile.NamedTemporaryFile("w", dir=self._file.parent, delete=False) as file:  # Only its owner reads it.
            file.write(f"{os.environ[ADDRESS]} {port} {secret} {self._reply}")
        os.replace(file.name, self._file)

        log.info("Waiting for the job's %d pods.", pods)
        deadline = math.inf if ONCE in os.environ else time.monotonic() + _SETTLE_SECONDS
        while len(hosts := self.present()) < pods and time.monotonic() < deadline:
            time.sleep(0.1)
        if ONCE not in os.environ:  # Pods that have outlived a supervisor keep their ranks, and so their local copies.
            has_survivors = any(caller.state == "used" for caller in self._callers.copy().values())
            hosts = [*(last_hosts(self._file.parent) if has_survivors else ()), *(f"(pod {n})" for n in range(pods))]
        working = pods - (options.spare_nodes or 0)
        self.hosts, self.spares = tuple(hosts[:working]), tuple(hosts[working:] if ONCE in os.environ else ())

    def close(self) -> None:
        self._switchboard.close()
        with contextlib.suppress(OSError):
            self._file.unlink()
            for folder in self._file.parents[:2]:  # If only this file was in them.
                folder.rmdir()

    def present(self) -> Sequence[str]:
        indexes = {node: caller.index for node, caller in self._callers.copy().items() if caller.is_usable}
        return sorted(indexes, key=indexes.__getitem__)

    def evicted(self) -> Collection[str]:
        return [node for node, caller in self._callers.copy().items() if caller.state == "leaving"]

    def still_allocated(self, hosts: Sequence[str]) -> Sequence[str]:
        return [host for host in hosts if host in self._callers and self._callers[host].is_usable]

    def start_agents(self, hosts: Mapping[str, int], role: Role, logs: Path) -> Iterator[AgentGroup]:
        yield _PodAgents({host: self._callers[host] for host in hosts}, self._reply)

    def coordinator_host(self, greetings: Mapping[str, wire.Ready]) -> str:
        return self._callers[next(iter(greetings))].address

    def _attend(self, node: str, line: socket.socket) -> None:
        line.settimeout(float(os.environ[PATIENCE]))
        caller = None
        with contextlib.suppress(OSError, ValueError), line, line.makefile() as reports:
            for index, address, state in map(str.split, reports):
                if caller is None:
                    caller = self._callers[node] = _Caller(line, int(index), address, state)
                caller.state = state
        if caller:
            caller.is_connected = False


class _PodAgents(CallingAgents):
    def __init__(self, callers: Mapping[str, _Caller], reply: str) -> None:
        self._callers, port, secret = callers, free_port(), secrets.token_hex(16)
        super().__init__(callers, port, secret)
        for node, caller in callers.items():
            with contextlib.suppress(OSError):
                caller.line.sendall(f"{reply} {os.environ[ADDRESS]} {port} {secret} {node}\n".encode())

    def admit(self) -> dict[Link, str]:
        """Return every agent whose pod is leaving, even a connected one. Hanging up on it lets the pod exit."""
        super().admit()
        return {self.links[node]: "its pod is gone" for node, caller in self._callers.items() if not caller.is_usable}
