"""The options that say where a job's processes run. `launch`, `drill`, `doctor` and other commands share them."""

import dataclasses
import functools
import inspect
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from typer import Option

from longstride.data.base.errors import InputError

MAX_PROCESSES = 256
"""The most processes that one machine may run."""
_WAYS = ("hosts", "slurm", "in_allocation", "kubernetes", "in_pods")
_FOR_PODS = ("image", "volume", "namespace", "label", "node_selector", "toleration", "resource", "secret", "pod")
_ONLY_WITH = {
    "processes_per_host": _WAYS,
    "python": _WAYS,
    **dict.fromkeys(("spares", "ssh"), ("hosts",)),
    "spare_nodes": ("slurm", "in_allocation", "kubernetes", "in_pods"),
    **dict.fromkeys(("nodes", "gpus_per_node"), ("slurm", "kubernetes")),
    **dict.fromkeys(("time", "partition", "account", "sbatch"), ("slurm",)),
    **dict.fromkeys(("srun", "container"), ("slurm", "in_allocation")),
    **dict.fromkeys((*_FOR_PODS, "kubectl"), ("kubernetes",)),
}
Texts = list[str] | None


@dataclass(frozen=True)
class LaunchOptions:
    processes: Annotated[
        int | None, Option(min=1, metavar="N", help="Processes on this machine, or the total over all hosts.")
    ] = None
    devices_per_process: Annotated[
        int | None, Option(min=1, max=2048, metavar="N", help="GPUs for each process, or CPU devices to simulate.")
    ] = None
    hosts: Annotated[
        str | None,
        Option(
            metavar="LIST",
            help="Hosts to reach over ssh, with no password: a,b or user@node[01-64] or ssh://a:2222, "
            "or @FILE with one a line.",
        ),
    ] = None
    spares: Annotated[str | None, Option(metavar="LIST", help="Hot spares to reach over ssh, listed like --hosts.")] = (
        None
    )
    processes_per_host: Annotated[
        int | None,
        Option(min=1, max=MAX_PROCESSES, metavar="N", help="Processes on each host. By default one for each GPU."),
    ] = None
    ssh: Annotated[str | None, Option(metavar="COMMAND", help="The ssh command, like 'ssh -p 2222 -i key'.")] = None
    python: Annotated[
        str | None,
        Option(
            metavar="PATH",
            help="Python on the hosts, or a wrapper. By default this one's path, or python3 in a container.",
        ),
    ] = None
    env: Annotated[
        list[str] | None,
        Option(
            metavar="NAME[=VALUE]",
            help="An environment variable for the ranks. Over ssh only these, JAX_*, XLA_* and NCCL_* are passed on. "
            "For a secret give only NAME, since ps shows what you type. Repeatable.",
        ),
    ] = None
    slurm: Annotated[bool, Option("--slurm", help="Ask Slurm for the hosts.")] = False
    nodes: Annotated[int | None, Option(min=1, metavar="N", help="Nodes that train, not counting spares.")] = None
    spare_nodes: Annotated[int | None, Option(min=0, metavar="N", help="Extra nodes to keep as hot spares.")] = None
    gpus_per_node: Annotated[int | None, Option(min=1, metavar="N", help="GPUs to ask for on each node.")] = None
    time: Annotated[str | None, Option(metavar="LIMIT", help="Slurm's time limit, like 12h or 12:00:00.")] = None
    partition: Annotated[str | None, Option(metavar="NAME", help="Slurm's partition.")] = None
    account: Annotated[str | None, Option(metavar="NAME", help="Slurm's account.")] = None
    sbatch: Annotated[
        list[str] | None,
        Option(
            metavar="OPTION",
            help="Any other option for sbatch, like --sbatch=--qos=high. Nodes are taken whole unless one of these "
            "asks for CPUs or memory. Repeatable.",
        ),
    ] = None
    in_allocation: Annotated[
        bool, Option("--in-allocation", help="Use the nodes of the Slurm job that this command runs in.")
    ] = False
    srun: Annotated[
        Texts, Option(metavar="OPTION", help="An option for the srun that starts the ranks. Repeatable.")
    ] = None
    container: Annotated[
        str | None, Option(metavar="COMMAND", help="Run the ranks under this, like 'apptainer exec --nv image.sif'.")
    ] = None
    kubernetes: Annotated[bool, Option("--kubernetes", help="Run as a Kubernetes Job.")] = False
    image: Annotated[str | None, Option(metavar="NAME", help="The pods' image, with your version of Longstride.")] = (
        None
    )
    volume: Annotated[
        Texts,
        Option(
            metavar="CLAIM:PATH",
            help="A ReadWriteMany claim that all pods mount. run.dir must be on one. Relative paths start from the "
            "first, or from your current folder if that is on one. Repeatable.",
        ),
    ] = None
    namespace: Annotated[str | None, Option(metavar="NAME", help="The Job's namespace. By default kubectl's.")] = None
    label: Annotated[Texts, Option(metavar="KEY=VALUE", help="A label for the Job, such as Kueue's. Repeatable.")] = (
        None
    )
    node_selector: Annotated[Texts, Option(metavar="KEY=VALUE", help="A label that nodes must have. Repeatable.")] = (
        None
    )
    toleration: Annotated[Texts, Option(metavar="KEY[=VALUE][:EFFECT]", help="A taint to tolerate. Repeatable.")] = None
    resource: Annotated[
        Texts,
        Option(
            metavar="NAME=AMOUNT",
            help="A resource for each pod, like rdma/ib=1. /dev/shm counts as memory. Repeatable.",
        ),
    ] = None
    secret: Annotated[Texts, Option(metavar="NAME", help="A Secret whose keys become variables. Repeatable.")] = None
    pod: Annotated[
        str | None, Option(metavar="FILE", help="YAML to merge into the pods' template. List items merge by name.")
    ] = None
    kubectl: Annotated[str | None, Option(metavar="COMMAND", help="The kubectl command, with any options.")] = None
    in_pods: Annotated[bool, Option("--in-pods", hidden=True)] = False

    def __post_init__(self) -> None:
        ways = [_flag(name) for name in _WAYS if self._has(name)]
        if len(ways) > 1:
            raise InputError(f"{' and '.join(ways)} are different ways to start the processes. Give one.")
        for name, needed in _ONLY_WITH.items():
            if self._has(name) and not any(map(self._has, needed)):
                shown = [_flag(way) for way in needed if way != "in_pods"]
                raise InputError(f"{_flag(name)} applies only with {' or '.join(shown)}.")

    @property
    def given(self) -> bool:
        return self != LaunchOptions()

    def per_host(self, hosts: int) -> int | None:
        """How many processes each host runs, given the number of hosts. None if that depends on their GPUs."""
        if not (self.processes or self.processes_per_host):
            return None
        each = self.processes_per_host or max((self.processes or hosts) // hosts, 1)
        if self.processes not in (None, each * hosts):
            raise InputError(f"--processes is {self.processes}, but {hosts} hosts with {each} each run {hosts * each}.")
        if each > MAX_PROCESSES:
            raise InputError(f"A machine runs at most {MAX_PROCESSES} processes, and this asks for {each:,}.")
        return each

    def command(self, name: str, default: str = "") -> list[str]:
        """The words of an option that holds a command."""
        try:
            return shlex.split(getattr(self, name) or default)
        except ValueError as error:
            raise InputError(f"{_flag(name)}: {error}.") from error

    def flags(self, *names: str) -> list[str]:
        """The named options as they would be typed."""
        values = {name: getattr(self, name) for name in names if self._has(name)}
        lists = {name: value if isinstance(value, list) else [value] for name, value in values.items()}
        return [_flag(name) + f"={item}" * (item is not True) for name, items in lists.items() for item in items]

    def _has(self, name: str) -> bool:
        value = getattr(self, name)
        return value is not None and value is not False and value != []


def with_launch_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer each field of `LaunchOptions` in place of the command's keyword parameter `options`."""
    fields = dataclasses.fields(LaunchOptions)

    @functools.wraps(command)
    def expanded(**arguments: Any) -> None:
        options = LaunchOptions(**{field.name: arguments.pop(field.name) for field in fields})
        command(options=options, **arguments)

    own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != "options"]
    shared = [
        inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=field.type)
        for field in fields
    ]
    expanded.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *shared)}
    return expanded


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
