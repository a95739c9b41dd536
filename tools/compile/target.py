"""Describes the cluster to compile for. XLA's GPU compiler needs only a description of the devices."""

import importlib
import math
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from longstride.data.base.errors import InputError, missing_extra
from longstride.tools.compile.compiler_log import compiler_log
from longstride.trainer.config import Config
from longstride.trainer.parallel.cpu_only import stay_on_cpu
from longstride.trainer.parallel.gpu_flags import gpu_flags, network_flags
from longstride.trainer.parallel.gpu_specs import GPUS, Gpu, find_gpu
from longstride.trainer.parallel.install import check_install
from longstride.trainer.parallel.setup import ask_for_gpu_memory, gpu_memory_fraction, set_xla_flags

MAX_DEVICES = 2**17
CUDNN_VERSION = (9, 25)
_USUAL_GPU = "H100"


@dataclass(frozen=True)
class Target:
    gpu: Gpu
    hosts: int
    gpus_per_host: int
    memory: int

    @property
    def devices(self) -> int:
        return self.hosts * self.gpus_per_host

    @property
    def nvlink_domain(self) -> int:
        """The GPUs that NVLink joins: one host's, or on NVL72 racks the largest equal share of each rack."""
        hosts = (n for n in range(1, self.gpu.rack // self.gpus_per_host + 1) if self.hosts % n == 0)
        return max(hosts, default=1) * self.gpus_per_host

    @property
    def usable_memory(self) -> int:
        """The share that `train` lets XLA take. The rest is for NCCL and the driver."""
        return int(self.memory * gpu_memory_fraction())


def describe_target(config: Config) -> Target:
    """The cluster in the config's `cluster:` section. By default H100s in hosts of eight, as few as the mesh allows."""
    cluster = config.cluster
    gpu = find_gpu(cluster.gpu or _USUAL_GPU)
    if gpu is None:
        raise InputError(f"cluster.gpu: {cluster.gpu!r} is not one of {', '.join(GPUS)}.")
    per_host = cluster.gpus_per_host or gpu.in_a_host
    hosts = cluster.hosts or math.ceil(config.mesh.least_devices / per_host)
    if hosts * per_host > MAX_DEVICES:
        raise InputError(f"This compiles for at most {MAX_DEVICES:,} devices, not {hosts * per_host:,}.")
    return Target(gpu, hosts, per_host, cluster.gpu_memory or gpu.memory)


def has_gpu_compiler() -> bool:
    return any("cuda" in plugin.name for plugin in metadata.entry_points(group="jax_plugins"))


def load_gpu_compiler(config: Config) -> None:
    """Start JAX with the flags that `train` would set on a GPU. Call this before anything else imports JAX."""
    check_install(needs_plugin=True)
    if not has_gpu_compiler():
        raise missing_extra("XLA's GPU compiler (Linux only; no GPU is needed)", "compile")
    stay_on_cpu()
    ask_for_gpu_memory()
    set_xla_flags(gpu_flags(config.xla) + network_flags(config), config.xla)
    with compiler_log():
        importlib.import_module("jax").devices()


def absent_devices(target: Target) -> list[Any]:
    from jax.experimental import topologies

    domain = target.nvlink_domain
    shape = f"{target.devices // domain}x{domain // target.gpus_per_host}x{target.gpus_per_host}"
    topology = topologies.get_topology_desc("cluster", "cuda", target_config=_description(target), topology=shape)
    return list(topology.devices)


def _description(target: Target) -> str:
    """XLA's GpuTargetConfigProto. The clock and the cache are typical values; they steer only its cost model."""
    gpu = target.gpu
    major, minor = gpu.compute_capability
    shared_memory, lanes = (164 * 1024, 64) if major == 8 else (228 * 1024, 128)
    return f"""
        gpu_device_info {{
          cuda_compute_capability {{ major: {major} minor: {minor} }}
          core_count: {gpu.cores} fpus_per_core: {lanes} clock_rate_ghz: 1.9 l2_cache_size: {50 * 2**20}
          device_memory_size: {target.memory} memory_bandwidth: {int(gpu.memory_bandwidth)}
          shared_memory_per_core: {shared_memory} shared_memory_per_block_optin: {shared_memory - 1024}
          shared_memory_per_block: 49152 registers_per_core_limit: 65536 registers_per_block_limit: 65536
          threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
        }}
        platform_name: "CUDA" device_description_str: "NVIDIA {gpu.name}"
        dnn_version_info {{ major: {CUDNN_VERSION[0]} minor: {CUDNN_VERSION[1]} }}
        runtime_version {{ major: 12 minor: 9 }}
    """
