"""One attempt's connections to its agents: passes messages, and notices the hosts that are lost."""

import selectors
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from longstride.tools.launch import wire
from longstride.tools.launch.agent_pool import AgentPool
from longstride.tools.launch.clock import SupervisorClock
from longstride.tools.launch.link import Link
from longstride.tools.launch.verdict import Lost
from longstride.trainer.config.launch import LaunchConfig


class Connections:
    def __init__(
        self, agents: AgentPool, ranks: Mapping[str, range], spares: Sequence[str], logs: Path, config: LaunchConfig
    ) -> None:
        self._agents, self._config, self._selector = agents, config, selectors.DefaultSelector()
        self.taken = agents.take(ranks, spares, logs)
        self.links = list(self.taken)
        """The links whose ranks are still running, or have yet to start."""
        self.greetings: list[wire.Ready] = []
        self.clock = SupervisorClock(logs, config)

    def admit(self) -> Iterator[Lost]:
        """Listen to the agents that have been connected since the last call, and give up those that never will be."""
        absent = self._agents.admit()
        for link in list(self.links):
            if link.inbox and link.inbox.descriptor not in self._selector.get_map():
                self._selector.register(link.inbox.descriptor, selectors.EVENT_READ, link)
            elif link in absent:
                self._retire(link)
                if cause := absent[link]:
                    yield Lost(link.host, cause)

    def receive(self, timeout: float) -> Iterator[wire.Message | Lost]:
        ready = self._selector.select(timeout)
        self.clock.tick()
        for key, _ in ready:
            link = key.data
            for message in link.inbox.read():
                yield self._heard(link, message)
            if not link.running:
                self._retire(link, keep=link.has_answered)
            elif link.inbox.closed:
                yield self._lose(link, "its connection closed")
        for link in list(self.links):
            is_up = link.greeting or link.has_answered
            patience = self._config.heartbeat_timeout if is_up else self._config.deadlines.join
            if self.clock.seconds - link.heard > patience:
                yield self._lose(link, f"it was silent for {patience:g} s")

    def tell_all(self, message: wire.ToAgent) -> None:
        for link in self.links:
            link.send(message)

    def release(self) -> None:
        """Give back agents that have started no ranks, for the next attempt."""
        for link in list(self.links):
            self._retire(link, keep=link.has_answered)

    def close(self) -> None:
        for link in list(self.links):
            self._retire(link)
        self._selector.close()
        self.clock.close()

    def _heard(self, link: Link, message: wire.Message) -> wire.Message | Lost:
        link.heard = self.clock.seconds
        match message:
            case wire.Ready():
                link.greeting = self._agents.greetings[link.host] = message
                self.greetings.append(message)
            case wire.Started():
                link.has_answered = True
            case wire.Ended(rank):
                link.running.discard(rank)
            case wire.Fault(cause):
                link.running, link.has_answered = set(), False
                return Lost(link.host, cause)
        return message

    def _lose(self, link: Link, cause: str) -> Lost:
        self._retire(link)
        complaint = link.reap(0.5 if link.inbox and link.inbox.closed else 0)
        return Lost(link.host, f"{cause} ({complaint})" if complaint else cause)

    def _retire(self, link: Link, keep: bool = False) -> None:
        if link.inbox and link.inbox.descriptor in self._selector.get_map():
            self._selector.unregister(link.inbox.descriptor)
        self.links.remove(link)
        self._agents.give_back(link, keep)
