"""Keeps a process on the cores beside its GPUs. Linux then takes its memory from that NUMA node first."""

import contextlib
import os
from collections.abc import Collection, Iterable
from pathlib import Path

_PCI_DEVICES = Path("/sys/bus/pci/devices")


def cores_beside(addresses: Iterable[str | None]) -> set[int] | None:
    """The cores for a process with the GPUs at these PCI addresses, or None if it is to stay as it is."""
    near: set[int] = set()
    for address in addresses:
        if address is None:
            return None
        try:
            for span in (_PCI_DEVICES / address / "local_cpulist").read_text().split(","):
                first, _, last = span.partition("-")
                near.update(range(int(first), int(last or first) + 1))
        except (OSError, ValueError):
            return None
    return choose_cores(near, os.sched_getaffinity(0)) if near else None


def choose_cores(near: set[int], allowed: set[int]) -> set[int] | None:
    """The near cores that are allowed. None if that is under half of them, since fewer cores could starve a rank."""
    usable = near & allowed
    return usable if 2 * len(usable) >= len(near) and usable != allowed else None


def bind(cores: Collection[int]) -> None:
    """Bind all of this process's threads to these cores. Threads that start later inherit the binding."""
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError):
            os.sched_setaffinity(int(thread), cores)
