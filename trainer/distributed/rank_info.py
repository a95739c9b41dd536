"""Finds this process's rank and its job's size in the environment, so that `train` also runs with no supervisor.

The first of these that is set wins: LONGSTRIDE_RANK and LONGSTRIDE_PROCESSES; Open MPI's variables; those of a Slurm
step; Kubeflow's JAX_PROCESS_ID, JAX_NUM_PROCESSES and JAX_COORDINATOR_ADDRESS. LONGSTRIDE_COORDINATOR=HOST:PORT
overrides rank 0's address, and is needed with our own variables or with Open MPI 5 on several hosts.
"""

import contextlib
import ipaddress
import random
import re
import socket
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from longstride.data.base.errors import InputError
from longstride.data.base.lock import machine_name
from longstride.trainer.distributed.hostlist import expand_hosts

RANK, PROCESSES, COORDINATOR = "LONGSTRIDE_RANK", "LONGSTRIDE_PROCESSES", "LONGSTRIDE_COORDINATOR"
HOST = "LONGSTRIDE_HOST"
PORTS = range(20000, 32000)
"""The ports that a job listens on. They lie below those that Linux gives to outgoing connections."""
_MAX_PROCESSES = 1_000_000
_SLURM_SPECIAL_STEPS = 0xFFFFFFF0  # The batch script and salloc's shell have step numbers above this.


@dataclass(frozen=True)
class RankInfo:
    rank: int = 0
    size: int = 1
    host: str = "127.0.0.1"
    """Where rank 0 listens."""
    port: int = 0
    origin: str = ""
    """The variable that gave the size, for messages."""

    @property
    def coordinator(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def find_rank_info(env: Mapping[str, str]) -> RankInfo:
    # Open MPI comes before Slurm: inside an allocation, mpirun's ranks inherit the Slurm variables of its daemons.
    if env.get(RANK) or env.get(PROCESSES):
        rank_name, size_name, default_address = RANK, PROCESSES, _no_address
    elif env.get("OMPI_COMM_WORLD_SIZE"):
        rank_name, size_name, default_address = "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", _mpi_address
    elif _is_slurm_task(env):
        size_name = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in env else "SLURM_NTASKS"
        rank_name, default_address = "SLURM_PROCID", _slurm_address
    elif env.get("JAX_NUM_PROCESSES"):
        rank_name, size_name, default_address = "JAX_PROCESS_ID", "JAX_NUM_PROCESSES", _kubeflow_address
    else:
        return RankInfo()
    size = _number(env, size_name, range(1, _MAX_PROCESSES + 1))
    if size == 1:
        return RankInfo(origin=size_name)
    rank = _number(env, rank_name, range(size))
    host, port = _parse_address(env, COORDINATOR) if env.get(COORDINATOR) else default_address(env)
    return RankInfo(rank, size, host, port, size_name)


def host_name(env: Mapping[str, str]) -> str:
    """This host's name, as the launcher knows it."""
    return env.get(HOST) or env.get("SLURMD_NODENAME") or machine_name()


def unused_slurm_tasks(env: Mapping[str, str]) -> int:
    """`SLURM_NTASKS` if this process was not started as one of those tasks, and otherwise 0."""
    tasks = env.get("SLURM_NTASKS", "")
    return int(tasks) if tasks.isdecimal() and not find_rank_info(env).origin else 0


def free_port() -> int:
    for port in random.sample(PORTS, 100):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("", port))
            return port
    raise OSError(f"there is no free port from {PORTS[0]} to {PORTS[-1]}")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _is_slurm_task(env: Mapping[str, str]) -> bool:
    """A batch script and an interactive shell have Slurm's variables too, but no peers."""
    step = env.get("SLURM_STEP_ID", "0")
    is_step = step.isdecimal() and int(step) < _SLURM_SPECIAL_STEPS and "SLURM_PTY_PORT" not in env
    return is_step and bool(env.get("SLURM_STEP_NODELIST")) and "SLURM_PROCID" in env


def _kubeflow_address(env: Mapping[str, str]) -> tuple[str, int]:
    return _parse_address(env, "JAX_COORDINATOR_ADDRESS")


def _slurm_address(env: Mapping[str, str]) -> tuple[str, int]:
    step = f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}"
    return expand_hosts(env["SLURM_STEP_NODELIST"])[0], _port_for(step)


def _mpi_address(env: Mapping[str, str]) -> tuple[str, int]:
    mpirun = env.get("OMPI_MCA_orte_hnp_uri", "")
    port = _port_for(env.get("PMIX_NAMESPACE", mpirun))
    if env.get("OMPI_COMM_WORLD_LOCAL_SIZE") == env["OMPI_COMM_WORLD_SIZE"]:
        return "127.0.0.1", port
    if match := re.search(r"tcp://([^,:;]+)|tcp6://\[([^,\]]+)", mpirun):  # Open MPI 5 no longer says where mpirun is.
        return match[1] or match[2], port
    return _no_address(env)


def _no_address(env: Mapping[str, str]) -> tuple[str, int]:
    raise InputError(
        f"This job has several processes, so set {COORDINATOR} to rank 0's host and a free port: HOST:PORT"
    )


def _port_for(job: str) -> int:
    return PORTS[zlib.crc32(job.encode()) % len(PORTS)]


def _parse_address(env: Mapping[str, str], name: str) -> tuple[str, int]:
    text = env.get(name, "")
    match = re.fullmatch(r"\[?([\w.:%-]+?)\]?:(\d{1,5})", text)
    if not match or not 0 < int(match[2]) < 65536:
        raise InputError(f"{name} is {text[:200]!r}, but must be a host and a port, like node1:29500.")
    return match[1], int(match[2])


def _number(env: Mapping[str, str], name: str, allowed: range) -> int:
    text = env.get(name, "")
    if not (text.isdecimal() and len(text) < 10 and int(text) in allowed):
        found = repr(text[:50]) if text else "not set"
        raise InputError(f"{name} is {found}, but must be a number from {allowed[0]:,} to {allowed[-1]:,}.")
    return int(text)
