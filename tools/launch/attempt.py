"""An attempt: one start of a longstride command on all hosts. When any rank fails, it ends them all and says why."""

import contextlib
import os
import signal
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from longstride.data.base.redaction import redact
from longstride.tools.launch import wire
from longstride.tools.launch.agent_pool import AgentPool
from longstride.tools.launch.cluster import Cluster, processes_for_gpus
from longstride.tools.launch.connections import Connections
from longstride.tools.launch.output import OutputRelay
from longstride.tools.launch.ranks import Ranks, Troubles
from longstride.tools.launch.verdict import AttemptVerdict, Exited, Incident, Lost, Stuck, exit_code, judge
from longstride.trainer.config import Config
from longstride.trainer.config.loader import dump_config, with_overrides
from longstride.trainer.distributed.rank_info import COORDINATOR, HOST, PROCESSES, RankInfo
from longstride.trainer.distributed.rendezvous import allow_many_sockets

_POLL_SECONDS = 0.1


class Attempt:
    """Each rank runs `longstride COMMAND CONFIG FLAGS`, and logs to `logs/rank-N.log`. Use it in a `with` block.

    Nothing happens in the background: keep calling `wait`. With `relay`, rank 0's output is logged here too.
    Give `agents` to keep the hosts' agents for a later attempt.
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
        self.logs, self._cluster, self._config, self._command = logs, cluster, config, list(command)
        self._flags = {host: [*flags, *(host_flags or {}).get(host, ())] for host in cluster.hosts}
        self._agents, self._relay = agents or AgentPool(cluster.backend), OutputRelay() if relay else None
        self.ranks, self.troubles = Ranks(cluster.hosts, cluster.processes_per_host or 1, config), Troubles()
        self._started = self.is_stopping = self._aborted = False
        self._pinged, self._warmed = 0.0, set[str]()
        self.spares = cluster.spares
        """The spares get agents and standbys once the job has taken a step. The caller may change this list."""
        self._verdict: AttemptVerdict | None = None
        allow_many_sockets()
        logs.mkdir(parents=True, exist_ok=True)
        self._connections = Connections(self._agents, self.ranks.of_host, cluster.spares, logs, config.launch)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connections.close()
        self._agents.reap()

    @property
    def processes_per_host(self) -> int | None:
        """None while the number depends on the hosts' GPUs and no host has reported them yet."""
        if self._cluster.processes_per_host or not (greetings := self._connections.greetings):
            return self._cluster.processes_per_host
        return processes_for_gpus(self._cluster.environment, greetings, self._config.launch.devices_per_process)

    @property
    def has_stepped(self) -> bool:
        return any(heartbeat.step != heartbeat.resumed for heartbeat in self.ranks.heartbeats.values())

    def wait(self, timeout: float) -> AttemptVerdict | None:
        """The verdict, or None if the ranks are still running after `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while self._connections.links:
            self._pump(min(_POLL_SECONDS, max(deadline - time.monotonic(), 0)))
            if self._connections.links and time.monotonic() >= deadline:
                return None
        if self._verdict is None:
            self._connections.close()
            ranks, troubles = self.ranks, self.troubles
            verdict = judge(troubles.incidents, ranks.heartbeats, ranks.hosts, self.is_stopping, troubles.excuse)
            self._verdict = self._agents.review(verdict, self._connections.taken)
            ranks.write(self.logs, troubles.incidents)
        return self._verdict

    def finish(self) -> AttemptVerdict:
        while (verdict := self.wait(60)) is None:
            pass
        return verdict

    def stop(self) -> None:
        """Ask the ranks to save and exit."""
        self.is_stopping = True
        if self._started:
            self._connections.tell_all(wire.Signal(signal.SIGTERM))
        else:
            self._abort(stacks=False)

    def kill(self) -> None:
        """SIGKILL every rank, and return when all are gone."""
        self._abort(stacks=False)
        self.finish()

    def _pump(self, timeout: float) -> None:
        if not self._started:
            for lost in self._connections.admit():
                self._note(lost)
        for news in self._connections.receive(timeout):
            self._handle(news)
        now, abort_at = time.monotonic(), self.troubles.abort_at
        # Wait for every greeting even after a failure, so that one attempt finds all the dead hosts.
        if all(link.greeting for link in self._connections.links):
            if abort_at and now >= abort_at:
                self._abort(stacks=True)
            elif not (self._started or self._aborted or abort_at):
                self._start()
        if now - self._pinged >= wire.BEAT_SECONDS:
            self._pinged = now
            self._connections.tell_all(wire.Ping())
            self._agents.tend()
            self._watch_steps()

    def _handle(self, news: wire.Message | Lost) -> None:
        match news:
            case wire.Started(pids):
                self.ranks.pids.update(pids)
                if len(self.ranks.pids) == len(self.ranks.hosts):
                    self.ranks.write(self.logs, self.troubles.incidents)
            case wire.Alive():
                self.ranks.update(news)
            case wire.Output(text) if self._relay and not self.troubles.abort_at:
                self._relay.show(text)
            case wire.Ended(rank, code, heartbeat, tail):
                if heartbeat:
                    self.ranks.heartbeats[rank] = heartbeat
                if code is not None:
                    self._note(Exited(rank, exit_code(code, self.ranks.heartbeats.get(rank)), redact(tail)))
            case Stuck() | Lost():
                self._note(news)

    def _watch_steps(self) -> None:
        ranks, heard = self.ranks, min((link.heard for link in self._connections.links), default=0.0)
        if not self.troubles.abort_at and (stuck := ranks.hangs.look(ranks.heartbeats, ranks.suspended, heard)):
            self.troubles.has_hung = True
            self._note(stuck)
        if self._agents.keeps and self.has_stepped and not (self.is_stopping or self.troubles.abort_at):
            cold, self._warmed = [host for host in self.spares if host not in self._warmed], set(self.spares)
            with contextlib.suppress(OSError):
                if cold:
                    self._agents.warm(cold, self._orders(), self.logs)

    def _start(self) -> None:
        self._started, links, orders = True, self._connections.links, self._orders()
        self.ranks = Ranks(self._cluster.hosts, orders.processes, self._config)  # Only now are the GPUs known.
        greetings = {link.host: link.greeting for link in links if link.greeting}
        leader = RankInfo(host=self._cluster.backend.coordinator_host(greetings), port=greetings[links[0].host].port)
        place = {PROCESSES: str(len(self.ranks.hosts)), COORDINATOR: leader.coordinator}
        for link in links:
            link.running = set(self.ranks.of_host[link.host])
            link.send(orders, wire.Start(sorted(link.running), self._flags[link.host], place | {HOST: link.host}))

    def _orders(self) -> wire.Orders:
        launch, environment = self._config.launch, dict(self._cluster.environment)
        if launch.devices_per_process:
            environment["JAX_NUM_CPU_DEVICES"] = str(launch.devices_per_process)
        return wire.Orders(
            command=self._command,
            config=dump_config(self._config),
            environment=environment,
            folder=os.getcwd(),
            logs=str(self.logs.absolute()),
            start_deadline=launch.deadlines.start,
            heartbeat_timeout=launch.heartbeat_timeout,
            processes=self.processes_per_host or 1,
            devices=launch.devices_per_process,
            standby=self._agents.keeps and launch.standby,
        )

    def _note(self, incident: Incident) -> None:
        self.troubles.note(incident, self.ranks, self._connections.clock.recent_pause)

    def _abort(self, stacks: bool) -> None:
        if not self._aborted:
            self._aborted = True
            self._connections.tell_all(wire.Abort(stacks))
            if not self._started:
                self._connections.release()
