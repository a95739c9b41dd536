"""How a model is computed on a mesh. Everything that depends on the kind of device is chosen here."""

from dataclasses import dataclass

from jax.sharding import Mesh

from longstride.trainer.devices.mesh import AXES
from longstride.trainer.model.config import ModelConfig
from longstride.trainer.model.precision import Precision
from longstride.trainer.model.sharding import Sharding


@dataclass(frozen=True)
class Plan:
    model: ModelConfig
    sharding: Sharding
    precision: Precision
    loss_chunk: int


def make_plan(model: ModelConfig, mesh: Mesh, *, reduce_dtype: str = "float32") -> Plan:
    on_cpu = mesh.devices.flat[0].platform == "cpu"
    sizes = tuple(mesh.shape[axis] for axis in AXES)
    return Plan(
        model,
        Sharding(sizes, model.dim % mesh.shape["fsdp"] == 0, model.compute_dtype, reduce_dtype),
        # A CPU's low-precision products are fast only with float32 results, and all else is fastest in float32.
        Precision(model.compute_dtype, "float32" if on_cpu else model.compute_dtype),
        model.loss_chunk or 512,
    )
