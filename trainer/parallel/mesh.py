"""The mesh of devices, and whether a config fits on it."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from longstride.data.base.errors import InputError
from longstride.trainer.config import Config
from longstride.trainer.config.mesh import MeshConfig
from longstride.trainer.parallel.axes import AXES, BATCH_AXES, GATHERED_AXES, devices_along
from longstride.trainer.parallel.fit import fit_problems

log = logging.getLogger(__name__)

ROWS = PartitionSpec(BATCH_AXES)


def build_mesh(config: MeshConfig, devices: Sequence[Any] | None = None) -> Mesh:
    """Devices are laid out host by host with `tensor` innermost, so the busiest collectives get the fastest links."""
    ordered = sorted(jax.devices() if devices is None else devices, key=lambda d: (d.process_index, d.id))
    sizes = config.sizes(len(ordered))
    return Mesh(np.reshape(ordered, [sizes[axis] for axis in AXES]), AXES, axis_types=(AxisType.Auto,) * len(AXES))


def batch_sharding(mesh: Mesh) -> NamedSharding:
    """The sharding of a [rows, seq] array. Devices along `context` and `tensor` hold the same rows."""
    return NamedSharding(mesh, ROWS)


def check_fit(config: Config, mesh: Mesh, shapes: Iterable[tuple[int, int]]) -> None:
    """Refuse a mesh that does not divide the model, or one of the (batch size, seq_len) in `shapes`."""
    model, fsdp = config.model, devices_along(mesh.shape, GATHERED_AXES)
    if problems := fit_problems(config, mesh.shape, shapes):
        raise InputError("\n".join(problems))
    if not model.splits_among(fsdp) and jax.process_index() == 0:
        key, size = next((key, size) for key, size in model.split_dims.items() if size % fsdp)
        log.warning(
            f"{key} ({size:,}) does not divide among {fsdp} devices, so each holds a copy of the state. "
            "To shard it, set mesh.fsdp to a number that divides both."
        )
