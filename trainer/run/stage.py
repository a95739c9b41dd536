"""Refuses a stage whose config, taken over from its parent, would undo or repeat the parent's changes to the data."""

from collections.abc import Iterator

from longstride.data.base.errors import InputError
from longstride.trainer.config import Config
from longstride.trainer.run.schedule import TrainingSchedule


def check_stage(parent: TrainingSchedule, config: Config, step: int) -> None:
    """A stage that `extends` its parent's config inherits the parent's first data settings, not its last ones."""
    problems = [
        f"data.{key} is the parent's, and would begin again. Set it to {unset}."
        for key, unset in (("ramp", "null"), ("phases", "[]"))
        if getattr(config.data, key) and getattr(config.data, key) == getattr(parent.config.data, key)
    ]
    problems += [
        f"{key} is {first:.15g}, as when the parent began, but the parent had gone on to {last:.15g}."
        for key, first, last in _undone(parent, config, step)
    ]
    if problems:
        listed = "".join(f"\n  {problem}" for problem in problems)
        raise InputError(
            f"The stage would go back on what its parent had changed by step {step:,}:{listed}\n"
            "State in the stage's config what it should go on with. If it is meant as it is, pass --accept-changes."
        )


def _undone(parent: TrainingSchedule, config: Config, step: int) -> Iterator[tuple[str, float, float]]:
    """Yields each key that the stage would reset to the parent's first value, with that value and the parent's last."""
    recipe, data = parent.recipe, config.data
    began, now = (recipe.phase_at(after + 1).settings for after in (recipe.stage_start, step))
    at_once = [phase for phase in data.phases if not phase.after.amount and phase not in parent.config.data.phases]
    for name, source in data.sources.items():
        first, last = began.weights.get(name, 0), now.weights.get(name, 0)
        if source.weight == first != last and not any(name in phase.weights for phase in at_once):
            yield f"data.sources.{name}.weight", first, last
    if data.seq_len == began.seq_len != now.seq_len and not any(phase.seq_len for phase in at_once):
        yield "data.seq_len", began.seq_len, now.seq_len
    ramp, full = parent.config.data.ramp, parent.config.train.batch_size
    is_ramping = ramp and not any(phase.batch_size for phase in parent.config.data.phases)
    is_first = config.train.batch_size == (full if ramp else began.batch_size) != now.batch_size
    if is_first and not is_ramping and not any(phase.batch_size for phase in at_once):
        yield "train.batch_size", config.train.batch_size, now.batch_size
