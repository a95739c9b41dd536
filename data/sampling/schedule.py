"""What a config declares about the batches: the first settings, the changes to them, and the skips."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from longstride.data.base.errors import InputError
from longstride.data.base.units import Span
from longstride.data.config import MAX_CHANGES, DataConfig, RampConfig
from longstride.data.packing import Packing
from longstride.data.sampling.mixture import shares


@dataclass(frozen=True)
class Settings:
    """All that decides a step's batch, besides the shards and the cursors."""

    seed: int
    batch_size: int
    seq_len: int
    packing: Packing
    weights: dict[str, float]
    """The weights of the sources, without those that are zero."""

    def differences(self, other: "Settings") -> Iterator[str]:
        keys = {"seed": "data.seed or run.seed", "batch_size": "batch size", "seq_len": "data.seq_len"}
        for name, key in (keys | {"packing": "data.packing"}).items():
            if getattr(self, name) != getattr(other, name):
                yield f"{key}: {getattr(self, name)} -> {getattr(other, name)}"
        if shares(self.weights) != shares(other.weights):
            for name in sorted(self.weights.keys() | other.weights.keys()):
                if (old := self.weights.get(name, 0)) != (new := other.weights.get(name, 0)):
                    yield f"weight of {name}: {old:.15g} -> {new:.15g}"

    def same_as(self, other: "Settings") -> bool:
        return not any(self.differences(other))


@dataclass(frozen=True)
class Change:
    after: Span
    weights: dict[str, float] = field(default_factory=dict)
    batch_size: int | None = None
    seq_len: int | None = None

    def applied_to(self, settings: Settings) -> Settings:
        return replace(
            settings,
            batch_size=self.batch_size or settings.batch_size,
            seq_len=self.seq_len or settings.seq_len,
            weights={name: weight for name, weight in (settings.weights | self.weights).items() if weight > 0},
        )


@dataclass(frozen=True, order=True)
class Jump:
    """The step after `after_step` reads what would have come `steps` steps later."""

    after_step: int
    steps: int

    def __str__(self) -> str:
        return f"steps {self.after_step + 1} to {self.after_step + self.steps}"


@dataclass(frozen=True)
class Schedule:
    first: Settings
    changes: tuple[Change, ...]
    skips: tuple[Jump, ...]
    max_epochs: dict[str, float]
    start: int = 0
    """The step after which `first` holds: 0, or where a stage begins."""

    def begun_after(self, step: int, tokens: int) -> "Schedule":
        """Shifts the schedule to a stage that begins here. Phases count from the stage's start; skips keep their
        steps."""
        before = {"steps": step, "tokens": tokens}
        changes = (replace(c, after=Span(c.after.amount + before[c.after.unit], c.after.unit)) for c in self.changes)
        return replace(self, changes=tuple(changes), start=step)


def declared_schedule(config: DataConfig, *, seed: int, batch_size: int) -> Schedule:
    seed = seed if config.seed is None else config.seed
    weights = {name: source.weight for name, source in config.sources.items() if source.weight > 0}
    first = Settings(
        seed, config.ramp.start if config.ramp else batch_size, config.seq_len, Packing.of(config), weights
    )
    changes = [Change(phase.after, phase.weights, phase.batch_size, phase.seq_len) for phase in config.phases]
    limits = {name: source.max_epochs or config.max_epochs for name, source in config.sources.items()}
    return Schedule(
        first,
        (*(_ramp(config.ramp, batch_size) if config.ramp else ()), *changes),
        tuple(sorted(Jump(skip.first - 1, skip.last - skip.first + 1) for skip in config.skip)),
        {name: limit for name, limit in limits.items() if limit},
    )


def timeline(schedule: Schedule, steps_in: Callable[[Span], int]) -> Iterator[tuple[int, Settings]]:
    """The settings in turn, each with the step after which it holds.

    The step at which a token count falls depends on the changes before it. So `steps_in` is asked anew for each.
    """
    settings = schedule.first
    yield schedule.start, settings
    numbered = sorted(enumerate(schedule.changes), key=lambda item: item[1].after.amount)
    queues = [deque(item for item in numbered if item[1].after.unit == unit) for unit in ("steps", "tokens")]
    while queues := [queue for queue in queues if queue]:
        _, change = min(queues, key=lambda queue: (steps_in(queue[0][1].after), queue[0][0])).popleft()
        settings = change.applied_to(settings)
        yield steps_in(change.after), settings


def settings_differences(old: Mapping[int, Settings], new: Mapping[int, Settings]) -> list[str]:
    """Lists the differences between two histories, which map first steps to settings and start at the same step."""
    found: dict[str, int] = {}
    before = after = None
    for step in sorted(old.keys() | new.keys()):
        before, after = old.get(step, before), new.get(step, after)
        for difference in before.differences(after) if before and after else ():
            found.setdefault(difference, step)
    return [difference + f" (from step {step})" * (step > 1) for difference, step in found.items()]


def _ramp(ramp: RampConfig, final: int) -> Iterator[Change]:
    increment = ramp.increment or ramp.start
    count, spare = divmod(final - ramp.start, increment)
    if spare or not 0 <= count <= MAX_CHANGES:
        raise InputError(
            f"data.ramp: from {ramp.start:,}, up to {MAX_CHANGES:,} increments of {increment:,} must lead to "
            f"train.batch_size ({final:,})."
        )
    for number in range(1, count + 1):
        after = Span(-(-ramp.over.amount * number // count), ramp.over.unit)
        yield Change(after, batch_size=ramp.start + number * increment)
