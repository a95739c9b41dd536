"""The model of a step's time: kernels run one after another, and collectives overlap them and slow them down.

`compile` simulates XLA's own schedule on this timeline, and `plan` an approximation of it. Imports no JAX.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

from longstride.tools.compile.rates import BEST, LIKELY, WORST, Rates, Transfer
from longstride.tools.compile.target import Target
from longstride.trainer.config import Config
from longstride.trainer.costs.size import flops_per_token

PARTS = ("products", "attention", "memory", "contention", "collectives", "host")
"""Where the time goes. `products` are matmuls, `contention` is what kernels lose to collectives, and the last two are
waits."""


class Timeline:
    def __init__(self) -> None:
        self.now, self.spent = 0.0, dict.fromkeys(PARTS, 0.0)
        self._free_at: dict[object, float] = {}
        self._running: list[tuple[float, float, float]] = []
        """The start, the end and the slowdown of each collective that has not ended."""

    def compute(self, part: str, seconds: float) -> None:
        """Runs a kernel that takes `seconds` when it has the GPU to itself."""
        started, left = self.now, seconds
        while left > 0 and (running := [each for each in self._running if each[1] > self.now]):
            self._running, speed = running, 1.0
            for start, _, slowdown in running:
                speed *= 1 - slowdown * (start <= self.now)
            change = min(start if start > self.now else end for start, end, _ in running)
            if left <= (change - self.now) * speed:
                self.now, left = self.now + left / speed, 0
            else:
                self.now, left = change, left - (change - self.now) * speed
        self.now += left
        self.spent[part] += seconds
        self.spent["contention"] += max(0.0, self.now - started - seconds)

    def start(self, transfer: Transfer, stream: object) -> float:
        """Starts a collective, and returns the time at which it ends. Collectives on one stream take turns."""
        start = max(self.now, self._free_at.get(stream, 0.0))
        self._free_at[stream] = start + transfer.seconds
        self._running.append((start + transfer.latency, start + transfer.seconds, transfer.slowdown))
        return start + transfer.seconds

    def wait(self, until: float, part: str = "collectives") -> None:
        self.spent[part] += max(0.0, until - self.now)
        self.now = max(self.now, until)

    def repeat(self, spent: Mapping[str, float], times: float) -> None:
        """Runs a loop, given what one iteration spends on each part."""
        for part, seconds in spent.items():
            if part in ("products", "attention", "memory"):
                self.compute(part, times * seconds)
            else:
                self.wait(self.now + times * seconds, part)


@dataclass(frozen=True)
class StepTime:
    step_seconds: float
    step_seconds_range: tuple[float, float]
    """The step's time with every assumed rate at its best, and with every one at its worst."""
    mfu: float
    mfu_range: tuple[float, float]
    seconds: dict[str, float]

    @classmethod
    def of(cls, config: Config, target: Target, shape: tuple[int, int], play: Callable[[Rates], Timeline]) -> Self:
        best, likely, worst = (play(Rates(config, target, outlook)) for outlook in (BEST, LIKELY, WORST))
        flops = shape[0] * shape[1] * flops_per_token(config.model, shape[1])
        at_peak = flops / target.devices / target.gpu.peak(config.model.compute_dtype)
        mfus = at_peak / best.now, at_peak / worst.now
        return cls(likely.now, (best.now, worst.now), at_peak / likely.now, mfus, likely.spent)
