"""Decides which of a host's GPUs a process takes. This happens before JAX starts, since JAX opens all that it sees."""

import functools
import itertools
import re
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path

from longstride.data.base.errors import FaultError
from longstride.trainer.distributed.rank_info import PROCESSES
from longstride.trainer.distributed.rendezvous import LocalRank

_DRIVER_SECONDS = 20
_DRIVER_LINE = re.compile(r"^(GPU-\S+), ([0-9A-F]+):([0-9A-F:.]+)$", re.MULTILINE | re.IGNORECASE)
_FABRIC_LINE = re.compile(r"^([0-9a-f-]{32,36}), (\d+)$", re.MULTILINE | re.IGNORECASE)


def visible_gpus(env: Mapping[str, str], on_host: int | None = None) -> int:
    """How many GPUs a process with this environment sees. For another host, `on_host` is the count that it reported."""
    if (env.get("JAX_PLATFORMS") or "cuda").split(",")[0] not in ("cuda", "gpu"):
        return 0
    if (listed := _listed(env)) is not None:
        return len(listed)
    return (len(driver_gpus()) or len(list(Path("/dev").glob("nvidia[0-9]*")))) if on_host is None else on_host


@functools.cache
def driver_gpus() -> dict[str, str]:
    """The PCI address of each GPU that this process may open, by UUID, in the order in which CUDA numbers them."""
    lines = _DRIVER_LINE.findall(_ask_driver("uuid,pci.bus_id"))
    return {uuid: f"{int(domain, 16):04x}:{rest.lower()}" for uuid, domain, rest in lines}


@functools.cache
def nvlink_domain() -> str:
    """An id that is the same on hosts that NVLink joins, as in an NVL72 rack. Empty on any other host."""
    found = _FABRIC_LINE.search(_ask_driver("fabric.clusterUuid,fabric.cliqueId"))
    return f"{found[1]}.{found[2]}" if found and found[1].strip("0-") else ""


def _ask_driver(fields: str) -> str:
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_DRIVER_SECONDS
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def pci_addresses(env: Mapping[str, str], indices: Iterable[int]) -> list[str | None]:
    """The PCI addresses of these visible GPUs. None for one that the driver does not list, such as a MIG instance."""
    gpus, listed = driver_gpus(), _listed(env)
    numbered = {str(number): address for number, address in enumerate(gpus.values())}
    return [
        numbered.get(name) or next((address for uuid, address in gpus.items() if uuid.startswith(name)), None)
        for name in (listed[index] if listed else str(index) for index in indices)
    ]


def own_gpus(env: Mapping[str, str], visible: int, local: LocalRank, wanted: int | None) -> list[int] | None:
    """This process's GPUs, as indices among the visible ones. None means all of them."""
    if visible == 0:
        return None
    if _has_gpus_to_itself(env, visible):
        local = LocalRank()
    each = wanted or visible // local.count
    if each * local.count > visible or (wanted is None and visible % local.count):
        need = f"{wanted * local.count}" if wanted else f"a multiple of {local.count}"
        raise FaultError(
            f"{local.count} processes on this host share {visible} GPUs, but {need} were expected. "
            "To run on the CPU, set JAX_PLATFORMS=cpu."
        )
    return None if each == visible else list(range(local.index * each, (local.index + 1) * each))


def _listed(env: Mapping[str, str]) -> list[str] | None:
    """The numbers or UUID prefixes in `CUDA_VISIBLE_DEVICES`. CUDA stops at the first entry that is neither."""
    if (text := env.get("CUDA_VISIBLE_DEVICES")) is None:
        return None
    return list(itertools.takewhile(re.compile(r"\d+$|GPU-|MIG-").match, map(str.strip, text.split(","))))


def _has_gpus_to_itself(env: Mapping[str, str], visible: int) -> bool:
    """Slurm may number each task's own GPUs from 0, so that tasks with different GPUs look as if they shared them.

    Its variables alone prove nothing: all the ranks that one task starts inherit them, and binding may be off.
    """
    asked = re.search(r"gpu[^,]*?[:=](\d+)(,|$)", env.get("SLURM_TRES_PER_TASK", ""))
    each = asked[1] if asked else env.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]
    processes, tasks = env.get(PROCESSES) or env.get("OMPI_COMM_WORLD_SIZE"), env.get("SLURM_STEP_NUM_TASKS")
    return processes in (None, tasks) and each == str(visible)
