"""The batch, token count and learning rate of any step. Imports no JAX."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from longstride.data.base.errors import InputError
from longstride.data.base.units import Span
from longstride.data.sampling.recipe import Recipe, continue_recipe
from longstride.trainer.checkpoint.policy.cadence import crosses
from longstride.trainer.config import Config
from longstride.trainer.config.changes import Change, changes
from longstride.trainer.config.foreign import as_recorded
from longstride.trainer.optimizer.schedule import learning_rate

MAX_STEPS = 2**31 - 1


@dataclass(frozen=True)
class TrainingSchedule:
    config: Config
    recipe: Recipe

    @functools.cached_property
    def total_steps(self) -> int:
        """The run's last step. In a stage, this and `total_tokens` include the earlier stages."""
        return self.recipe.last_step(self.config.train.length)

    @functools.cached_property
    def total_tokens(self) -> int:
        return self.recipe.tokens_after(self.total_steps)

    def check(self) -> None:
        if self.total_steps > MAX_STEPS:
            raise InputError(f"train.length: a run has at most {MAX_STEPS:,} steps, and this has {self.total_steps:,}.")
        self.recipe.check_epochs(self.total_steps)
        self.lr(self.total_steps)  # So that a faulty schedule is found at the start, not after the warm-up.

    def position(self, step: int) -> tuple[int, int]:
        return step, self.recipe.tokens_after(step)

    def is_milestone(self, step: int) -> bool:
        every = self.config.checkpoint.keep_every
        every = every if isinstance(every, Span) else Span(every, "steps")
        return every.amount > 0 and crosses(every, self.position(step - 1), self.position(step))

    def lr(self, step: int) -> float:
        steps_before, tokens_before = self.position(self.recipe.stage_start)
        return learning_rate(
            self.config.optimizer,
            step=step - steps_before,
            tokens=self.recipe.tokens_after(step) - tokens_before,
            total_steps=self.total_steps - steps_before,
            total_tokens=self.total_tokens - tokens_before,
        )

    def rate_change(self, saved: "TrainingSchedule", step: int) -> Change | None:
        try:
            saved.config.optimizer.find_schedule()
        except InputError:  # The old schedule is gone or has other options, which the config's diff shows.
            return None
        before, now = saved.lr(step), self.lr(step)
        is_same = math.isclose(before, now, rel_tol=1e-12)
        return None if is_same else Change(f"the learning rate of step {step}", before, now)

    def keeps_horizon(self, saved: "TrainingSchedule") -> bool:
        """Whether `optimizer.horizon` now states the point at which the saved schedule ended by default."""
        steps_before, tokens_before = saved.position(saved.recipe.stage_start)
        ends = Span(saved.total_steps - steps_before, "steps"), Span(saved.total_tokens - tokens_before, "tokens")
        return saved.config.optimizer.horizon is None and self.config.optimizer.horizon in ends

    def sample_rates(self) -> list[dict[str, float]]:
        """The learning rate at the stage's first step, at the end of its warm-up, and after each tenth of it."""
        start, last = self.recipe.stage_start, self.total_steps
        tenths = (start + (last - start) * tenth // 10 for tenth in range(11))
        steps = {
            min(max(step, start + 1), last) for step in (self.recipe.last_step(self.config.optimizer.warmup), *tenths)
        }
        return [{"step": step, "tokens": self.recipe.tokens_after(step), "lr": self.lr(step)} for step in sorted(steps)]

    @classmethod
    def of_checkpoint(cls, items: dict[str, Any], where: str) -> "TrainingSchedule":
        return cls(as_recorded(items["config"], f"the config of {where}"), Recipe.from_json(items["recipe"]))

    def continuing(
        self, saved: "TrainingSchedule", step: int, *, accept_changes: bool, code: Sequence[Change] = ()
    ) -> tuple["TrainingSchedule", list[Change]]:
        """This schedule, continued after `step` steps of `saved`, and the config changes that alter the trajectory.

        A new length is no such change if the learning rate of `step` stays the same. The run is then the same as one
        that had this length from the start.
        """
        recipe = continue_recipe(saved.recipe, self.recipe, step, accept_changes=accept_changes)
        schedule = TrainingSchedule(self.config, recipe)
        every_change = changes(saved.config, self.config)
        if self.keeps_horizon(saved):
            every_change = [change for change in every_change if change.key != "optimizer.horizon"]
        altering = [*(change for change in every_change if change.alters_trajectory), *code]
        if rate := schedule.rate_change(saved, step):
            altering += [change for change in every_change if change.key == "train.length"]
            altering.append(rate)
        if altering and not accept_changes:
            diff = "".join(f"\n  {change}" for change in altering)
            raise InputError(
                f"The config has changed since step {step} was saved, in a way that alters the run:{diff}\n"
                "To go on with these changes, add --accept-changes. To try them in a new run folder, use --from."
            )
        if recipe != saved.recipe:
            altering.append(Change("data", "the saved recipe", f"a new one, from step {step + 1} on"))
        return schedule, altering
