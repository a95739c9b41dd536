"""How a training step is computed and compiled on a mesh."""

import os
from dataclasses import replace
from typing import Any

from jax.sharding import Mesh

from longstride.data.base.errors import InputError
from longstride.data.packing import Packing
from longstride.trainer.config import Config
from longstride.trainer.costs.memory import StepMemory
from longstride.trainer.kernels import cudnn
from longstride.trainer.model.compute_spec import ComputeSpec, compute_spec
from longstride.trainer.model.slots import all_slots, axis_problems
from longstride.trainer.parallel.gpu_specs import find_gpu
from longstride.trainer.parallel.setup import GPU_MEMORY_FRACTION, gpu_memory_fraction


def training_spec(config: Config, mesh: Mesh) -> ComputeSpec:
    model, device = config.model, mesh.devices.flat[0]
    if problems := axis_problems(model, mesh.shape):
        raise InputError("\n".join(problems))
    spec = compute_spec(model, mesh, Packing.of(config.data).mask_attention)
    if model.attention == "cudnn" and spec.cudnn_obstacle:
        raise InputError(f"model.attention is cudnn, but {spec.cudnn_obstacle}. Set model.attention=auto.")
    if model.experts and model.experts.kernel == "grouped" and spec.grouped_obstacle:
        raise InputError(f"model.experts.kernel is grouped, but {spec.grouped_obstacle}. Set it to auto.")
    if model.fp8 and device.platform != "cpu" and float(device.compute_capability) < 8.9:
        raise InputError(
            f"model.fp8 is true, but an {device.device_kind} has no fp8 matmuls. It needs an H100 or later."
        )
    if config.optimizer.qk_clip and not any(slot.part(each).logit_shares() for each, slot in all_slots(model)):
        raise InputError(
            "optimizer.qk_clip is set, but no weight of this model's attention would scale its logits. "
            "With model.qk_norm they are bounded already: leave qk_clip out."
        )
    # On a GPU, reading an elementwise result back takes as long as computing it again.
    everything = model.remat == "none" or (model.remat == "auto" and usable_memory(config, mesh) is None)
    return replace(
        spec,
        sharding=replace(spec.sharding, reduce_dtype=config.optimizer.reduce_dtype),
        deterministic=config.xla.deterministic,
        fp8=model.fp8,
        watches_logits=bool(config.optimizer.qk_clip),
        keeps_all=everything and mesh.shape["tensor"] == 1,  # Otherwise a layer would keep its all-gathered tokens.
    )


def step_memory(config: Config, mesh: Mesh, shape: tuple[int, ...]) -> StepMemory:
    return StepMemory(config, mesh.shape, shape, cudnn.generation(mesh.devices.flat[0]))


def usable_memory(config: Config, mesh: Mesh) -> float | None:
    """Bytes that a step may take on one device. A CPU has no limit, unless `cluster.gpu_memory` gives it one.

    It goes by the kind of device and never by what is free, so that every rank and every restart builds the same step.
    """
    device, stated = mesh.devices.flat[0], config.cluster.gpu_memory
    if device.platform == "cpu":
        return stated and stated * GPU_MEMORY_FRACTION
    if size := stated or ((gpu := find_gpu(device.device_kind)) and gpu.memory):
        return size * gpu_memory_fraction()
    limit = (mesh.local_devices[0].memory_stats() or {}).get("bytes_limit", 0)
    return limit // 10**9 * 10**9 or None


def compiler_options(spec: ComputeSpec) -> dict[str, Any]:
    """XLA's options for the step. On a CPU, LLVM's level 1 compiles faster than its default and its kernels are no
    slower, and XLA's default schedule would spend memory to occupy cores that the matmuls already keep busy.

    On a GPU, matmuls go to cuBLAS even in a program that has set no flags.
    """
    on_cpu = {
        "xla_backend_optimization_level": 1,
        "xla_cpu_prefer_vector_width": 512,
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    }
    ours = on_cpu if spec.precision.on_cpu else {"xla_gpu_enable_triton_gemm": False}
    return {name: value for name, value in ours.items() if name not in os.environ.get("XLA_FLAGS", "")}
