"""Starts the hosts' agents, and keeps those that have no ranks, with their standbys, for the next attempt."""

import select
import time
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from longstride.tools.launch import slurm, wire
from longstride.tools.launch.cluster import Cluster
from longstride.tools.launch.link import Link, ProcessLink
from longstride.tools.launch.slurm_step import SlurmStep
from longstride.tools.launch.verdict import AttemptVerdict

_HANG_UP_SECONDS = 5.0
_SPREAD_SECONDS = 1.0


class AgentPool:
    def __init__(self, cluster: Cluster, keeps: bool = False) -> None:
        self._cluster, self.keeps = cluster, keeps
        self._idle: dict[str, Link] = {}
        self._retired: list[Link] = []
        self._steps: list[SlurmStep] = []
        self._orders: wire.Message = {}

    def take(self, ranks: Mapping[str, range], spares: Collection[str], logs: Path) -> list[Link]:
        """A link to each host. All will greet, also those that have done so before."""
        self.tend()
        for host in self._idle.keys() - {*ranks, *spares}:
            self.give_back(self._idle.pop(host), keep=False)
        for host in self._idle.keys() & ranks:
            link = self._idle[host]
            link.running, link.greeting, link.heard = set(ranks[host]), None, 0.0
            link.send("greet")
        self._connect(ranks, logs, "host", "srun.log")
        return [self._idle.pop(host) for host in ranks]

    def give_back(self, link: Link, keep: bool) -> None:
        if keep and self.keeps:
            self._idle[link.host] = link
        else:
            link.hang_up()
            self._retired.append(link)

    def warm(self, spares: Collection[str], orders: wire.Message, logs: Path) -> None:
        """Start agents and standbys on the spares. One that cannot be reached is tried again in the next attempt."""
        self._orders, job = orders, self._cluster.slurm_job
        if spares and job and (nodes := slurm.nodes_of(job)):
            spares = [host for host in spares if host in nodes]
        self._connect(dict.fromkeys(spares, range(orders["processes"])), logs, "spare", "srun-spares.log")

    def tend(self) -> None:
        """Call it more often than `heartbeat_timeout`, or the idle agents leave."""
        absent = self.admit() if self._idle else {}
        for link in list(self._idle.values()):
            messages = link.inbox.read() if link.inbox and _is_readable(link.inbox) else []
            if self._orders and any(message["kind"] == "ready" for message in messages):
                link.has_answered = True
                link.send("stand_by", **self._orders)
            link.send("ping")
            if link in absent or (link.inbox and link.inbox.closed):
                self.give_back(self._idle.pop(link.host), keep=False)

    def admit(self) -> dict[Link, str]:
        """Connect the agents of Slurm steps that have called. Returns those that never will, with the cause."""
        absent: dict[Link, str] = {}
        for step in self._steps:
            list(step.answer_calls())
            if awaited := [link for link in step.links.values() if link.running and link.inbox is None]:
                causes = step.never_calling()
                absent |= {link: causes[link.host] for link in awaited if link.host in causes}
        return absent

    def review(self, verdict: AttemptVerdict, links: Collection[Link]) -> AttemptVerdict:
        """The verdict on an attempt with these links, in the light of what the Slurm steps that ended with it say."""
        late = set()  # An agent may answer for its ranks just before the end of its step reaches it.
        for step in self._steps if verdict.cause.startswith("Host") else ():
            if verdict.blamed & step.links.keys() and step.ends_within(_SPREAD_SECONDS):
                late |= {host for host, link in step.links.items() if self._idle.get(host) is link}
        for host in late:
            self.give_back(self._idle.pop(host), keep=False)
        for step in self.reap():
            verdict = step.review(verdict, set(links), late)
        return verdict

    def reap(self) -> list[SlurmStep]:
        """Between attempts: wait for the agents that were hung up on, and end the Slurm steps that have none left."""
        deadline = time.monotonic() + _HANG_UP_SECONDS
        while self._retired:
            self._retired.pop().reap(max(deadline - time.monotonic(), 0))
        ended = [step for step in self._steps if set(step.links.values()).isdisjoint(self._idle.values())]
        for step in ended:
            self._steps.remove(step)
            step.close(max(deadline - time.monotonic(), 0))
        return ended

    def close(self) -> None:
        while self._idle:
            self.give_back(self._idle.popitem()[1], keep=False)
        self.reap()

    def _connect(self, ranks: Mapping[str, range], logs: Path, name: str, srun_log: str) -> None:
        missing = tuple(host for host in ranks if host not in self._idle)
        if missing and self._cluster.slurm_job:
            self._steps.append(SlurmStep(replace(self._cluster, hosts=missing), ranks, logs / srun_log))
            self._idle |= self._steps[-1].links
        for index, host in enumerate(ranks):
            if host not in self._idle:
                command = self._cluster.agent_command(host)
                self._idle[host] = ProcessLink(host, ranks[host], command, logs / f"{name}-{index}.log")


def _is_readable(inbox: wire.Inbox) -> bool:
    poll = select.poll()  # `select` itself takes no descriptor above 1,023.
    poll.register(inbox.descriptor, select.POLLIN)
    return bool(poll.poll(0))
