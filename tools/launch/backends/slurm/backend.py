"""The back end for the nodes of a Slurm allocation."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path

from longstride.data.base.errors import InputError
from longstride.tools.launch import wire
from longstride.tools.launch.backends.base import AgentGroup, Backend, Role
from longstride.tools.launch.backends.slurm import commands
from longstride.tools.launch.backends.slurm.guard import Guard
from longstride.tools.launch.backends.slurm.requeue import requeue
from longstride.tools.launch.backends.slurm.step import SlurmStep
from longstride.tools.launch.options import LaunchOptions


@contextlib.contextmanager
def open_slurm(options: LaunchOptions) -> Iterator[Backend]:
    """With `--slurm` this waits for an allocation, and holds it until the block ends."""
    with contextlib.ExitStack() as held:
        job, nodes = (
            held.enter_context(commands.allocation(options)) if options.slurm else commands.current_allocation()
        )
        guard = held.enter_context(contextlib.closing(Guard(job, commands.host_python(options))))
        yield SlurmBackend(job, nodes, options, guard)


class SlurmBackend(Backend):
    def __init__(self, job: str, nodes: Sequence[str], options: LaunchOptions, guard: Guard) -> None:
        working = len(nodes) - (options.spare_nodes or 0)
        if working < 1:
            raise InputError(f"Slurm job {job} has {len(nodes)} nodes, so --spare-nodes leaves none to work.")
        self.hosts, self.spares = tuple(nodes[:working]), tuple(nodes[working:])
        self.job = self._job = job
        self.was_requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
        self.can_requeue = os.environ.get("ENVIRONMENT") == "BATCH"  # Slurm cannot requeue an interactive job.
        self._agent, self._guard = commands.agent_command(options), guard

    def start_agents(self, hosts: Mapping[str, int], role: Role, logs: Path) -> Iterator[AgentGroup]:
        yield SlurmStep(
            self._job, list(hosts), self._agent, logs / ("srun.log" if role == "host" else "srun-spares.log")
        )

    def coordinator_host(self, greetings: Mapping[str, wire.Ready]) -> str:
        return next(iter(greetings))

    def still_allocated(self, hosts: Sequence[str]) -> Sequence[str]:
        nodes = commands.nodes_of(self._job) or hosts
        return [host for host in hosts if host in nodes]

    def before_attempt(self) -> None:
        if self.can_requeue and (own := os.environ.get("SLURMD_NODENAME", "")) in self.hosts + self.spares:
            self._guard.renew(own)

    def seconds_left(self) -> float:
        return commands.seconds_left(self._job)

    def requeue(self, bad_hosts: Collection[str], is_ending: Callable[[], bool]) -> None:
        requeue(self._job, bad_hosts, is_ending)
