"""Suggests what to change when a layout does not fit, is slow, or misses its deadline."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from longstride.data.base.errors import InputError
from longstride.data.base.units import format_seconds
from longstride.tools.compile.target import MAX_DEVICES
from longstride.tools.planner.figures import format_share
from longstride.tools.planner.inputs import Inputs
from longstride.tools.planner.layouts import Suggestion, step_time, suggest
from longstride.tools.planner.plan import Plan
from longstride.tools.planner.timing import choose_timing
from longstride.trainer.config import Config
from longstride.trainer.config.loader import with_overrides
from longstride.trainer.parallel.fit import largest_shape

_NETWORKS = (100, 200, 400, 800)
"""In Gb/s."""
_WORTH_A_CHANGE = 0.1
"""Another layout is suggested if this share of a step goes to waiting, and that layout saves as much."""


class Remedies:
    def __init__(self, config: Config, plan: Plan) -> None:
        self._config, self._plan = config, plan

    def better_layout(self, fits: bool) -> Iterator[str]:
        """Name the best layout, if the config's does not fit or loses much time waiting for collectives."""
        plan = self._plan
        if (target := plan.machine.target) is None or (fits and plan.timing.wall_seconds_range is None):
            return
        now = step_time(self._config, target, plan.machine.axes, largest_shape(plan.workload.shapes))
        if fits and now.seconds["collectives"] < _WORTH_A_CHANGE * now.step_seconds:
            return
        if (best := self._best) and not fits:
            yield f"The fastest layout that fits: {' '.join(best.overrides)}"
        elif best and best.step_seconds < (1 - _WORTH_A_CHANGE) * now.step_seconds:
            times = f"{best.step_seconds:.3g} s, not {now.step_seconds:.3g}"
            yield f"This layout waits for collectives. A step would take {times}, with: {' '.join(best.overrides)}"

    def for_the_deadline(self) -> str:
        plan, cures = self._plan, []
        needed, mfu = plan.compute.mfu_for_deadline, plan.compute.mfu
        if not (needed and mfu):
            return "It needs more devices, or fewer tokens."
        if plan.timing.wall_seconds_range:
            faster = [rate for rate in _NETWORKS if rate * 1e9 / 8 > self._config.cluster.network]
            layouts = [self._best.overrides] if self._best else []
            for changes in (layouts, [[f"cluster.network={rate}Gb/s"] for rate in faster]):
                cures += [cure for each in changes if (cure := self._cure(each))][:1]
        hosts = f"about {math.ceil(plan.machine.hosts * needed / mfu):,} hosts at the same MFU"
        pace = f"an MFU of {format_share(needed)}" if needed <= 1 else f"{needed:,.1f} times the devices' peak rate"
        return f"To meet it would take {pace}: {'; or '.join([*cures, hosts])}."

    def _cure(self, overrides: list[str]) -> str | None:
        config, plan = with_overrides(self._config, overrides), self._plan
        with contextlib.suppress(InputError):
            machine = replace(plan.machine, axes=config.mesh.sizes(plan.machine.devices))
            seconds = choose_timing(config, plan.workload, machine, plan.saving.times, {}, Inputs(), None).wall_seconds
            if seconds <= (config.cluster.deadline or 0):
                return f"{' '.join(overrides)} ({format_seconds(seconds)})"
        return None

    @cached_property
    def _best(self) -> Suggestion | None:
        machine = self._plan.machine
        with contextlib.suppress(InputError):  # No layout fits.
            if machine.target and machine.devices <= MAX_DEVICES:
                return suggest(self._config, machine.target, self._plan.workload.shapes, 1)[0]
        return None
