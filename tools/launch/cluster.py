"""The hosts of a job, and the three ways to start an agent on one: directly, through ssh and through srun."""

import contextlib
import os
import re
import shlex
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from longstride.data.base.errors import InputError
from longstride.tools.launch import slurm, wire
from longstride.tools.launch.options import LaunchOptions
from longstride.tools.launch.output import logging_in_background
from longstride.trainer.distributed.gpus import visible_gpus
from longstride.trainer.distributed.hostlist import expand_hosts
from longstride.trainer.distributed.rank_info import is_loopback

_AGENT = ("-P", "-m", "longstride.tools.launch.agent")
_HOST = re.compile(r"\w[\w.@:%/-]{0,252}", re.ASCII)
_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_FORWARDED = ("JAX_", "XLA_", "NCCL_")
_SSH_OPTIONS = ("-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=30")
_MAX_HOST_FILE = 16 << 20


@dataclass(frozen=True)
class Cluster:
    hosts: tuple[str, ...]
    spares: tuple[str, ...]
    processes_per_host: int | None
    """None until the hosts have told how many GPUs they have."""
    devices_per_process: int | None
    environment: Mapping[str, str]
    agent_command: Callable[[str], list[str]]
    """For a host; under Slurm, for several with commas between them."""
    is_local: bool = False
    """With `--processes`, each process on this machine stands for a host of its own."""
    slurm_job: str | None = None


@contextlib.contextmanager
def open_cluster(options: LaunchOptions) -> Iterator[Cluster]:
    """With `--slurm` this waits for an allocation, and holds it until the block ends."""
    environment = read_variables(options)
    with logging_in_background():
        if options.slurm:
            with slurm.allocation(options) as (job, nodes):
                yield _in_slurm(options, environment, job, nodes)
        elif options.in_allocation:
            yield _in_slurm(options, environment, *slurm.current_allocation())
        elif options.hosts is not None:
            yield _over_ssh(options, environment, options.hosts)
        else:
            hosts = tuple(f"local-{index}" for index in range(options.per_host(1) or 1))
            each, devices = 1 if options.processes else None, options.devices_per_process
            yield Cluster(hosts, (), each, devices, environment, lambda _: [sys.executable, *_AGENT], is_local=True)


def processes_for_gpus(cluster: Cluster, greetings: Sequence[wire.Message], devices_per_process: int | None) -> int:
    """For each host. It goes by the host with the most GPUs, so that one that has lost a GPU fails and is named."""
    gpus = [visible_gpus(cluster.environment, greeting["gpus"]) for greeting in greetings if greeting["has_plugin"]]
    return max(max(gpus, default=0) // (devices_per_process or 1), 1)


def coordinator_host(cluster: Cluster, greetings: Sequence[wire.Message]) -> str:
    """An ssh host may be an alias that only this machine knows, so use the address at which it was reached."""
    if cluster.is_local or cluster.slurm_job:
        return "127.0.0.1" if cluster.is_local else cluster.hosts[0]
    first, *others = [str(greeting["address"]) for greeting in greetings]
    reaches_all = first and (not is_loopback(first) or all(map(is_loopback, others)))
    return first if reaches_all else str(greetings[0]["name"])


def read_variables(options: LaunchOptions) -> dict[str, str]:
    """What `--env` names, and the settings of JAX, XLA and NCCL, which ssh would not pass on."""
    variables = {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)}
    for item in options.env or ():
        name, equals, value = item.partition("=")
        if not _VARIABLE.fullmatch(name):
            raise InputError(f"--env {name[:100]!r}: this is not the name of a variable.")
        if not equals and name not in os.environ:
            raise InputError(f"--env {name}: this variable is not set here. Set it, or write {name}=VALUE.")
        variables[name] = value if equals else os.environ[name]
    return variables


def _over_ssh(options: LaunchOptions, environment: dict[str, str], listed: str) -> Cluster:
    hosts = _read_hosts(listed, "--hosts")
    spares = _read_hosts(options.spares, "--spares") if options.spares is not None else ()
    if twice := [host for host, count in Counter(hosts + spares).items() if count > 1]:
        raise InputError(f"{twice[0]} is listed twice. To run several processes on a host, use --processes-per-host.")
    try:
        ssh = shlex.split(options.ssh or "ssh")
    except ValueError as error:
        raise InputError(f"--ssh: {error}.") from error
    if not ssh or not shutil.which(ssh[0]):
        raise InputError(f"--hosts needs the command {''.join(ssh[:1])!r}, which is not on PATH.")
    remote = shlex.join(["exec", options.python or sys.executable, *_AGENT])

    def command(host: str) -> list[str]:
        return [*ssh, *_SSH_OPTIONS, host, remote]

    return Cluster(hosts, spares, options.per_host(len(hosts)), options.devices_per_process, environment, command)


def _in_slurm(options: LaunchOptions, environment: dict[str, str], job: str, nodes: list[str]) -> Cluster:
    working = len(nodes) - (options.spare_nodes or 0)
    if working < 1:
        raise InputError(f"Slurm job {job} has {len(nodes)} nodes, so --spare-nodes leaves none to work.")

    def command(hosts: str) -> list[str]:
        return [*slurm.srun(job, hosts.split(",")), options.python or sys.executable, *_AGENT]

    hosts, spares, each = tuple(nodes[:working]), tuple(nodes[working:]), options.per_host(working)
    return Cluster(hosts, spares, each, options.devices_per_process, environment, command, slurm_job=job)


def _read_hosts(text: str, flag: str) -> tuple[str, ...]:
    if text.startswith("@"):
        try:
            with Path(text[1:]).open() as file:
                content = file.read(_MAX_HOST_FILE + 1)
        except (OSError, ValueError) as error:
            raise InputError(f"{flag} {text}: this file cannot be read: {error}") from error
        if len(content) > _MAX_HOST_FILE:
            raise InputError(f"{flag} {text}: a list of hosts has at most 16 MiB.")
        text = re.sub(r"#.*", "", content)
    hosts = tuple(expand_hosts(text))
    if not hosts:
        raise InputError(f"{flag} names no host.")
    if wrong := [host for host in hosts if not _HOST.fullmatch(host)]:
        raise InputError(f"{flag}: {wrong[0][:100]!r} is not a host name. Write name, user@name or ssh://name:port.")
    return hosts
