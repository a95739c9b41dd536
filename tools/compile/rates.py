"""How long kernels and collectives take on a cluster, by what others have measured. Imports no JAX.

Each figure is a pair, the best and the worst of the published measurements, and docs/concepts/estimates.md gives its
source. None is fitted to a whole training step, so that whole steps can test them.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from longstride.tools.compile.collectives import RINGS
from longstride.tools.compile.target import Target
from longstride.trainer.config import Config
from longstride.trainer.kernels.cudnn_limits import Call
from longstride.trainer.parallel.axes import AXES, Sizes, across_hosts, devices_along

BEST, LIKELY, WORST = 0.0, 0.5, 1.0
"""Where to take each figure between the two of its pair, on a logarithmic scale."""
Pair = tuple[float, float]


class _Measured(NamedTuple):
    """For one generation of GPUs. Rates are shares of the data sheet's, so that they carry over to its other cards."""

    matmul: Pair
    fp8_matmul: Pair
    grouped_matmul: Pair
    nvlink: Pair
    attention: dict[int, Pair]
    """By the length of a row: causal attention's forward and backward rates, with heads of 128."""


def _shares(peak: float, *rates: float) -> Pair:
    return rates[0] / peak, rates[1] / peak


_HOPPER = _Measured(
    matmul=_shares(989, 753, 701),
    fp8_matmul=_shares(1979, 1453, 1300),
    grouped_matmul=_shares(2250, 1315, 1175),  # Blackwell's.
    nvlink=_shares(450, 361, 285),
    attention={
        2048: _shares(989, 484, 370),
        4096: _shares(989, 591, 474),
        8192: _shares(989, 644, 541),
        32768: _shares(989, 688, 581),
    },
)
_BLACKWELL = _Measured(
    matmul=_shares(2250, 1745, 1417),
    fp8_matmul=_shares(2250, 1745, 1417),
    grouped_matmul=_shares(2250, 1315, 1175),
    nvlink=_shares(900, 682, 682 * 285 / 361),
    attention={2048: _shares(2500, 1097, 885), 4096: _shares(2500, 1408, 1148), 8192: _shares(2500, 1574, 1332)},
)
_SINGLE = (1.0, 701 / 753)
"""The spread that a rate gets if it was measured only once: that of Hopper's matmuls."""
_MEMORY = 2.85 / 3.35
_NARROW_HEADS = (358 / 484, 299 / 370)
"""Forward and backward, of heads of 64 against heads of 128."""
_DETERMINISTIC_ON_BLACKWELL = 1157 / 1332
_PORT = _shares(50, 48, 46)
_KERNEL_SECONDS, _HOST_WAIT_SECONDS = (5e-6, 8e-6), 6.7e-6
_COLLECTIVE_SECONDS, _HOP_SECONDS = (25e-6, 700e-6), (4e-6, 14e-6)
_NVLINK_CORES, _NETWORK_CORES = 24, (4, 20)
_SLOWDOWN_BESIDE_NVLINK = 1 - 1.18 / 2.08
_EXPERT_SPREAD = 0.3
"""The standard deviation of the experts' loads as a share of their mean. At best the load is even."""


class Transfer(NamedTuple):
    """One collective."""

    latency: float
    sending: float
    slowdown: float
    """The share of their speed that kernels lose while it sends."""
    on_network: bool

    @property
    def seconds(self) -> float:
        return self.latency + self.sending


