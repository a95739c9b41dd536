"""The mesh's axes and what each one splits. Imports no JAX."""

import math
from collections.abc import Mapping
from typing import NamedTuple

Sizes = Mapping[str, int]
"""The size of every mesh axis, like `Mesh.shape`."""


class MeshAxis(NamedTuple):
    splits_batch: bool
    splits: tuple[str, ...] = ()
    """The logical axes of weights that it splits. An axis that no mesh axis lists is whole on every device."""


MESH_AXES = {  # Outermost first, so the axes with the most traffic stay inside a host. Each has a size in `mesh:`.
    "data": MeshAxis(splits_batch=True),
    "pipeline": MeshAxis(splits_batch=True, splits=("dim",)),
    "fsdp": MeshAxis(splits_batch=True, splits=("dim",)),
    "expert": MeshAxis(splits_batch=True, splits=("experts",)),
    "context": MeshAxis(splits_batch=False, splits=("dim",)),
    "tensor": MeshAxis(splits_batch=False, splits=("heads", "mlp", "vocab")),
}
AXES = tuple(MESH_AXES)
BATCH_AXES = tuple(name for name, axis in MESH_AXES.items() if axis.splits_batch)
GATHERED_AXES = ("fsdp", "context", "pipeline")
"""The axes that shard a weight's `dim` only for storage, so that it is all-gathered for use. `pipeline` comes last, so
that a stage can collect its layers before it all-gathers them."""


def devices_along(sizes: Sizes, axes: tuple[str, ...]) -> int:
    return math.prod(sizes[axis] for axis in axes)


def batch_parts(sizes: Sizes) -> int:
    """Among how many groups of devices the rows of a batch are divided."""
    return devices_along(sizes, BATCH_AXES)


def passes(sizes: Sizes, microbatches: int) -> int:
    """How often a step goes through the layers. In each pass, every stage of a pipeline feeds in one microbatch."""
    return math.ceil(microbatches / sizes["pipeline"])


def across_hosts(sizes: Sizes, devices_per_host: int) -> tuple[str, ...]:
    """The axes along which some neighbours are not in one host, or NVLink domain."""
    return tuple(a for n, a in enumerate(AXES) if sizes[a] > 1 and devices_per_host % devices_along(sizes, AXES[n:]))


def shown(sizes: Sizes) -> dict[str, int]:
    """The three usual axes, and the others where they are in use."""
    return {axis: sizes[axis] for axis in AXES if sizes[axis] > 1 or axis in ("data", "fsdp", "tensor")}


def layout(sizes: Sizes) -> str:
    return " x ".join(f"{axis} {size}" for axis, size in shown(sizes).items())
