"""The `mesh:` and `xla:` sections."""

import math
import re
from typing import Any, Literal

from pydantic import field_validator

from longstride.data.base.errors import InputError
from longstride.data.base.schema import LocalPath, Positive, Section, Size


class MeshConfig(Section):
    data: Size | Literal["auto"] = "auto"
    """Copies of the state. `auto` is 1, or the devices that are left if `fsdp` is a number."""
    fsdp: Size | Literal["auto"] = "auto"
    """Devices that split both the state and the batch. `auto` takes all that are left."""
    tensor: Positive = 1
    """Devices that split each layer's products."""
    expert: Positive = 1
    """Devices that split the batch, and the experts of a mixture."""
    context: Positive = 1
    """Devices that split each row, and the state."""
    pipeline: Positive = 1
    """Stages that compute different layers. They split the state too."""

    @property
    def least_devices(self) -> int:
        return math.prod(size for _, size in self if size != "auto")

    def sizes(self, devices: int) -> dict[str, int]:
        """Of each axis, on this many devices."""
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

    def shape(self, devices: int) -> tuple[int, int, int]:
        """The sizes of (data, fsdp, tensor) on this many devices."""
        sizes = self.sizes(devices)
        return sizes["data"], sizes["fsdp"], sizes["tensor"]


class XlaConfig(Section):
    flags: tuple[str, ...] = ()
    """Added to XLA_FLAGS. They win over ours, and the environment's win over them."""
    overlap: bool = True
    """On GPUs, set the flags that hide communication behind computation."""
    deterministic: bool = False
    """On GPUs, use only kernels that give the same bits on every run. A CPU always does."""
    compilation_cache: bool = True
    """Keep compiled programs, so that a restart need not compile."""
    cache_dir: LocalPath | None = None
    """By default `longstride/xla` in the user's cache folder."""
    keep_freed_memory: bool = True
    """On CPUs, stop glibc from giving the step's buffers back to the system after every step."""
    trace_from: Positive | None = None
    """The first step of a profiler trace."""
    trace_steps: Positive = 3
    """How many steps it covers."""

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
