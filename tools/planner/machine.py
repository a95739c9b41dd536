"""Describes the cluster that a plan is for, from the config, from measurements, or as the least that the mesh needs."""

import math
from dataclasses import dataclass, replace

from longstride.data.base.errors import InputError
from longstride.tools.compile.target import Target
from longstride.tools.planner.inputs import Inputs
from longstride.tools.planner.measured import Measurements, first
from longstride.trainer.config import Config
from longstride.trainer.config.mesh import MeshConfig
from longstride.trainer.parallel.axes import across_hosts
from longstride.trainer.parallel.gpu_specs import GPUS, find_gpu

DEFAULT_GPU = "H100"
DEFAULT_GPUS_PER_HOST = 8
DEFAULT_PRICE = 2.5


@dataclass(frozen=True)
class Machine:
    gpu: str
    hosts: int
    devices: int
    mesh: tuple[int, int, int]
    """The sizes of the data, fsdp and tensor axes."""
    axes: dict[str, int]
    """The size of every axis."""
    device_memory: float | None
    peak_flops: float | None
    hourly_cost: float

    @property
    def target(self) -> Target | None:
        """This cluster as the input of a speed estimate. None for a device that has no published rates."""
        if (gpu := find_gpu(self.gpu)) is None:
            return None
        gpu = replace(gpu, half_flops=self.peak_flops or 0, float32_flops=self.peak_flops or 0)
        return Target(gpu, self.hosts, max(1, self.devices // self.hosts), int(self.device_memory or gpu.memory))


def same_device(one: str, other: str) -> bool:
    """Whether two names, such as `h100` and `NVIDIA H100 80GB HBM3`, mean the same device."""
    if find_gpu(one) or find_gpu(other):
        return find_gpu(one) == find_gpu(other)
    return one.lower() in other.lower() or other.lower() in one.lower()


def on_this_gpu(config: Config, measurements: Measurements, inputs: Inputs) -> Measurements:
    """Only what was measured on the kind of device that the plan is for."""
    gpu = config.cluster.gpu or next((figures.device_kind for figures in measurements.values()), DEFAULT_GPU)
    kept = {origin: figures for origin, figures in measurements.items() if same_device(figures.device_kind, gpu)}
    inputs.warnings += [
        f"The figures of {origin} are not used: they are from {figures.device_kind}, and this plan is for {gpu}."
        for origin, figures in measurements.items()
        if origin not in kept
    ]
    return kept


def describe_machine(config: Config, measurements: Measurements, inputs: Inputs) -> Machine:
    cluster = config.cluster
    found = next(((figures.device_kind, origin) for origin, figures in measurements.items()), None)
    name = inputs.choose(
        "GPU",
        "",
        measured=None if cluster.gpu else found,
        stated=(cluster.gpu, "cluster.gpu"),
        default=(DEFAULT_GPU, "default"),
    )
    hosts, devices = _count(config, name, measurements, inputs)
    memory, peak = _ratings(config, name, measurements, inputs)
    default_price = (0.0, "no GPU") if name == "cpu" else (DEFAULT_PRICE, "default")
    price = inputs.choose(
        "Price of a GPU-hour", "dollars", stated=(cluster.price, "cluster.price"), default=default_price
    )
    try:
        axes = config.mesh.sizes(devices)
    except InputError as error:
        inputs.warnings.append(f"{str(error).splitlines()[0]} The figures are for fsdp={devices}.")
        axes = MeshConfig().sizes(devices)
    mesh = axes["data"], axes["fsdp"], axes["tensor"]
    machine = Machine(name, hosts, devices, mesh, axes, memory, peak, price * devices)
    inputs.warnings += [
        f"mesh.{axis} ({axes[axis]}) spans hosts, so each layer's matmuls wait for the network."
        for axis in across_hosts(axes, machine.target.nvlink_domain if machine.target else devices // hosts)
        if axis in ("expert", "context", "tensor")
    ]
    return machine


def _count(config: Config, name: str, measurements: Measurements, inputs: Inputs) -> tuple[int, int]:
    """The number of hosts and the number of devices."""
    cluster, least = config.cluster, config.mesh.least_devices
    in_a_host = gpu.in_a_host if (gpu := find_gpu(name)) else DEFAULT_GPUS_PER_HOST
    found = first(measurements, "devices")
    if found and not cluster.hosts and not cluster.gpus_per_host and found[0] % least == 0:
        devices = inputs.measured("Devices", "count", int(found[0]), found[1])
        usual = (math.ceil(devices / in_a_host), f"{in_a_host} devices a host")
        return int(inputs.choose("Hosts", "count", measured=first(measurements, "hosts"), default=usual)), devices
    usual = (in_a_host, "default") if cluster.hosts else (math.gcd(least, in_a_host), "the mesh")
    per_host = inputs.choose(
        "GPUs a host", "count", stated=(cluster.gpus_per_host, "cluster.gpus_per_host"), default=usual
    )
    hosts = inputs.choose(
        "Hosts", "count", stated=(cluster.hosts, "cluster.hosts"), default=(math.ceil(least / per_host), "the mesh")
    )
    return hosts, hosts * per_host


def _ratings(
    config: Config, name: str, measurements: Measurements, inputs: Inputs
) -> tuple[float | None, float | None]:
    """A device's memory and peak FLOP/s. For a device with no data sheet, the doctor's matmul stands for the peak."""
    cluster, gpu, dtype = config.cluster, find_gpu(name), config.model.compute_dtype
    if gpu is None and cluster.gpu_tflops is None and not measurements:
        raise InputError(
            f"cluster.gpu: {name!r} is not one of {', '.join(GPUS)}.\n"
            "For another device, also give cluster.gpu_tflops and cluster.gpu_memory."
        )
    memory: float | None = inputs.choose(
        "Memory of a device",
        "bytes",
        measured=first(measurements, "device_memory"),
        stated=(cluster.gpu_memory, "cluster.gpu_memory"),
        default=(gpu.memory, "data sheet") if gpu else (None, "not known"),
    )
    peak: float | None = inputs.choose(
        f"Peak rate in {dtype}",
        "flop/s",
        measured=None if gpu or cluster.gpu_tflops else first(measurements, "matmul_flops"),
        stated=(cluster.gpu_tflops and cluster.gpu_tflops * 1e12, "cluster.gpu_tflops"),
        default=(gpu.peak(dtype), "data sheet") if gpu else (None, "not known"),
    )
    return memory, peak