class Rates:
    """The speeds of one GPU of a cluster, in FLOP/s, bytes a second and seconds."""

    def __init__(self, config: Config, target: Target, outlook: float = LIKELY) -> None:
        self._outlook, self._gpu, self._deterministic = outlook, target.gpu, config.xla.deterministic
        self._measured = _BLACKWELL if target.gpu.generation >= 10 else _HOPPER
        self._peak = target.gpu.peak(config.model.compute_dtype)
        self.products = self._peak * self._pick(self._measured.matmul)
        self.fp8_products = (target.gpu.fp8_flops or self._peak) * self._pick(self._measured.fp8_matmul)
        self.grouped_products = self._peak * self._pick(self._measured.grouped_matmul)
        self.memory = target.gpu.memory_bandwidth * _MEMORY * self._pick(_SINGLE)
        self.link = config.cluster.link or target.gpu.link_bandwidth * self._pick(self._measured.nvlink)
        self.network, self.nvlink_domain = config.cluster.network, target.nvlink_domain
        self.kernel_seconds, self.host_wait_seconds = self._pick(_KERNEL_SECONDS), _HOST_WAIT_SECONDS
        self.expert_spread = _EXPERT_SPREAD * (outlook > BEST)

    def to_json(self, seq_len: int, head_dim: int) -> dict[str, float]:
        attention = 7 / sum(n / self.attention(seq_len, head_dim, n == 5) for n in (2, 5))
        return {name: value for name, value in vars(self).items() if name[0] != "_"} | {"attention": attention}

    def traffic_seconds(self, size: float, kernels: float = 1) -> float:
        """For kernels that do little but read and write `size` bytes in all."""
        return kernels * self.kernel_seconds + size / self.memory

    def matmul_seconds(self, flops: float, size: float, kind: str = "products", kernels: float = 1) -> float:
        """A small matmul's rate is low because of its fixed cost, and a thin one's because of its `size` in bytes."""
        rate: float = getattr(self, kind)
        return kernels * self.kernel_seconds + max(flops / rate, size / self.memory)

    def attention(self, length: float, head_dim: int, backward: bool) -> float:
        """FLOP/s where a query sees half of `length` keys on average. For rows shorter than any that was measured, the
        rate is extrapolated."""
        lengths, shares = zip(*sorted(self._measured.attention.items(), reverse=True), strict=True)
        points, costs = [1 / each for each in lengths], [1 / each[backward] for each in shares]
        slope = (costs[-1] - costs[-2]) / (points[-1] - points[-2])
        cost = float(np.interp(1 / length, points, costs)) + slope * max(0, 1 / length - points[-1])
        narrow = _NARROW_HEADS[backward] if head_dim <= 64 else 1
        return float(self._peak / cost * self._pick(_SINGLE) * narrow)

    def attention_seconds(self, call: Call, seen: float, backward: bool) -> float:
        """For one call of cuDNN, in which each query sees `seen` keys on average."""
        seconds = call.flops(seen, backward) / self.attention(max(2 * seen, 1), call.head_dim, backward)
        if backward and self._deterministic and self._gpu.generation >= 10:
            seconds /= _DETERMINISTIC_ON_BLACKWELL
        elif backward and self._deterministic:  # It writes out each score's gradient, and reads that again.
            scores, other_keys = call.queries * seen, 8 * call.head_dim * (call.keys - call.queries)
            seconds += 2 * call.rows * call.heads * (2 * scores + other_keys) / self.memory
        return self.kernel_seconds + seconds

    def transfer(self, kind: str, sent: float, mesh: Sizes, axes: tuple[str, ...], calls: float = 1) -> Transfer:
        """A collective along `axes`, in which each GPU sends `sent` bytes."""
        fixed, devices = calls * self._pick(_COLLECTIVE_SECONDS), devices_along(mesh, axes)
        slowdown = self._pick((_NVLINK_CORES / self._gpu.cores, _SLOWDOWN_BESIDE_NVLINK))
        if (near := _in_one_domain(tuple(mesh[axis] for axis in AXES), axes, self.nvlink_domain)) == devices:
            return Transfer(fixed, sent / self.link, slowdown, on_network=False)
        rate = self.network * self._pick(_PORT)
        if kind in RINGS:  # A ring leaves an NVLink domain through the ports of all the GPUs that it has there.
            rate *= near
            hops = devices - 1.0
            if kind == "all-reduce":  # A small one takes a tree, unless determinism forbids that.
                hops = 2 * (hops if self._deterministic else min(hops, near + math.log2(devices / near)))
            fixed += calls * hops * self._pick(_HOP_SECONDS)
        elif kind == "all-to-all":
            rate *= (devices - 1) / (devices - near)
        rate = min(rate, self.link)
        slowdown = max(self._pick(_NETWORK_CORES) / self._gpu.cores, slowdown * rate / self.link)
        return Transfer(fixed, sent / rate, slowdown, on_network=True)

    def _pick(self, pair: Pair) -> float:
        return float(pair[0] ** (1 - self._outlook) * pair[1] ** self._outlook)


@functools.lru_cache(maxsize=256)
def _in_one_domain(sizes: tuple[int, ...], axes: tuple[str, ...], domain: int) -> int:
    """How many of the GPUs that work together along `axes` are joined by NVLink."""
    mesh = dict(zip(AXES, sizes, strict=True))
    if not set(axes) & set(across_hosts(mesh, domain)):
        return devices_along(mesh, axes)
    room = {axis: domain // devices_along(mesh, AXES[n + 1 :]) for n, axis in enumerate(AXES)}
    return max(1, min(devices_along(mesh, axes) // 2, math.prod(max(1, min(mesh[a], room[a])) for a in axes)))
