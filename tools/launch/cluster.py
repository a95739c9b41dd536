"""The hosts of a job, how many processes each runs, and the back end that reaches them."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from longstride.data.base.errors import InputError
from longstride.tools.launch import wire
from longstride.tools.launch.backends.base import Backend
from longstride.tools.launch.backends.kubernetes.backend import KubernetesBackend
from longstride.tools.launch.backends.local import LocalBackend
from longstride.tools.launch.backends.slurm.backend import open_slurm
from longstride.tools.launch.backends.ssh import SshBackend
from longstride.tools.launch.options import LaunchOptions
from longstride.tools.launch.output import logging_in_background
from longstride.trainer.distributed.gpus import visible_gpus

_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_FORWARDED = ("JAX_", "XLA_", "NCCL_")


@dataclass(frozen=True)
class Cluster:
    backend: Backend
    hosts: tuple[str, ...]
    """`hosts` and `spares` start as the back end's, and change when a host is replaced."""
    spares: tuple[str, ...]
    processes_per_host: int | None
    """None until the hosts have told how many GPUs they have."""
    devices_per_process: int | None
    environment: Mapping[str, str]


@contextlib.contextmanager
def open_cluster(options: LaunchOptions) -> Iterator[Cluster]:
    environment = read_variables(options)
    with logging_in_background(), _open_backend(options) as backend:
        each = options.per_host(len(backend.hosts))
        yield Cluster(backend, backend.hosts, backend.spares, each, options.devices_per_process, environment)


def _open_backend(options: LaunchOptions) -> contextlib.AbstractContextManager[Backend]:
    if options.slurm or options.in_allocation:
        return open_slurm(options)
    if options.in_pods:
        return contextlib.closing(KubernetesBackend(options))
    if options.kubernetes:
        raise InputError("--kubernetes works with launch, doctor and drill. Run other commands in a pod of your own.")
    return contextlib.nullcontext(LocalBackend(options) if options.hosts is None else SshBackend(options))


def processes_for_gpus(environment: Mapping[str, str], greetings: Sequence[wire.Ready], devices: int | None) -> int:
    """How many processes with this many devices each host runs.

    It goes by the host with the most GPUs, so that one that has lost a GPU fails and is named.
    """
    gpus = [visible_gpus(environment, greeting.gpus) for greeting in greetings if greeting.has_plugin]
    return max(max(gpus, default=0) // (devices or 1), 1)


def read_variables(options: LaunchOptions) -> dict[str, str]:
    """What `--env` names, and the settings of JAX, XLA and NCCL, which ssh would not pass on."""
    return {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)} | named_variables(options)


def named_variables(options: LaunchOptions) -> dict[str, str]:
    variables = {}
    for item in options.env or ():
        name, equals, value = item.partition("=")
        if not _VARIABLE.fullmatch(name):
            raise InputError(f"--env {name[:100]!r}: this is not the name of a variable.")
        if not equals and name not in os.environ:
            raise InputError(f"--env {name}: this variable is not set here. Set it, or write {name}=VALUE.")
        variables[name] = value if equals else os.environ[name]
    return variables
