"""Tracks which hosts train, which are spares and which have failed, and the mesh to match. `policy.py` decides."""

import contextlib
import logging
import math
import time
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from longstride.tools.launch.agent_pool import AgentPool
from longstride.tools.launch.cluster import Cluster
from longstride.tools.launch.logs import LOGS
from longstride.tools.launch.policy import HostPool, Resize, choose_spares, plan_growth, plan_shrink
from longstride.tools.launch.verdict import AttemptVerdict
from longstride.trainer.config import Config
from longstride.trainer.config.loader import with_overrides
from longstride.trainer.metrics.events import Events, Record, read_events

log = logging.getLogger(__name__)
_LONGER_PROBATION = 4


class Roster:
    def __init__(self, cluster: Cluster, config: Config, agents: AgentPool) -> None:
        self.config, self.pool = config, HostPool(cluster.hosts, cluster.spares)
        self.processes_per_host, self.bad_hosts = cluster.processes_per_host, set[str]()
        self._launched, self._backend, self._agents = cluster, cluster.backend, agents
        self._run_dir = Path(config.run.dir)
        self._events = Events(self._run_dir)
        self._bench: dict[str, float] = {}
        """The hosts that have failed, and when each may be tried again."""
        self._times_benched, self._has_run = Counter[str](), False
        self._scouts, self._scouting_until = AgentPool(self._backend), math.inf
        self._scouted: set[str] = set()
        self._growth: tuple[HostPool, Resize | None] | None = None

    @property
    def cluster(self) -> Cluster:
        hosts, spares = self.pool.hosts, self.pool.spares
        return replace(self._launched, hosts=hosts, spares=spares, processes_per_host=self.processes_per_host)

    @property
    def processes(self) -> int | None:
        return self.processes_per_host and self.processes_per_host * len(self.pool.hosts)

    def recall(self, events: Sequence[Record]) -> None:
        """Learn from the job's earlier supervisors which hosts failed. On Kubernetes those are still in the job."""
        for event in events if self._backend.present() is not None else ():
            if event["event"] == "host_benched":
                self._put_on_bench(str(event.get("host")), bool(event.get("for_good")))
            elif event["event"] == "host_returned":
                self._bench.pop(str(event.get("host")), None)

    def missing(self) -> list[str]:
        """On Kubernetes, return the training hosts that have gone, and make spares of any that have arrived."""
        if (present := self._backend.present()) is None:
            return []
        usable, working = dict.fromkeys(host for host in present if host not in self._bench), set(self.pool.hosts)
        self.pool = replace(self.pool, spares=tuple(host for host in usable if host not in working))
        return [host for host in self.pool.hosts if host not in usable]

    def fill(self) -> list[str]:
        """Give the ranks of the hosts that have gone to spares. Returns those for which there is none."""
        if missing := self._replace(self.missing()):
            self._scout()
        else:
            self._has_run = True
            self.close()
        return missing

    def retire(self, verdict: AttemptVerdict) -> bool:
        """Count the failure against the hosts that it blames. Returns whether the next attempt runs on others."""
        before, limit = self.pool.hosts, self.config.launch.host_failures
        self.missing()
        self.pool = self.pool.blaming([*verdict.blamed] * (limit if verdict.unfit else 1), time.monotonic())
        self.bad_hosts.update(failing := self.pool.failing(limit))
        obstacle = self.shrink(left) if (left := self._replace(failing)) else None
        if obstacle and (not self._backend.is_local or self.config.launch.min_replicas):
            log.warning("Host %s keeps failing, but stays: there is no spare, and %s.", ", ".join(left), obstacle)
        for host in failing:
            if host not in self.pool.hosts:
                self._put_on_bench(host, for_good := verdict.unfit and host in verdict.blamed)
                self._events.write("host_benched", host=host, for_good=for_good)
        return self.pool.hosts != before

    def shrink(self, without: Sequence[str]) -> str | None:
        """Drop data replicas so that the job runs without these hosts. Returns None, or the reason why it cannot."""
        hosts = len(self.pool.hosts)
        plan = plan_shrink(self.config, self._count_devices(), hosts, hosts - len(without))
        if isinstance(plan, str):
            return plan
        self._resize(self.pool.shrunk(plan.hosts, without, self._agents.domains), plan)
        log.warning("There is no spare for host %s, so mesh.data becomes %d.", ", ".join(without), plan.replicas)
        self._events.write("replicas_dropped", hosts=list(without), replicas=plan.replicas)
        return None

    def growth(self) -> Resize | None:
        """What a job that has shrunk could grow to now. Keep calling it, since it also looks for hosts that return."""
        hosts, full = len(self.pool.hosts), len(self._launched.hosts)
        if hosts == full:
            return None
        self._scout()
        if self._growth is None or self._growth[0] != self.pool:
            sound = min(hosts + len(self.pool.spares), full)
            self._growth = self.pool, plan_growth(self.config, self._count_devices(), hosts, sound)
        return self._growth[1]

    def grow(self) -> bool:
        before = len(self.pool.hosts)
        if not self.missing() and (plan := self.growth()):
            self._resize(self.pool.grown(plan.hosts, self._agents.domains), plan)
            log.info("There are enough healthy hosts again, so mesh.data becomes %d.", plan.replicas)
            self._events.write("replicas_restored", hosts=self.pool.hosts[before:], replicas=plan.replicas)
        return len(self.pool.hosts) > before

    def close(self) -> None:
        self._scouts.close()
        self._scouts, self._scouting_until = AgentPool(self._backend), math.inf

    def _resize(self, pool: HostPool, plan: Resize) -> None:
        self.pool, self.config = pool, with_overrides(self.config, [f"mesh.data={plan.replicas}"])

    def _replace(self, hosts: Collection[str]) -> list[str]:
        domains = self._agents.domains
        for host, spare in (chosen := choose_spares(hosts, self.pool.spares, domains)).items():
            self.pool = self.pool.replacing(host, spare)
            if self._has_run:  # Before the first attempt, the hosts are only placeholders.
                log.warning("The spare %s takes the place of host %s.", spare, host)
                self._events.write("host_replaced", host=host, spare=spare)
            if (domain := domains.get(host)) and domain != domains.get(spare) and [*domains.values()].count(domain) > 1:
                log.warning("No spare is known in the NVLink domain of %s, so the steps may be slower.", host)
        return [host for host in hosts if host not in chosen]

    def _put_on_bench(self, host: str, for_good: bool) -> None:
        probation = self.config.launch.host_probation
        wait = math.inf if for_good or probation == "never" else probation
        self._bench[host] = time.monotonic() + wait * _LONGER_PROBATION ** min(self._times_benched[host], 10)
        self._times_benched[host] += 1

    def _scout(self) -> None:
        """A host whose probation is over is a spare again once an agent answers there, with all its GPUs."""
        now, launch = time.monotonic(), self.config.launch
        if self._scouting_until == math.inf:
            if not (due := [host for host, when in self._bench.items() if when <= now]):
                return
            self._bench |= dict.fromkeys(due, now + float(launch.host_probation))
            self._scouted, self._scouting_until = set(due), now + launch.heartbeat_timeout
            with contextlib.suppress(OSError):
                self._scouts.warm(due, None, self._run_dir / LOGS)
        self._scouts.tend()
        usual = max((greeting.gpus for greeting in self._agents.greetings.values()), default=0)
        for host in sorted(self._scouted & self._scouts.greetings.keys()):
            self._scouted.remove(host)
            greeting = self._agents.greetings[host] = self._scouts.greetings[host]
            if greeting.gpus >= usual:
                del self._bench[host]
                self.bad_hosts.discard(host)
                self.pool = self.pool.readmitting(host, launch.host_failures - 1, now)
                log.info("Host %s answers again, and is a spare.", host)
                self._events.write("host_returned", host=host)
        if not self._scouted or now > self._scouting_until:
            self.close()

    def _count_devices(self) -> int | None:
        mesh, launch = self.config.mesh, self.config.launch
        if isinstance(mesh.data, int) and isinstance(mesh.fsdp, int):
            return mesh.least_devices
        if not (processes := self.processes):
            return None
        each = self._launched.devices_per_process or launch.devices_per_process
        has_one_gpu = self._launched.processes_per_host is None and processes > len(self.pool.hosts)
        if each is None and not has_one_gpu and launch.min_replicas:
            starts = [
                event for event in read_events(self._run_dir) if event["event"] == "start" and event.get("processes")
            ]
            each = (starts[-1].get("devices") or 0) // starts[-1]["processes"] if starts else None
        return processes * (each or 1)
