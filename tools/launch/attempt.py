"""Runs one longstride command once on all hosts. When any rank fails it ends them all, and says why."""

import contextlib
import logging
import os
import re
import selectors
import signal
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from longstride.data.base import durable
from longstride.data.base.redaction import redact
from longstride.tools.launch import wire
from longstride.tools.launch.agent_pool import AgentPool
from longstride.tools.launch.clock import SupervisorClock
from longstride.tools.launch.cluster import Cluster, coordinator_host, processes_for_gpus
from longstride.tools.launch.link import Link
from longstride.tools.launch.pace import HangWatch, StragglerWatch
from longstride.tools.launch.verdict import (
    AttemptVerdict,
    Exited,
    Incident,
    Lost,
    Stuck,
    exit_code,
    is_final,
    is_trouble,
    judge,
)
from longstride.trainer.config import Config
from longstride.trainer.config.loader import dump_config, with_overrides
from longstride.trainer.distributed.heartbeat import Heartbeat
from longstride.trainer.distributed.rank_info import COORDINATOR, HOST, PROCESSES, RankInfo
from longstride.trainer.distributed.rendezvous import allow_many_sockets

log = logging.getLogger(__name__)

RANKS_FILE = "ranks.json"
_POLL_SECONDS = 0.1
_FINAL_GRACE_SECONDS = 10.0
_MUTE_SECONDS = 5.0
_CRASH_OUTPUT = re.compile(r"error: |Traceback \(|Fatal Python error|terminate called|[EF]\d{4} ")


