"""The `mesh:` section, which says how the devices share the work, and the `xla:` section, for the compiler."""

import math
import re
from typing import Any, Literal

from pydantic import field_validator

from longstride.data.base.errors import InputError
from longstride.data.base.schema import LocalPath, Positive, Section, Size


class MeshConfig(Section):
    data: Size | Literal["auto"] = "auto"
    """Data parallelism: replicas of the state. `auto` is 1, or the remaining devices if `fsdp` is a number."""
    fsdp: Size | Literal["auto"] = "auto"
    """FSDP (ZeRO-3): devices that split both the state and the batch. `auto` takes all the remaining devices."""
    tensor: Positive = 1
    """Tensor parallelism: devices that split each layer's matmuls, and the vocabulary."""
    expert: Positive = 1
    """Expert parallelism: devices that split the experts of an MoE, and the batch."""
    context: Positive = 1
    """Context parallelism (Ulysses): devices that split the tokens of each row, and the state."""
    pipeline: Positive = 1
    """Pipeline parallelism: stages that compute different layers. They split the batch and the state too."""

    @property
    def least_devices(self) -> int:
        return math.prod(size for _, size in self if size != "auto")

    def sizes(self, devices: int) -> dict[str, int]:
        """The size of each axis on this many devices."""
        needed, exact = self.least_devices, "auto" not in (self.data, self.fsdp)
        if devices % needed or (exact and devices != needed):
            named = [f"{axis}={size}" for axis, size in self if size != 1 or axis in ("data", "fsdp", "tensor")]
            raise InputError(
                f"The mesh is {' x '.join(named)}, so it needs {'' if exact else 'a multiple of '}{needed:,} devices, "
                f"but the job has {devices:,}.\nChange the sizes in `mesh:`, or start the job on that many devices."
            )
        sizes = {axis: 1 if size == "auto" else size for axis, size in self}
        sizes["fsdp" if self.fsdp == "auto" else "data"] *= devices // needed
        return sizes


class XlaConfig(Section):
    flags: tuple[str, ...] = ()
    """More XLA flags, as a list or one string. They override Longstride's own, and `XLA_FLAGS` overrides them. A flag
    that this jaxlib does not accept is an error."""
    overlap: bool = True
    """On GPUs, overlap collectives with computation. This turns on XLA's latency-hiding scheduler and double-buffered
    loops, combines a layer's collectives, and turns XLA's own rematerialization off."""
    deterministic: bool = False
    """On GPUs, use only kernels that repeat bit for bit, with no autotuning and with `NCCL_ALGO=Ring`. A CPU needs no
    setting."""
    compilation_cache: bool = True
    """Keep compiled programs on disk, so that a restart need not compile. Several CPU processes cannot use it."""
    cache_dir: LocalPath | None = None
    """Where compiled programs are kept. By default `JAX_COMPILATION_CACHE_DIR`, or else `longstride/xla` under
    `XDG_CACHE_HOME` or `~/.cache`. Put it on shared storage. Whoever can write there can run code in your job."""
    keep_freed_memory: bool = True
    """On CPUs, stop glibc from giving the step's buffers back to the system after every step."""
    trace_from: Positive | None = None
    """The first step to profile. Rank 0 writes the trace to `trace/` in the run folder."""
    trace_steps: Positive = 3
    """How many steps to profile."""

    @field_validator("flags", mode="before")
    @classmethod
    def _split_flags(cls, flags: Any) -> Any:
        return flags.split() if isinstance(flags, str) else flags

    @field_validator("flags")
    @classmethod
    def _look_like_flags(cls, flags: tuple[str, ...]) -> tuple[str, ...]:
        for flag in flags:
            if not re.fullmatch(r"--xla_\w+(=\S*)?", flag):
                raise ValueError(f"{flag[:80]!r} is not an XLA flag. Write it like --xla_gpu_autotune_level=4")
        return flags
