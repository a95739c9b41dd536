"""What an attempt knows of its ranks: where they run, how they are doing, and what has gone wrong."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from longstride.data.base import durable
from longstride.tools.launch import wire
from longstride.tools.launch.pace import HangWatch, StragglerWatch
from longstride.tools.launch.verdict import Exited, Incident, is_final, is_trouble
from longstride.trainer.config import Config
from longstride.trainer.distributed.heartbeat import Heartbeat

_FINAL_GRACE_SECONDS = 10.0


class Ranks:
    """A host's ranks are consecutive and take its GPUs in order, so the mesh is the same for any number of them."""

    def __init__(self, hosts: Sequence[str], each: int, config: Config) -> None:
        self.of_host = {host: range(index * each, (index + 1) * each) for index, host in enumerate(hosts)}
        self.hosts = [host for host in hosts for _ in range(each)]
        """Each rank's host."""
        self.pids, self.heartbeats, self.suspended = dict[int, int](), dict[int, Heartbeat](), set[int]()
        self.hangs, self.stragglers = HangWatch(config, len(self.hosts)), StragglerWatch(self.hosts)

    def update(self, alive: wire.Alive) -> None:
        for rank, heartbeat, is_suspended in alive.ranks:
            (self.suspended.add if is_suspended else self.suspended.discard)(rank)
            if heartbeat:
                self.heartbeats[rank] = heartbeat

    def write(self, logs: Path, incidents: Sequence[Incident]) -> None:
        codes = {incident.rank: incident.code for incident in incidents if isinstance(incident, Exited)}
        ranks = [
            {"rank": rank, "host": host, "pid": self.pids.get(rank), "exit": codes.get(rank)}
            | ({"phase": heartbeat.phase, "step": heartbeat.step} if (heartbeat := self.heartbeats.get(rank)) else {})
            for rank, host in enumerate(self.hosts)
        ]
        with contextlib.suppress(OSError):
            durable.write_json(logs / "ranks.json", {"version": 1, "ranks": ranks})


@dataclass
class Troubles:
    incidents: list[Incident] = field(default_factory=list)
    """Every incident in order of arrival, including the ranks that exited cleanly."""
    noticed: float | None = None
    """When the first failure was seen, in seconds since the epoch."""
    excuse: str | None = None
    """The cause of a pause, of the supervisor or of storage, that came just before the first failure."""
    has_hung: bool = False
    """Whether the first failure was a hang that `HangWatch` found."""
    abort_at: float | None = None
    """When the remaining ranks are to be ended, by `time.monotonic`."""

    def note(self, incident: Incident, ranks: Ranks, recent_pause: str | None) -> None:
        self.incidents.append(incident)
        if is_trouble(incident):
            if self.noticed is None:
                self.noticed, self.excuse = time.time(), recent_pause
            # After bad input or a divergence the other ranks are leaving too, and rank 0 may still be recording why.
            is_orderly = isinstance(incident, Exited) and is_final(incident, ranks.heartbeats.get(incident.rank))
            when = time.monotonic() + _FINAL_GRACE_SECONDS * is_orderly
            self.abort_at = min(self.abort_at or when, when)
