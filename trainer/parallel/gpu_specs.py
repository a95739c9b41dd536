"""The GPUs that we know, with the dense rates of NVIDIA's data sheets. Imports no JAX.

A GB200 or GB300 is one GPU of an NVL72 rack, not the superchip of two.
"""

import re
from dataclasses import dataclass

GPU_LOGITS = 2**29
"""How many logits a GPU holds at a time: enough to keep it busy."""


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: int
    """Bytes, as sold. A device reports a few percent more, and the driver takes some."""
    half_flops: float
    """The peak FLOP/s of bfloat16 and float16 matmuls."""
    fp8_flops: float | None
    """The same in fp8, or None where the GPU has no fp8 matmuls."""
    float32_flops: float
    """The same in float32, without TF32, which we do not use."""
    memory_bandwidth: float
    compute_capability: tuple[int, int]
    cores: int
    link_bandwidth: float
    """Bytes a second to the host's other GPUs: half of the data sheet's two-way figure for NVLink, or for PCIe."""
    rack: int = 0
    """How many GPUs NVLink joins across hosts, or 0 if it stays within a host."""

    @property
    def generation(self) -> int:
        return self.compute_capability[0]

    @property
    def in_a_host(self) -> int:
        """The usual number of these GPUs in a host."""
        return 4 if self.rack else 8

    def peak(self, dtype: str) -> float:
        return self.float32_flops if dtype == "float32" else self.half_flops


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("A100", 80 * 10**9, 312e12, None, 19.5e12, 2.039e12, (8, 0), 108, 300e9),
        Gpu("A100-40GB", 40 * 10**9, 312e12, None, 19.5e12, 1.555e12, (8, 0), 108, 300e9),
        Gpu("H100", 80 * 10**9, 989e12, 1979e12, 67e12, 3.35e12, (9, 0), 132, 450e9),
        Gpu("H100-PCIe", 80 * 10**9, 756e12, 1513e12, 51e12, 2.0e12, (9, 0), 114, 64e9),
        Gpu("H100-NVL", 94 * 10**9, 835e12, 1670e12, 60e12, 3.9e12, (9, 0), 132, 64e9),
        Gpu("H200", 141 * 10**9, 989e12, 1979e12, 67e12, 4.8e12, (9, 0), 132, 450e9),
        Gpu("H200-NVL", 141 * 10**9, 835e12, 1670e12, 60e12, 4.8e12, (9, 0), 132, 64e9),
        Gpu("B200", 180 * 10**9, 2250e12, 4500e12, 75e12, 8.0e12, (10, 0), 148, 900e9),
        Gpu("GB200", 186 * 10**9, 2500e12, 5000e12, 80e12, 8.0e12, (10, 0), 152, 900e9, rack=72),
        Gpu("B300", 270 * 10**9, 2250e12, 4500e12, 75e12, 7.7e12, (10, 3), 148, 900e9),
        Gpu("GB300", 279 * 10**9, 2500e12, 5000e12, 80e12, 8.0e12, (10, 3), 152, 900e9, rack=72),
    )
}


def find_gpu(device_kind: str) -> Gpu | None:
    """Looks up a name such as `h100`, or a device's own, such as `NVIDIA A100-SXM4-40GB`. Only whole words match."""
    words = _words(device_kind)
    matches = [gpu for gpu in GPUS.values() if _words(gpu.name) <= words and "mig" not in words]
    return max(matches, key=lambda gpu: len(gpu.name), default=None)


def peak_flops(device_kind: str, dtype: str) -> float | None:
    """FLOP/s of one device, or None where it is not known."""
    gpu = find_gpu(device_kind)
    return None if gpu is None else gpu.peak(dtype)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", name.lower()))
