"""What the supervisor does after a failure: wait, replace a host, resize the mesh or give up. Pure functions."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from longstride.data.base.errors import InputError
from longstride.trainer.config import Config
from longstride.trainer.config.launch import LaunchConfig
from longstride.trainer.parallel.axes import batch_parts, passes

_MEMORY_SECONDS = 86400.0
_LONGEST_WAIT = 300.0
Domains = Mapping[str, str]
"""The NVLink domain of each host that is known to have one."""


@dataclass(frozen=True)
class HostPool:
    hosts: tuple[str, ...]
    spares: tuple[str, ...] = ()
    strikes: tuple[tuple[str, float], ...] = ()
    """Which host was blamed, and when."""

    def blaming(self, hosts: Collection[str], now: float) -> "HostPool":
        """Add a strike against each host. Strikes expire after a day, since in a long run every host fails."""
        recent = tuple(strike for strike in self.strikes if now - strike[1] < _MEMORY_SECONDS)
        return replace(self, strikes=recent + tuple((host, now) for host in hosts))

    def failing(self, limit: int) -> list[str]:
        blamed = [host for host, _ in self.strikes]
        return [host for host in self.hosts if blamed.count(host) >= limit]

    def replacing(self, host: str, spare: str) -> "HostPool":
        """The spare takes the host's ranks, so that the others keep theirs, and with them their caches."""
        hosts = tuple(spare if name == host else name for name in self.hosts)
        return replace(self, hosts=hosts, spares=tuple(name for name in self.spares if name != spare))

    def shrunk(self, size: int, without: Collection[str], domains: Domains) -> "HostPool":
        """Drop `without`. Healthy hosts that no longer fit become spares, first those from a broken NVLink domain."""
        sound, broken = [host for host in self.hosts if host not in without], {domains.get(host) for host in without}
        kept = set(sorted(sound, key=lambda host: host in domains and domains[host] in broken)[:size])
        hosts = tuple(host for host in sound if host in kept)
        return replace(self, hosts=hosts, spares=(*self.spares, *(host for host in sound if host not in kept)))

    def grown(self, size: int, domains: Domains) -> "HostPool":
        """Add spares as hosts. Those of one NVLink domain get adjacent ranks, and the fullest domain goes first."""
        counts, more = Counter(domains.get(host, "") for host in self.spares), size - len(self.hosts)
        spares = sorted(self.spares, key=lambda host: (-counts[domains.get(host, "")], domains.get(host, "")))
        return replace(self, hosts=(*self.hosts, *spares[:more]), spares=tuple(spares[more:]))

    def readmitting(self, host: str, strikes: int, now: float) -> "HostPool":
        others = tuple(strike for strike in self.strikes if strike[0] != host)
        return replace(self, spares=(*self.spares, host), strikes=others + ((host, now),) * strikes)


def choose_spares(hosts: Collection[str], spares: Sequence[str], domains: Domains) -> dict[str, str]:
    """A spare for each host while they last: from its own NVLink domain if there is one, and else the first."""
    free, chosen = list(spares), dict[str, str]()
    for host in hosts:
        if near := [spare for spare in free if host in domains and domains.get(spare) == domains[host]]:
            chosen[host] = free.pop(free.index(near[0]))
    return chosen | dict(zip((host for host in hosts if host not in chosen), free, strict=False))


@dataclass(frozen=True)
class Resize:
    replicas: int
    hosts: int


def plan_shrink(config: Config, devices: int | None, hosts: int, sound: int) -> Resize | str:
    """The most data replicas that fit on `sound` healthy hosts, for a job that now has `hosts`; or why none fit."""
    if config.launch.min_replicas is None:
        return "launch.min_replicas is not set"
    try:
        sizes = config.mesh.sizes(devices) if devices else None
    except InputError:
        sizes = None
    if sizes is None:
        return "the number of replicas is not known before the first start, unless mesh.data and mesh.fsdp are set"
    replicas, microbatches = sizes["data"], passes(sizes, config.train.microbatches)
    counts = range(replicas * sound // hosts, config.launch.min_replicas - 1, -1)
    if not (fitting := [count for count in counts if count * hosts % replicas == 0]):
        return f"no mesh.data from {config.launch.min_replicas} to {replicas} fills a whole number of the healthy hosts"
    for count in fitting:
        if all(size % (batch_parts(sizes | {"data": count}) * microbatches) == 0 for size in _batch_sizes(config)):
            return Resize(count, count * hosts // replicas)
    return f"the batch does not divide among {' or '.join(map(str, fitting))} replicas"


def plan_growth(config: Config, devices: int | None, hosts: int, sound: int) -> Resize | None:
    plan = plan_shrink(config, devices, hosts, sound)
    return plan if isinstance(plan, Resize) and plan.hosts > hosts else None


def backoff_seconds(config: LaunchConfig, fruitless: int) -> float:
    """The wait after this many attempts in a row that made no progress."""
    return 0.0 if fruitless < 2 else min(config.backoff * 2.0 ** min(fruitless - 2, 60), _LONGEST_WAIT)


@dataclass(frozen=True)
class RestartBudget:
    """An attempt made progress if it passed every earlier one, or resumed from a later checkpoint than the last."""

    furthest: int | None = None
    resumed: int | None = None
    fruitless: int = 0
    has_progressed: bool = False

    def after(self, resumed: int | None, reached: int | None) -> "RestartBudget":
        if resumed is None or reached is None:
            return replace(self, fruitless=self.fruitless + 1)
        furthest = resumed if self.furthest is None else self.furthest
        progressed = reached > furthest or (self.resumed is not None and resumed > self.resumed)
        fruitless = 0 if progressed else self.fruitless + 1
        return RestartBudget(max(reached, furthest), resumed, fruitless, self.has_progressed or progressed)


def _batch_sizes(config: Config) -> set[int]:
    sizes = {config.train.batch_size, *(phase.batch_size for phase in config.data.phases if phase.batch_size)}
    if ramp := config.data.ramp:
        sizes |= {ramp.start, ramp.increment or ramp.start}
    return sizes
