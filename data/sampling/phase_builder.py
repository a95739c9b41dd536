"""Turns a schedule and its jumps into phases."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from longstride.data.base.errors import InputError
from longstride.data.base.units import Span
from longstride.data.sampling.identity import SourceIdentity
from longstride.data.sampling.phase import Phase
from longstride.data.sampling.schedule import Jump, Schedule, Settings, timeline


def phase_at(phases: Sequence[Phase], step: int) -> Phase:
    return phases[max(bisect_right(phases, step, key=lambda phase: phase.first_step) - 1, 0)]


def steps_in(phases: Sequence[Phase], length: Span) -> int:
    """The first step that reaches a length."""
    if length.unit == "steps":
        return length.amount
    phase = phases[max(bisect_left(phases, length.amount, key=lambda phase: phase.tokens_before) - 1, 0)]
    per_step = phase.settings.batch_size * phase.settings.seq_len
    return phase.first_step - 1 + -(-(length.amount - phase.tokens_before) // per_step)


def lay_out(
    history: Sequence[Phase], step: int, schedule: Schedule, jumps: Iterable[Jump], stocks: Mapping[str, SourceIdentity]
) -> tuple[Phase, ...]:
    """The first `step` steps stay as they are in `history`. The rest follow the schedule and the jumps."""
    phases = list(history)
    for after, settings in timeline(schedule, lambda length: steps_in(phases, length)):
        _change(phases, max(after, step), settings, stocks)
    _check(phases[-1], stocks)
    for jump in sorted((*schedule.skips, *jumps)):
        if jump.after_step >= step:
            _jump(phases, jump, stocks)
    return tuple(phases)


def _change(phases: list[Phase], step: int, settings: Settings, stocks: Mapping[str, SourceIdentity]) -> None:
    """Replace all that follows `step`."""
    while phases and phases[-1].first_step > step:
        phases.pop()
    windows = {name: stocks[name].windows(settings.seq_len) for name in settings.weights}
    if not phases:
        phases.append(Phase(1, 0, settings, windows, {}, 0))
    elif not phases[-1].settings.same_as(settings):
        _check(phases[-1], stocks)
        phases.append(phases[-1].followed_by(step, settings, windows))


def _jump(phases: list[Phase], jump: Jump, stocks: Mapping[str, SourceIdentity]) -> None:
    """Skips data: the cursors move to where they would be after the skipped steps. Later phases keep their steps."""
    after, end = jump.after_step, jump.after_step + jump.steps
    here = phase_at(phases, after + 1)
    landing = phase_at(phases, end).followed_by(end, here.settings, here.windows)
    later = [phase for phase in phases if phase.first_step > after + 1]
    phases[:] = [phase for phase in phases if phase.first_step <= after]
    phases.append(replace(landing, first_step=after + 1, tokens_before=here.tokens_after(after)))
    for phase in later:
        _change(phases, phase.first_step - 1, phase.settings, stocks)


def _check(phase: Phase, stocks: Mapping[str, SourceIdentity]) -> None:
    if not phase.windows:
        raise InputError(
            f"From step {phase.first_step:,} on, every source has a weight of 0. There is nothing to read."
        )
    for name, windows in phase.windows.items():
        if windows < 1:
            raise InputError(
                f"Source {name} has {stocks[name].tokens:,} tokens, and one row needs "
                f"{phase.settings.seq_len + 1:,}. Give it a weight of 0, or lower data.seq_len."
            )
