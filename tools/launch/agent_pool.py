"""Starts the hosts' agents, and keeps those that have no ranks, with their standbys, for the next attempt."""

import select
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from longstride.tools.launch import wire
from longstride.tools.launch.backends.base import AgentGroup, Backend, Role
from longstride.tools.launch.link import Link
from longstride.tools.launch.verdict import AttemptVerdict

_HANG_UP_SECONDS = 5.0
_SPREAD_SECONDS = 1.0


class AgentPool:
    def __init__(self, backend: Backend, keeps: bool = False) -> None:
        self._backend, self.keeps = backend, keeps
        self._idle: dict[str, Link] = {}
        self._retired: list[Link] = []
        self._groups: list[AgentGroup] = []
        self._orders: wire.Orders | None = None
        self.greetings: dict[str, wire.Ready] = {}
        """The latest greeting from each host."""

    @property
    def domains(self) -> dict[str, str]:
        return {host: greeting.domain for host, greeting in self.greetings.items() if greeting.domain}

    def take(self, ranks: Mapping[str, range], spares: Collection[str], logs: Path) -> list[Link]:
        """Return a link to each host. Every agent sends a new greeting, even one that has greeted before."""
        self.tend()
        for host in self._idle.keys() - {*ranks, *spares}:
            self.give_back(self._idle.pop(host), keep=False)
        for host in self._idle.keys() & ranks:
            link = self._idle[host]
            link.running, link.greeting, link.heard = set(ranks[host]), None, 0.0
            link.send(wire.Greet())
        self._connect(ranks, "host", logs)
        return [self._idle.pop(host) for host in ranks]

    def give_back(self, link: Link, keep: bool) -> None:
        if keep and self.keeps:
            self._idle[link.host] = link
        else:
            link.hang_up()
            self._retired.append(link)

    def warm(self, spares: Sequence[str], orders: wire.Orders | None, logs: Path) -> None:
        """Start agents on the spares, and standbys too if there are `orders`. A failure here is not an error."""
        self._orders = orders
        self._connect(dict.fromkeys(self._backend.still_allocated(spares), range(1)), "spare", logs)

    def tend(self) -> None:
        """Ping the idle agents. Call it more often than `heartbeat_timeout`, or they exit."""
        absent = self.admit() if self._idle else {}
        for link in list(self._idle.values()):
            messages = link.inbox.read() if link.inbox and _is_readable(link.inbox) else []
            for greeting in (message for message in messages if isinstance(message, wire.Ready)):
                link.has_answered, self.greetings[link.host] = True, greeting
                if self._orders:
                    link.send(self._orders, wire.StandBy())
            link.send(wire.Ping())
            if link in absent or (link.inbox and link.inbox.closed):
                self.give_back(self._idle.pop(link.host), keep=False)

    def admit(self) -> dict[Link, str]:
        """Connect the agents that have called. Returns those that never will, with the cause."""
        return {link: cause for group in self._groups for link, cause in group.admit().items()}

    def review(self, verdict: AttemptVerdict, links: Collection[Link]) -> AttemptVerdict:
        """Let the groups that ended with an attempt correct its verdict."""
        late = set()  # An agent may report on its ranks just before the end of its whole group reaches it.
        for group in self._groups if verdict.lost_hosts else ():
            if verdict.blamed & group.links.keys() and group.ends_within(_SPREAD_SECONDS):
                late |= {host for host, link in group.links.items() if self._idle.get(host) is link}
        for host in late:
            self.give_back(self._idle.pop(host), keep=False)
        working = set(links)
        for group in self.reap():
            verdict = group.review(verdict, working, late)
        return verdict

    def reap(self) -> list[AgentGroup]:
        """Between attempts: wait for the agents that were hung up on, and close the groups that have none left."""
        deadline, idle = time.monotonic() + _HANG_UP_SECONDS, set(self._idle.values())
        while self._retired:
            self._retired.pop().reap(max(deadline - time.monotonic(), 0))
        ended = [group for group in self._groups if idle.isdisjoint(group.links.values())]
        for group in ended:
            self._groups.remove(group)
            group.close(max(deadline - time.monotonic(), 0))
        return ended

    def close(self) -> None:
        while self._idle:
            self.give_back(self._idle.popitem()[1], keep=False)
        self.reap()

    def _connect(self, ranks: Mapping[str, range], role: Role, logs: Path) -> None:
        missing = {host: number for number, host in enumerate(ranks) if host not in self._idle}
        for group in self._backend.start_agents(missing, role, logs) if missing else ():
            self._groups.append(group)
            for host, link in group.links.items():
                self._idle[host], link.running = link, set(ranks[host])


def _is_readable(inbox: wire.Inbox) -> bool:
    poll = select.poll()  # `select` itself takes no descriptor above 1,023.
    poll.register(inbox.descriptor, select.POLLIN)
    return bool(poll.poll(0))
