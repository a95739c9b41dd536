"""Detects loss spikes, NaNs and divergence from the steps' results alone, so that all ranks see them at one step."""

import math
from dataclasses import dataclass, replace

from longstride.data.base.errors import CheckFailedError
from longstride.trainer.config import Config
from longstride.trainer.config.divergence import DivergenceConfig

_BASELINE_STEPS = 50
_LEAST_SPIKE = 0.5
"""In nats. A loss near zero can double and mean nothing."""
_SETTLING_STEPS = 5
_OVERFLOWS = 3


class DivergedError(CheckFailedError):
    def __init__(self, message: str, first: int = 0, last: int = 0) -> None:
        super().__init__(message)
        self.first, self.last = first, last
        """The first and the last step that showed the divergence."""


@dataclass(frozen=True)
class Health:
    """The divergence detector's state. It is saved with each checkpoint, so a resume does not reset it."""

    skipped_in_a_row: int = 0
    spikes_in_a_row: int = 0
    baseline: float | None = None

    @property
    def in_doubt(self) -> bool:
        return self.skipped_in_a_row > 0 or self.spikes_in_a_row > 0

    def after(self, config: DivergenceConfig, loss: float, skipped: bool) -> "Health":
        health = replace(self, skipped_in_a_row=self.skipped_in_a_row + 1 if skipped else 0)
        if not config.rewind:
            return health
        if not math.isfinite(loss) or (self.baseline is not None and loss > config.spike * self.baseline):
            return replace(health, spikes_in_a_row=self.spikes_in_a_row + 1)
        baseline = loss if self.baseline is None else self.baseline + (loss - self.baseline) / _BASELINE_STEPS
        return replace(health, spikes_in_a_row=0, baseline=baseline or None)  # A batch with no targets has loss 0.

    def check(self, config: DivergenceConfig, max_skipped: int, step: int) -> None:
        if self.skipped_in_a_row >= max_skipped:
            count, symptom = self.skipped_in_a_row, "the gradient was not finite (train.max_skipped_steps)"
        elif config.rewind and self.spikes_in_a_row >= config.patience:
            count, symptom = self.spikes_in_a_row, f"the loss was not finite, or over {config.spike:g} times its mean"
        else:
            return
        first = step - count + 1
        raise DivergedError(f"The run has diverged: in steps {first} to {step}, {symptom}.", first, step)


@dataclass(frozen=True)
class LossWatch:
    """Remembers when the loss was last healthy, so that a checkpoint from before a spike is kept, even without
    `divergence.rewind`. Unlike `Health` it compares with the best running mean, so it also sees a slow rise."""

    calm: int
    """The last step whose loss was no spike and whose gradient was finite."""
    level: int
    """The last such step at which the running mean was near its best."""
    count: int = 0
    mean: float = 0.0
    best: float = 0.0
    is_finite: bool = True
    calm_steps: int = 0
    low_in_a_row: int = 0
    """How many losses in a row were nearer to the best mean than to the threshold of a spike."""

    @classmethod
    def beginning_after(cls, step: int) -> "LossWatch":
        """A watch that takes the next step's loss as its first reference."""
        return cls(step + 1, step + 1)

    def after(self, config: DivergenceConfig, step: int, loss: float, skipped: bool, new_data: bool) -> "LossWatch":
        if not math.isfinite(loss) or skipped:
            return replace(self, is_finite=math.isfinite(loss))
        if loss == 0:  # The batch has no targets.
            return replace(self, calm=self.calm + (self.calm == step - 1), is_finite=True)
        # Other data may rightly have another loss.
        count = 1 if new_data and not self.is_blown_up(config, step - 1) else self.count + 1
        limit = self._limit(config) if count > 1 else math.inf
        mean = self.mean + (min(loss, 2 * limit) - self.mean) / min(count, _BASELINE_STEPS)
        if loss > limit:
            return replace(self, count=count, mean=mean, is_finite=True, low_in_a_row=0)
        # The first few losses may be lucky ones, so at first the best mean may rise too: by any amount until the run
        # has settled, though not on a mere dip of a diverged loss, and then only by a little.
        calm_steps = self.calm_steps + 1 if count > 1 else 1
        is_settling = calm_steps <= _SETTLING_STEPS and (self.calm >= step - 1 or _is_near(loss, self.best))
        may_rise = count == 1 or (count <= _BASELINE_STEPS and (is_settling or _is_near(mean, self.best)))
        best = mean if may_rise else min(self.best, mean)
        low = self.low_in_a_row + 1 if loss <= (best + limit) / 2 else 0
        level = step if _is_near(mean, best) else self.level
        return LossWatch(step, level, count, mean, best, calm_steps=calm_steps, low_in_a_row=low)

    def is_blown_up(self, config: DivergenceConfig, step: int) -> bool:
        """Whether the loss has stayed high. A diverged loss is noisy and may dip, so its running mean counts too."""
        is_high = self.mean > self._limit(config) and self.low_in_a_row < _SETTLING_STEPS
        return step - (self.level if is_high else self.calm) >= config.patience

    def sound_steps(self, step: int) -> list[int]:
        """The steps that the run may need to go back to. A healthy loss confirms the weights of the step before."""
        return [last - 1 for last in (self.calm, self.level) if last < step]

    def _limit(self, config: DivergenceConfig) -> float:
        return max(config.spike * self.best, self.best + _LEAST_SPIKE)


def check_ending(config: Config, health: Health, watch: LossWatch, step: int, is_finished: bool) -> None:
    """Raises if a job ends on a NaN or a diverged loss, so that it cannot exit 0. One skipped step is allowed in a run
    that will go on, and a few in float16, which skips steps while it adjusts its loss scale."""
    is_scaling = config.model.compute_dtype == "float16" and watch.is_finite
    if health.skipped_in_a_row > (_OVERFLOWS if is_scaling else 0 if is_finished else 1):
        first, symptom = step - health.skipped_in_a_row + 1, "the gradient was not finite"
    elif is_finished and watch.is_blown_up(config.divergence, step):
        first = watch.level + 1
        symptom = f"the loss rose to over {config.divergence.spike:g} times its best mean, {watch.best:.3g}"
    else:
        return
    raise DivergedError(f"The run has diverged: in steps {first} to {step}, its last, {symptom}.", first, step)


def _is_near(loss: float, best: float) -> bool:
    return loss - best <= 0.1 * max(best, 1)
