"""The XLA flags that shape the compiled program on a GPU."""

import math

from longstride.trainer.config import Config
from longstride.trainer.config.mesh import XlaConfig

GPU_FLAGS = ("--xla_gpu_enable_triton_gemm=false", "--xla_gpu_dot_merger_threshold_mb=0")
OVERLAP_FLAGS = (
    "--xla_gpu_enable_latency_hiding_scheduler=true",
    "--xla_gpu_collective_domain_assignment=scale_up_fabric",  # NVLink's collectives need not wait for the network's.
    "--xla_gpu_enable_while_loop_double_buffering=true",
    "--xla_gpu_enable_all_gather_combine_by_dim=false",
    "--xla_gpu_enable_reduce_scatter_combine_by_dim=false",
    f"--xla_gpu_all_reduce_combine_threshold_bytes={2**30}",
    f"--xla_gpu_all_gather_combine_threshold_bytes={2**33}",
    f"--xla_gpu_reduce_scatter_combine_threshold_bytes={2**33}",
    "--xla_gpu_memory_limit_slop_factor=1000",  # Near its own limit, the scheduler would stop overlapping.
    "--xla_disable_hlo_passes=rematerialization",
)
DETERMINISTIC_FLAGS = ("--xla_gpu_deterministic_ops=true", "--xla_gpu_autotune_level=0")


def gpu_flags(config: XlaConfig) -> tuple[str, ...]:
    return GPU_FLAGS + (OVERLAP_FLAGS if config.overlap else ()) + (DETERMINISTIC_FLAGS if config.deterministic else ())


def network_flags(config: Config) -> tuple[str, ...]:
    """Makes XLA's scheduler start each collective between hosts as early as the program lets it.

    XLA's cost model overestimates some matmuls 70 times. So XLA is told that the network is very slow, and the layer
    loops say where each collective must end. XLA ignores the network's speed unless the number of groups that run a
    collective divides `gpus_per_node`, which is therefore multiplied by the replicas.
    """
    mesh, in_a_host = config.mesh, config.cluster.gpus_per_host or 8
    devices = (config.cluster.hosts or 1) * in_a_host
    replicas = mesh.data if mesh.data != "auto" else 1 if mesh.fsdp == "auto" else devices // mesh.least_devices
    groups = max(replicas, 1) * math.lcm(in_a_host, mesh.expert * mesh.tensor)
    options = f"nic_speed_gbps=0.1,gpus_per_node={groups}"
    if mesh.tensor == mesh.context == mesh.expert == mesh.pipeline == 1:  # Then the same suits NVLink's collectives.
        options += ",partition_size=1"
    return (f"--xla_gpu_analytical_latency_estimator_options={options}",) if config.xla.overlap else ()
