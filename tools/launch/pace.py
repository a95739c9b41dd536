"""Finds hangs and stragglers in the ranks' heartbeats. It does no I/O, and the caller supplies the time.

A step takes equally long on all ranks, so stragglers are found by what a rank does alone: the time that it spends
preparing batches or suspended, and the time of a small matmul that it runs every 16 steps.
"""

from collections import defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from statistics import median_low

from longstride.data.base.schema import is_url
from longstride.tools.launch.verdict import Stuck
from longstride.trainer.config import Config
from longstride.trainer.config.launch import Deadlines
from longstride.trainer.distributed.heartbeat import Heartbeat

_HANG_STEPS = 5
_DATA_ROOM = 3
_WINDOW_SECONDS, _WINDOW_STEPS = 2.0, 10
_WINDOWS, _SLOW_WINDOWS = 6, 5
_OWN_SHARE = 1 / 3
"""A rank is slow if its own time exceeds the median by this share of a window. The steps in flight hide less."""
_PROBE_RATIO = 1.2


class HangWatch:
    """Reports a hang when no rank advances for `launch.hang_timeout` plus five times the slowest recent step.

    It starts after ten regular steps, and allows three times as long for a batch. Saves, evaluations, compilations and
    reads from a URL have only their fixed deadlines.
    """

    def __init__(self, config: Config, size: int) -> None:
        self._timeout, self._size = config.launch.hang_timeout, size
        self._serials, self._changed = 0, 0.0
        # Reads from a URL are tried again for `data.patience`, and writing a profile may take minutes.
        is_remote = any(is_url(source.path) for source in config.data.sources.values())
        rooms = {"step": 1, "data": 0 if is_remote else _DATA_ROOM} if config.xla.trace_from is None else {}
        chosen = {name for name, seconds in config.launch.deadlines if seconds != getattr(Deadlines(), name)}
        self._rooms = {phase: room for phase, room in rooms.items() if room and phase not in chosen}

    def look(self, heartbeats: Mapping[int, Heartbeat], suspended: Collection[int], now: float) -> Stuck | None:
        """`now` is a time by which every host has reported."""
        if (serials := sum(heartbeat.serial for heartbeat in heartbeats.values())) != self._serials:
            self._serials, self._changed = serials, now
        paces = [heartbeat.pace for heartbeat in heartbeats.values() if heartbeat.pace is not None]
        if self._timeout == "never" or len(paces) < self._size:
            return None
        fewest = min(heartbeat.serial for heartbeat in heartbeats.values())
        awaited = {heartbeat.phase: rank for rank, heartbeat in heartbeats.items() if heartbeat.serial == fewest}
        if not awaited.keys() <= self._rooms.keys():
            return None
        phase = max(awaited, key=self._rooms.__getitem__)
        deadline = self._rooms[phase] * (self._timeout + _HANG_STEPS * max(paces))
        if now - self._changed <= deadline:
            return None
        rank = min(suspended, default=awaited[phase])
        return Stuck(
            rank,
            f"{'was suspended, and ' * bool(suspended)}made no progress for {deadline:.1f} s in {heartbeats[rank]}, "
            f"though recent steps took at most {max(paces):.2g} s. If it needs longer, raise launch.hang_timeout.",
            bool(suspended),
        )


class StragglerWatch:
    """Compares the ranks in windows of time. A host is a straggler if it was slow in five of the last six."""

    def __init__(self, hosts: Sequence[str]) -> None:
        """`hosts` has each rank's host."""
        self._hosts, self._began = hosts, 0.0
        self._before: dict[int, Heartbeat] = {}
        self._slow: dict[str, deque[bool]] = defaultdict(lambda: deque(maxlen=_WINDOWS))

    def look(self, heartbeats: Mapping[int, Heartbeat], now: float) -> dict[str, str | None]:
        """When a window ends, map each straggler to the evidence, and each host that kept up in all six to None."""
        if len(heartbeats) < max(len(self._hosts), 2) or (step := heartbeats[0].step) is None:
            return {}
        before, seconds = self._before, now - self._began
        if before and (seconds < _WINDOW_SECONDS or abs(step - (before[0].step or 0)) < _WINDOW_STEPS):
            return {}
        self._before, self._began = dict(heartbeats), now
        if not before:
            return {}
        causes = {self._hosts[rank]: cause for rank, cause in _slow_ranks(before, heartbeats, seconds).items()}
        for host in set(self._hosts):
            self._slow[host].append(host in causes)
        sound = {host: None for host, slow in self._slow.items() if slow.count(False) == _WINDOWS}
        return {**sound, **{host: cause for host, cause in causes.items() if sum(self._slow[host]) >= _SLOW_WINDOWS}}


def _slow_ranks(before: Mapping[int, Heartbeat], after: Mapping[int, Heartbeat], seconds: float) -> dict[int, str]:
    shares = {rank: min((after[rank].own - before[rank].own) / seconds, 1) for rank in after}
    probes = {rank: heartbeat.probe for rank, heartbeat in after.items() if heartbeat.probe}
    usual_share, usual_probe = median_low(shares.values()), median_low([high for _, high in probes.values()] or [0])
    on_host = {
        rank: f"rank {rank} spends {share:.0%} of the time on its batches or suspended, and others {usual_share:.0%}"
        for rank, share in shares.items()
        if share > usual_share + _OWN_SHARE
    }
    return on_host | {
        rank: f"a device of rank {rank} takes {best / usual_probe:.1f} times as long for a matmul as others"
        for rank, (best, _) in probes.items()
        if best > _PROBE_RATIO * usual_probe
    }
