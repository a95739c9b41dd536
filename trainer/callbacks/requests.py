"""What registered callbacks have asked for: metrics to log, and a stop. Imports no JAX."""

import logging
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from longstride.data.base.errors import InputError
from longstride.data.base.redaction import redact
from longstride.trainer.metrics.events import Record
from longstride.trainer.metrics.sinks import Group

log = logging.getLogger(__name__)
STOP_DELAY = 5
"""How many steps follow the one at which a callback asks to stop. Two are in flight when it sees a result, the third
carries its request to the other ranks, and two more are in flight when they read that."""


class Hook(NamedTuple):
    """A call of a callback that is under way, and the record that it can add to."""

    callback: str
    group: Group
    step: int


class CallbackStop(NamedTuple):
    callback: str
    reason: str
    asked_at: int
    last_step: int

    def __str__(self) -> str:
        return f"{self.callback}: {self.reason}"


@dataclass
class CallbackRequests:
    hook: Hook | None = None
    stop: CallbackStop | None = None
    _metrics: dict[tuple[Group, int], dict[str, float]] = field(default_factory=lambda: defaultdict(dict))

    def add_metric(self, name: str, value: Any) -> None:
        callback, group, step = self._current("log_metric")
        try:
            if not isinstance(name, str) or not name:
                raise ValueError("its name must be text")
            self._metrics[group, step][name] = float(value)
        except (TypeError, ValueError) as error:
            raise InputError(f"The callback {callback} cannot log {name!r} as one number: {error}.") from error

    def with_metrics(self, group: Group, record: Record) -> Record:
        extra = self._metrics.pop((group, record["step"]), None)
        return record | {"extra": extra} if extra else record

    def add_stop(self, reason: str) -> None:
        """The last step depends on nothing but the step of the request, so a resumed run stops at the same one."""
        callback, group, step = self._current("stop")
        last_step = step if group == "eval" else step + STOP_DELAY
        if self.stop is None or last_step < self.stop.last_step:
            self.stop = CallbackStop(callback, redact(str(reason)), step, last_step)
            log.info("The callback %s stops the run after step %d: %s", callback, last_step, self.stop.reason)

    def _current(self, method: str) -> Hook:
        if self.hook is None:
            raise InputError(
                f"A callback may call context.{method} only in before_step, after_step or after_evaluation."
            )
        return self.hook
