"""How a model is computed on a mesh. Everything that depends on the kind of device is chosen here."""

from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh

from longstride.trainer.config.model import ModelConfig
from longstride.trainer.kernels import cudnn, expert_tiles, grouped
from longstride.trainer.kernels.precision import Precision
from longstride.trainer.model.layer_kinds import LayerKind, stack_model
from longstride.trainer.parallel.axes import AXES, GATHERED_AXES, devices_along
from longstride.trainer.parallel.gpu_specs import GPU_LOGITS, find_gpu
from longstride.trainer.parallel.sharding import Sharding

CPU_LOGITS = 2**22
"""How many logits a CPU holds at a time: as many as fit in its cache."""
MIN_LOSS_CHUNK = 512


@dataclass(frozen=True)
class ComputeSpec:
    model: ModelConfig
    sharding: Sharding
    precision: Precision
    loss_chunk: int
    attention: str
    documents: bool = True
    """Whether a row may hold several segments."""
    crowded: bool = True
    """Whether a row may hold more segments than `model.max_documents`."""
    generation: int | None = None
    """The major compute capability, on a GPU."""
    cores: int = 0
    """The number of SMs, on a GPU."""
    deterministic: bool = False
    backward_chunk: int | None = None
    """Forces cuDNN's chunked backward pass, so that the start-up check can test it on a short row."""
    cudnn_obstacle: str | None = None
    """Why cuDNN cannot be used."""
    fp8: bool = False
    watches_logits: bool = False
    """Whether attention reports each head's largest logit, for QK-clip."""
    keeps_all: bool = False
    """Whether a layer keeps all of its residuals, and not just its named activations."""
    kind: LayerKind = LayerKind()  # noqa: RUF009  (It is immutable.)
    """The kind of the layer that is being computed."""

    def for_layer(self, kind: LayerKind) -> Self:
        return replace(self, kind=kind, model=stack_model(self.model, kind.stack))

    @property
    def grouped_obstacle(self) -> str | None:
        """Why the experts cannot use the grouped kernel."""
        model = self.model
        assert model.experts is not None
        width = model.experts.mlp_dim // self.sharding.size("tensor")
        return expert_tiles.obstacle(model.compute_dtype, model.dim, width, self.generation)

    @property
    def grouped_kernel(self) -> grouped.Kernel:
        assert self.model.experts is not None
        if self.generation is None or self.grouped_obstacle or self.model.experts.kernel == "loop":
            return grouped.Loop(self.precision)
        from longstride.trainer.kernels.grouped_mosaic import Mosaic

        return Mosaic(self.generation, self.cores, axis=int(self.sharding.gathers))

    @property
    def caps_documents(self) -> bool:
        """Whether `model.max_documents` applies."""
        return self.attention == "cudnn" and self.documents


def compute_spec(model: ModelConfig, mesh: Mesh, documents: bool = True) -> ComputeSpec:
    """The spec for evaluation. It never uses fp8, with which a token's loss would depend on the rest of its batch."""
    device: Any = mesh.devices.flat[0]
    on_cpu = device.platform == "cpu"
    obstacle = cudnn.obstacle(model, device, documents)
    fastest = "blockwise" if obstacle else "cudnn"
    columns = model.padded_vocab // mesh.shape["tensor"] or 1
    return ComputeSpec(
        model=model,
        sharding=Sharding(mesh.devices.shape, model.splits_among(devices_along(mesh.shape, GATHERED_AXES)), "float32"),
        precision=Precision(model.compute_dtype, on_cpu),
        loss_chunk=model.loss_chunk or max(MIN_LOSS_CHUNK, (CPU_LOGITS if on_cpu else GPU_LOGITS) // columns),
        attention=fastest if model.attention in ("auto", "cudnn") else model.attention,
        documents=documents,
        generation=cudnn.generation(device),
        cores=0 if on_cpu else _cores(device),
        cudnn_obstacle=obstacle,
    )


def on_one_device(model: ModelConfig) -> ComputeSpec:
    """The spec for JAX's default device, with no `shard_map`."""
    return compute_spec(model, Mesh(np.array(jax.local_devices()[:1]).reshape([1] * len(AXES)), AXES))


def _cores(device: Any) -> int:
    """The GPU's number of SMs. A device that exists only for `compile` does not report it, so it is looked up."""
    gpu = find_gpu(device.device_kind)
    return getattr(device, "core_count", 0) or (gpu.cores if gpu else 0)