class Attempt:
    """Each rank runs `longstride COMMAND CONFIG FLAGS`, and logs to `logs/rank-N.log`. Use it in a `with` block.

    Nothing happens in the background: keep calling `wait`. With `relay`, rank 0's output is logged here too.
    `agents` are those that outlive the attempt.
    """

    def __init__(
        self,
        cluster: Cluster,
        command: Sequence[str],
        config: Config,
        flags: Sequence[str] = (),
        *,
        logs: Path,
        relay: bool = True,
        host_flags: Mapping[str, Sequence[str]] | None = None,
        agents: AgentPool | None = None,
    ) -> None:
        if cluster.devices_per_process:
            config = with_overrides(config, [f"launch.devices_per_process={cluster.devices_per_process}"])
        self.logs, self.heartbeats = logs, dict[int, Heartbeat]()
        self.noticed: float | None = None
        """When the first trouble was seen, in seconds since the epoch."""
        self.has_hung = False
        """Whether the first trouble was a deadline that follows the step times."""
        self._cluster, self._config, self._command = cluster, config, list(command)
        self._flags = {host: [*flags, *(host_flags or {}).get(host, ())] for host in cluster.hosts}
        self._suspended, self._greetings = set[int](), list[wire.Message]()
        self._incidents: list[Incident] = []
        self._pids: dict[int, int] = {}
        self._abort_at = self._muted_until = self._pinged = 0.0
        self._relay, self._started, self._stopping, self._aborted = relay, False, False, False
        self._verdict: AttemptVerdict | None = None
        self._selector = selectors.DefaultSelector()
        self._agents = agents or AgentPool(cluster)
        self._cold_spares = cluster.spares if self._agents.keeps and config.launch.standby else ()
        allow_many_sockets()
        logs.mkdir(parents=True, exist_ok=True)
        self._taken = self._agents.take(self._number_ranks(), cluster.spares, logs)
        self._links = list(self._taken)
        self._clock = SupervisorClock(logs, config.launch)
        self._excuse: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._hang_up()
        self._agents.reap()

    @property
    def processes_per_host(self) -> int | None:
        """If the cluster leaves it to the GPUs, None until a host has greeted."""
        if self._cluster.processes_per_host or not self._greetings:
            return self._cluster.processes_per_host
        return processes_for_gpus(self._cluster, self._greetings, self._config.launch.devices_per_process)

    def wait(self, timeout: float) -> AttemptVerdict | None:
        """The verdict, or None if the ranks are still running after `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while self._links:
            self._pump(min(_POLL_SECONDS, max(deadline - time.monotonic(), 0)))
            if self._links and time.monotonic() >= deadline:
                return None
        if self._verdict is None:
            self._hang_up()
            verdict = judge(self._incidents, self.heartbeats, self._hosts, self._stopping, self._excuse)
            self._verdict = self._agents.review(verdict, self._taken)
            self._write_ranks()
        return self._verdict

    def finish(self) -> AttemptVerdict:
        while (verdict := self.wait(60)) is None:
            pass
        return verdict

    def stop(self) -> None:
        """Ask the ranks to save and exit."""
        self._stopping = True
        if self._started:
            self._tell_all("signal", number=signal.SIGTERM)
        else:
            self._abort(stacks=False)

    def kill(self) -> None:
        """SIGKILL every rank, and return when all are gone."""
        self._abort(stacks=False)
        self.finish()

    def _number_ranks(self) -> dict[str, range]:
        """A host's ranks are consecutive and take its GPUs in order, so the mesh is the same for any number of them."""
        hosts, each = self._cluster.hosts, self.processes_per_host or 1
        self._hosts = [host for host in hosts for _ in range(each)]
        self._hangs, self.stragglers = HangWatch(self._config, len(self._hosts)), StragglerWatch(self._hosts)
        return {host: range(index * each, (index + 1) * each) for index, host in enumerate(hosts)}

    def _pump(self, timeout: float) -> None:
        self._admit()
        ready = self._selector.select(timeout)
        self._clock.tick()
        for key, _ in ready:
            link = key.data
            for message in link.inbox.read():
                link.heard = self._clock.seconds
                self._handle(link, message)
            if not link.running:
                self._retire(link, keep=link.has_answered)
            elif link.inbox.closed:
                self._lose(link, "its connection closed")
        launch, now = self._config.launch, time.monotonic()
        for link in list(self._links):
            patience = launch.heartbeat_timeout if link.greeting or link.has_answered else launch.deadlines.join
            if self._clock.seconds - link.heard > patience:
                self._lose(link, f"it was silent for {patience:g} s")
        if all(link.greeting for link in self._links):  # Waiting for all finds every dead host in one attempt.
            if self._abort_at and now >= self._abort_at:
                self._abort(stacks=True)
            elif not (self._started or self._aborted or self._abort_at):
                self._start()
        if now - self._pinged >= wire.BEAT_SECONDS:
            self._pinged = now
            self._tell_all("ping")
            self._agents.tend()
            self._watch_steps()

    def _watch_steps(self) -> None:
        heard = min((link.heard for link in self._links), default=0.0)
        if not self._abort_at and (stuck := self._hangs.look(self.heartbeats, self._suspended, heard)):
            self.has_hung = True
            self._note(stuck)
        if self._cold_spares and any(heartbeat.step != heartbeat.resumed for heartbeat in self.heartbeats.values()):
            spares, self._cold_spares = self._cold_spares, ()
            with contextlib.suppress(OSError):
                self._agents.warm(spares, self._orders(), self.logs)

    def _admit(self) -> None:
        """Listen to the agents as they are connected."""
        if self._started:
            return
        absent = self._agents.admit()
        for link in list(self._links):
            if link.inbox and link.inbox.descriptor not in self._selector.get_map():
                self._selector.register(link.inbox.descriptor, selectors.EVENT_READ, link)
            elif link in absent:
                self._retire(link)
                if cause := absent[link]:
                    self._note(Lost(link.host, cause))

    def _handle(self, link: Link, message: wire.Message) -> None:
        match message["kind"]:
            case "ready" if message["version"] != wire.VERSION:
                self._fault(link, "it has another version of Longstride")
            case "ready":
                link.greeting = message
                self._greetings.append(message)
            case "started":
                link.has_answered = True
                self._pids.update(message["pids"])
                if len(self._pids) == len(self._hosts):
                    self._write_ranks()
            case "alive":
                for rank, heartbeat, is_suspended in message["ranks"]:
                    (self._suspended.add if is_suspended else self._suspended.discard)(rank)
                    if heartbeat:
                        self.heartbeats[rank] = Heartbeat(*heartbeat)
            case "output":
                self._show(message["text"])
            case "stuck":
                self._note(Stuck(message["rank"], message["complaint"], message["suspended"]))
            case "exit":
                link.running.discard(message["rank"])
                if message["heartbeat"]:
                    self.heartbeats[message["rank"]] = Heartbeat(*message["heartbeat"])
                if message["code"] is not None:
                    code = exit_code(message["code"], self.heartbeats.get(message["rank"]))
                    self._note(Exited(message["rank"], code, redact(message["tail"])))
            case "fault":
                self._fault(link, message["cause"])

    def _start(self) -> None:
        self._started = True
        greetings = [link.greeting or {} for link in self._links]
        ranks = self._number_ranks()
        leader = RankInfo(host=coordinator_host(self._cluster, greetings), port=greetings[0]["port"])
        place, orders = {PROCESSES: str(len(self._hosts)), COORDINATOR: leader.coordinator}, self._orders()
        for link in self._links:
            link.running = set(ranks[link.host])
            own = {"flags": self._flags[link.host], "place": place | {HOST: link.host}}
            link.send("start", ranks=sorted(link.running), **own, **orders)

    def _orders(self) -> wire.Message:
        launch, environment = self._config.launch, dict(self._cluster.environment)
        if launch.devices_per_process:
            environment["JAX_NUM_CPU_DEVICES"] = str(launch.devices_per_process)
        return {
            "command": self._command,
            "config": dump_config(self._config),
            "environment": environment,
            "folder": os.getcwd(),
            "logs": str(self.logs.absolute()),
            "start_deadline": launch.deadlines.start,
            "heartbeat_timeout": launch.heartbeat_timeout,
            "processes": self.processes_per_host,
            "devices": launch.devices_per_process,
            "standby": self._agents.keeps and launch.standby,
        }

    def _note(self, incident: Incident) -> None:
        self._incidents.append(incident)
        if is_trouble(incident):
            if self.noticed is None:
                self.noticed, self._excuse = time.time(), self._clock.recent_pause
            # After bad input or a divergence the other ranks are leaving too, and rank 0 may still be recording why.
            is_orderly = isinstance(incident, Exited) and is_final(incident, self.heartbeats.get(incident.rank))
            when = time.monotonic() + _FINAL_GRACE_SECONDS * is_orderly
            self._abort_at = min(self._abort_at or when, when)

    def _abort(self, stacks: bool) -> None:
        if not self._aborted:
            self._aborted = True
            self._tell_all("abort", stacks=stacks)
            if not self._started:
                for link in list(self._links):
                    self._retire(link, keep=link.has_answered)

    def _fault(self, link: Link, cause: str) -> None:
        link.running, link.has_answered = set(), False
        self._note(Lost(link.host, cause))

    def _lose(self, link: Link, cause: str) -> None:
        self._retire(link)
        complaint = link.reap(0.5 if link.inbox and link.inbox.closed else 0)
        self._note(Lost(link.host, f"{cause} ({complaint})" if complaint else cause))

    def _retire(self, link: Link, keep: bool = False) -> None:
        if link.inbox and link.inbox.descriptor in self._selector.get_map():
            self._selector.unregister(link.inbox.descriptor)
        self._links.remove(link)
        self._agents.give_back(link, keep)

    def _hang_up(self) -> None:
        for link in list(self._links):
            self._retire(link)
        self._selector.close()
        self._clock.close()

    def _tell_all(self, kind: str, **fields: object) -> None:
        for link in self._links:
            link.send(kind, **fields)

    def _show(self, text: str) -> None:
        """Rank 0's crash may only echo another's, so it stays in the log and the verdict shows the real one."""
        for line in text.splitlines():
            if _CRASH_OUTPUT.match(line):
                self._muted_until = time.monotonic() + _MUTE_SECONDS
            is_muted = self._abort_at or time.monotonic() < self._muted_until or line.startswith("[Gloo]")
            if self._relay and not is_muted:
                log.info("%s", line)

    def _write_ranks(self) -> None:
        codes = {incident.rank: incident.code for incident in self._incidents if isinstance(incident, Exited)}
        ranks = [
            {"rank": rank, "host": host, "pid": self._pids.get(rank), "exit": codes.get(rank)}
            | ({"phase": heartbeat.phase, "step": heartbeat.step} if (heartbeat := self.heartbeats.get(rank)) else {})
            for rank, host in enumerate(self._hosts)
        ]
        with contextlib.suppress(OSError):
            durable.write_json(self.logs / RANKS_FILE, {"version": 1, "ranks": ranks})
