"""Models the share of a run's time that saves and failures waste, and the save interval that minimizes it.

With a stall d for each save, a mean time between failures M and an interval T, Young and Daly's best interval is
`sqrt(2 d M) - d`. With a recovery R and a lag L, goodput is `T exp(-(R + L) / M) / (M (exp((T + d) / M) - 1))`. With a
local tier the formula is applied twice, and the goodputs are multiplied: once for the local saves with every failure,
and once for the run folder's saves with the failures that destroy every local copy.
"""

import math
from dataclasses import dataclass, replace

from longstride.trainer.checkpoint.policy.cadence import wasted_share, young_daly

MAX_SLOWDOWN = 100.0
"""A run that failures slow down more than this never ends in practice. The cap keeps its figures finite."""


@dataclass(frozen=True)
class SaveModel:
    """One way of saving on one cluster. All in seconds; an interval is the training time between two saves."""

    stall: float
    """Training time lost to a save."""
    mtbf: float
    recovery: float = 0.0
    """The time from a failure until training goes on: detection, restart and restore."""
    lag: float = 0.0
    """Training that goes on before a save is on storage. A failure in this time loses that save too."""
    busy: float = 0.0
    """The time from the start of a save until the next one can start."""
    local_goodput: float = 1.0
    """The local tier's own goodput, which includes every restart. `mtbf` then counts only failures that lose it."""
    local_first_order_waste: float = 0.0

    @property
    def best_interval(self) -> float:
        """As `checkpoint.every: auto` chooses it: Young and Daly's, and never shorter than a save takes."""
        return max(young_daly(self.stall, self.mtbf), self.busy)

    def first_order_waste(self, interval: float) -> float:
        """`interval / 2M + d / interval`, which leaves out the lag and the recovery."""
        return min(wasted_share(interval, self._stall_at(interval), self.mtbf) + self.local_first_order_waste, 1.0)

    def goodput(self, interval: float) -> float:
        """The share not wasted, with lag and recovery. Exact if failures come at random, also during recovery."""
        return self.local_goodput * interval / ((interval + self._stall_at(interval)) * self.slowdown(interval))

    def slowdown(self, interval: float) -> float:
        """The time that a cycle of training and saving takes with failures, over the time without them.

        After a failure, save k counts if the next failure comes later than `recovery + lag + k * cycle`. Summing those
        chances over k gives the saves that count in one mean time between failures.
        """
        cycle = (interval + self._stall_at(interval)) / self.mtbf
        delay = (self.recovery + self.lag) / self.mtbf
        if max(cycle, delay) > MAX_SLOWDOWN:
            return MAX_SLOWDOWN
        return min(math.exp(delay) * math.expm1(cycle) / cycle, MAX_SLOWDOWN)

    def _stall_at(self, interval: float) -> float:
        """Only one save is in flight, so training waits for a save that is still busy when the next is due."""
        return max(self.stall, self.busy - interval)


@dataclass(frozen=True)
class LocalTimes:
    stall: float
    write: float
    restore: float
    lost_share: float
    """The share of failures that destroy every local copy of some part of a checkpoint."""
    interval: float | None = None
    """The time between local saves. None means the best interval."""


@dataclass(frozen=True)
class SaveTimes:
    """The seconds that each step of saving and recovering takes, and the mean time between failures."""

    stall: float
    write: float
    verify: float
    restore: float
    restart: float
    mtbf: float
    detection: float = 0.0
    local: LocalTimes | None = None

    @property
    def usable(self) -> float:
        return self.write + self.verify

    def asynchronous(self) -> SaveModel:
        """As Longstride saves: training stops for the copy off the devices, and goes on during the rest."""
        return self._durable(self.stall, self.write, max(self.usable, self.stall))

    def synchronous(self) -> SaveModel:
        """For comparison: training stops for the whole write."""
        stall = max(self.write, self.stall)
        return self._durable(stall, 0.0, stall)

    def local_tier(self, local: LocalTimes) -> SaveModel:
        recovery = self.detection + self.restart + local.restore
        return SaveModel(local.stall, self.mtbf, recovery, local.write, local.stall + local.write)

    def faster(self, factor: float) -> "SaveTimes":
        """These times on a store that reads and writes `factor` times faster."""
        return replace(self, write=self.write / factor, verify=self.verify / factor, restore=self.restore / factor)

    def _durable(self, stall: float, lag: float, busy: float) -> SaveModel:
        if self.local is None:
            return SaveModel(stall, self.mtbf, self.detection + self.restart + self.restore, lag, busy)
        tier = self.local_tier(self.local)
        interval = self.local.interval or tier.best_interval
        left = tier.goodput(interval), tier.first_order_waste(interval)
        return SaveModel(stall, self.mtbf / self.local.lost_share, self.restore, lag, busy, *left)
