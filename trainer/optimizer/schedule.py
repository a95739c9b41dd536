"""The learning rate, worked out on the host, where counts of tokens are exact. Imports no JAX."""

import math
from dataclasses import dataclass, replace

from longstride.data.base.errors import InputError
from longstride.trainer.config.optimizer import OptimizerConfig


@dataclass(frozen=True)
class SchedulePoint:
    """Where a step lies in the schedule. Lengths are in the unit of `optimizer.warmup`, and count from the stage's
    start. A schedule is a function from this to a share of `optimizer.lr`, and is called only after the warm-up."""

    now: int
    warmup: int
    horizon: int
    decay: int
    final_lr_ratio: float

    @property
    def done(self) -> float:
        """Rises from 0 at the end of the warm-up to 1 at the horizon, and stays there."""
        if self.now <= self.warmup:
            return 0.0
        return 1.0 if self.now >= self.horizon else (self.now - self.warmup) / (self.horizon - self.warmup)


def learning_rate(config: OptimizerConfig, *, step: int, tokens: int, total_steps: int, total_tokens: int) -> float:
    """The learning rate of update `step`, counted from 1. `tokens` includes that step's own."""
    now, end = (step, total_steps) if config.warmup.unit == "steps" else (tokens, total_tokens)
    if now < config.warmup.amount:
        return config.lr * now / config.warmup.amount
    horizon = end if config.horizon is None else config.horizon.amount
    decay = horizon // 5 if config.decay is None else config.decay.amount
    point = SchedulePoint(now, config.warmup.amount, horizon, decay, config.final_lr_ratio)
    share = config.find_schedule()(point)
    if not hasattr(share, "__float__") or not 0 <= float(share) < math.inf:
        raise InputError(
            f"optimizer.schedule: {config.schedule} returned {share!r} at {now:,} {config.warmup.unit}. "
            "It must return a share of optimizer.lr: a finite number that is not negative."
        )
    return config.lr * float(share)


def constant(point: SchedulePoint) -> float:
    return 1.0


def cosine(point: SchedulePoint) -> float:
    return _above_floor(point, (1 + math.cos(math.pi * point.done)) / 2)


def linear(point: SchedulePoint) -> float:
    return _above_floor(point, 1 - point.done)


def wsd(point: SchedulePoint) -> float:
    """Warmup-stable-decay: the peak learning rate until `decay` before the horizon, and then a linear decay."""
    return linear(replace(point, warmup=max(point.warmup, point.horizon - point.decay)))


def _above_floor(point: SchedulePoint, share: float) -> float:
    return point.final_lr_ratio + (1 - point.final_lr_ratio) * share
