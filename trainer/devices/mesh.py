"""The `data x fsdp x tensor` mesh, and whether a config fits on it."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from longstride.data.errors import InputError
from longstride.trainer.config import Config
from longstride.trainer.devices.config import MeshConfig

log = logging.getLogger(__name__)

AXES = ("data", "fsdp", "tensor")
BATCH_AXES = ("data", "fsdp")
ROWS = PartitionSpec(BATCH_AXES)


def build_mesh(config: MeshConfig, devices: Sequence[Any] | None = None) -> Mesh:
    """Devices are laid out host by host with `tensor` innermost, so the busiest collectives get the fastest links."""
    ordered = sorted(jax.devices() if devices is None else devices, key=lambda d: (d.process_index, d.id))
    return Mesh(np.array(ordered).reshape(config.shape(len(ordered))), AXES, axis_types=(AxisType.Auto,) * len(AXES))


def batch_sharding(mesh: Mesh) -> NamedSharding:
    """Of a [rows, seq] array. Devices along `tensor` hold the same rows."""
    return NamedSharding(mesh, ROWS)


def check_fit(config: Config, mesh: Mesh, shapes: Iterable[tuple[int, int]]) -> None:
    """Refuse a mesh that does not divide the model, or one of the (batch size, seq_len) in `shapes`."""
    model, microbatches = config.model, config.train.microbatches
    data, fsdp, tensor = (mesh.shape[axis] for axis in AXES)
    split_by_tensor = {
        "model.heads": model.heads,
        "model.kv_heads": model.kv_heads,
        "model.mlp_dim": model.mlp_dim,
        "model.vocab_size, once padded": model.padded_vocab,
    }
    problems = [
        f"{name} ({size:,}) is not a multiple of mesh.tensor ({tensor})."
        for name, size in split_by_tensor.items()
        if size % tensor
    ]
    problems += [
        f"A batch of {rows:,} rows does not divide into mesh.data x mesh.fsdp x train.microbatches = "
        f"{data} x {fsdp} x {microbatches} equal parts. Make train.batch_size a multiple of "
        f"{data * fsdp * microbatches:,}, or use another mesh."
        for rows in sorted({rows for rows, _ in shapes})
        if rows % (data * fsdp * microbatches)
    ]
    if model.dim % fsdp and config.mesh.fsdp != "auto":
        problems.append(f"model.dim ({model.dim:,}) is not a multiple of mesh.fsdp ({fsdp}).")
    if problems:
        raise InputError("\n".join(problems))
    if model.dim % fsdp and jax.process_index() == 0:
        log.warning(
            f"model.dim ({model.dim:,}) does not divide among {fsdp} devices, so each holds a copy of the state. "
            "To shard it, set mesh.fsdp to a number that divides both."
        )
