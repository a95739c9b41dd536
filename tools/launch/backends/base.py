"""The interface between the supervisor and a back end, such as ssh or Slurm. The supervisor treats all alike.

To add one, write a `Backend` and select it in `cluster.py`. If its agents call the supervisor, use `calling.py`.
"""

import math
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, Protocol

from longstride.tools.launch import wire
from longstride.tools.launch.link import Link
from longstride.tools.launch.verdict import AttemptVerdict

AGENT = "longstride.tools.launch.agent"
Role = Literal["host", "spare"]


def python_command(module: str, python: str | None = None) -> list[str]:
    return [python or sys.executable, "-P", "-m", module]


class AgentGroup:
    """Agents that were started together. This base class is enough for agents that are connected from the start."""

    def __init__(self, *links: Link) -> None:
        self.links = {link.host: link for link in links}

    def admit(self) -> dict[Link, str]:
        """Connect the agents that have called, and return those that never will.

        Each comes with the cause, which is empty if another host is to blame.
        """
        return {}

    def ends_within(self, seconds: float) -> bool:
        """Whether whatever runs all these agents has ended, or does so within this time."""
        return False

    def close(self, patience: float) -> None:
        """Release the group's resources. It is called once all links are hung up."""

    def review(self, verdict: AttemptVerdict, working: set[Link], ended_later: set[str]) -> AttemptVerdict:
        """After `close`: correct the verdict on an attempt that used the links `working`."""
        return verdict


class Backend(Protocol):
    """A way to start agents on hosts. The default methods suit a back end that has no scheduler."""

    hosts: tuple[str, ...]
    spares: tuple[str, ...] = ()
    is_local: bool = False
    """Whether the hosts are only names for processes on this machine."""
    job: str | None = None
    """The scheduler's id of the job, which a requeue keeps."""
    was_requeued: bool = False
    can_requeue: bool = False

    def start_agents(self, hosts: Mapping[str, int], role: Role, logs: Path) -> Iterator[AgentGroup]:
        """Start an agent on each host, without waiting for it. Each host comes with a number to name its log by."""
        ...

    def coordinator_host(self, greetings: Mapping[str, wire.Ready]) -> str:
        """The address at which all these hosts can reach the first."""
        ...

    def still_allocated(self, hosts: Sequence[str]) -> Sequence[str]:
        return hosts

    def present(self) -> Sequence[str] | None:
        """The hosts that can take ranks now, in the order to use them. None if the set of hosts is fixed."""
        return None

    def evicted(self) -> Collection[str]:
        """The hosts that the scheduler has taken back, or has announced that it will."""
        return ()

    def before_attempt(self) -> None:
        """The supervisor calls this before it starts each attempt."""
        return

    def seconds_left(self) -> float:
        """The time until the scheduler ends the job."""
        return math.inf

    def requeue(self, bad_hosts: Collection[str], is_ending: Callable[[], bool]) -> None:
        """If `can_requeue`: have the job started again, on other hosts than these. Raises `FaultError` if refused."""
        return
