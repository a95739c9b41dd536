"""Which of a host's GPUs a process takes. Decided before JAX starts, since JAX opens all that it sees."""

import re
from collections.abc import Mapping
from pathlib import Path

from longstride.data.errors import FaultError
from longstride.trainer.cluster.roll_call import Seat


def visible_gpus(env: Mapping[str, str]) -> int:
    if env.get("JAX_PLATFORMS") == "cpu":
        return 0
    if (listed := env.get("CUDA_VISIBLE_DEVICES")) is not None:
        return sum(name.strip() not in ("", "-1", "NoDevFiles") for name in listed.split(","))
    return len(list(Path("/dev").glob("nvidia[0-9]*")))


def own_gpus(env: Mapping[str, str], visible: int, seat: Seat, wanted: int | None) -> list[int] | None:
    """Indices among the visible GPUs, or None for all of them."""
    if visible == 0:
        return None
    # Slurm numbers each task's own GPUs from 0, so tasks with different GPUs look as if they shared them.
    if "SLURM_GPUS_PER_TASK" in env or re.search("gpu", env.get("SLURM_TRES_PER_TASK", "")):
        seat = Seat()
    each = wanted or visible // seat.count
    if each * seat.count > visible or (wanted is None and visible % seat.count):
        need = f"{wanted * seat.count}" if wanted else f"a multiple of {seat.count}"
        raise FaultError(
            f"{seat.count} processes on this host share {visible} GPUs, but {need} were expected. "
            "To run on the CPU, set JAX_PLATFORMS=cpu."
        )
    return None if each == visible else list(range(seat.index * each, (seat.index + 1) * each))
