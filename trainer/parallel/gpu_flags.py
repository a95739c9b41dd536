"""The XLA flags that shape the compiled program on a GPU."""

from longstride.trainer.config.mesh import XlaConfig

GPU_FLAGS = ("--xla_gpu_enable_triton_gemm=false", "--xla_gpu_dot_merger_threshold_mb=0")
OVERLAP_FLAGS = (
    "--xla_gpu_enable_latency_hiding_scheduler=true",
    "--xla_gpu_enable_while_loop_double_buffering=true",
    "--xla_gpu_enable_all_gather_combine_by_dim=false",
    "--xla_gpu_enable_reduce_scatter_combine_by_dim=false",
    f"--xla_gpu_all_reduce_combine_threshold_bytes={2**30}",
    f"--xla_gpu_all_gather_combine_threshold_bytes={2**33}",
    f"--xla_gpu_reduce_scatter_combine_threshold_bytes={2**33}",
    "--xla_gpu_memory_limit_slop_factor=200",  # Near its own limit, the scheduler would stop overlapping.
    "--xla_disable_hlo_passes=rematerialization",
)
DETERMINISTIC_FLAGS = ("--xla_gpu_deterministic_ops=true", "--xla_gpu_autotune_level=0")


def gpu_flags(config: XlaConfig) -> tuple[str, ...]:
    return GPU_FLAGS + (OVERLAP_FLAGS if config.overlap else ()) + (DETERMINISTIC_FLAGS if config.deterministic else ())
