"""Brings the largest memory use and batch time of any process to rank 0, with no extra collective. Imports no JAX.

Each reading travels with the step's save and stop requests, as a logarithm in a field of bits, exact to 0.3%.
"""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

_PER_DOUBLING = 128
_REFRESH_SECONDS = 0.25
"""How often the readings are renewed. Each renewal costs a transfer to the devices."""


class _Field(NamedTuple):
    shift: int
    most: int
    unit: float

    def encode(self, value: float | None) -> int:
        if value is None:
            return 0
        return min(1 + round(_PER_DOUBLING * math.log2(max(value / self.unit, 1))), self.most) << self.shift

    def decode(self, bits: int) -> float | None:
        code = bits >> self.shift & self.most
        return self.unit * 2 ** ((code - 1) / _PER_DOUBLING) if code else None


_OWN_SECONDS, _MEMORY = _Field(8, 2**12 - 1, 1e-6), _Field(20, 2**11 - 1, 2.0**25)
GAUGE_MASKS = tuple(field.most << field.shift for field in (_OWN_SECONDS, _MEMORY))


class Readings(NamedTuple):
    """The decoded readings, under their names in metrics.jsonl."""

    slowest_rank_seconds: float | None = None
    device_memory_bytes: float | None = None

    @classmethod
    def decode(cls, bits: int) -> "Readings":
        memory = _MEMORY.decode(bits)
        return cls(_OWN_SECONDS.decode(bits), memory and round(memory))


class Gauges:
    def __init__(self, own_seconds: Callable[[], float], memory: Callable[[], int | None]) -> None:
        """`own_seconds` is a running total."""
        self._own_seconds, self._memory = own_seconds, memory
        self._bits, self._steps, self._total, self._read_at = 0, 0, own_seconds(), -math.inf

    def bits(self) -> int:
        """The encoded readings. Call it once a step."""
        self._steps += 1
        if (now := time.monotonic()) >= self._read_at + _REFRESH_SECONDS:
            before, self._total, self._read_at = self._total, self._own_seconds(), now
            self._bits = _OWN_SECONDS.encode((self._total - before) / self._steps) | _MEMORY.encode(self._memory())
            self._steps = 0
        return self._bits
