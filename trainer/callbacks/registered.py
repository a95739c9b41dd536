"""Runs the callbacks that `extensions.callbacks` names, and carries their state through checkpoints."""

import json
from pathlib import Path
from typing import Any

from longstride.data.base.errors import InputError
from longstride.trainer.callbacks.base import Callback, CallbackContext, FinishedStep
from longstride.trainer.callbacks.requests import CallbackStop, Hook
from longstride.trainer.config.extensions import CALLBACKS
from longstride.trainer.config.private import require_secrets
from longstride.trainer.evaluation.results import read_results
from longstride.trainer.metrics.events import Record
from longstride.trainer.metrics.sinks import Group
from longstride.trainer.metrics.step_log import EVAL_FILE


class RegisteredCallbacks(Callback):
    """A step is saved before it is evaluated, so a checkpoint records the last evaluation that the callbacks saw. After
    a resume they get the evaluation that their saved state missed, and none that it already includes."""

    def __init__(self, context: CallbackContext) -> None:
        self._saved, self._requests, config = context.saved, context.requests, context.config
        for name, options in config.extensions.callbacks.items():
            for option, value in options.items():
                require_secrets(f"extensions.callbacks.{name}.{option}", value)
        self._options = config.extensions.model_dump(mode="json")["callbacks"]
        self._restore_stop(context.branched_at)
        self._evaluated: int = self._saved.get("evaluated", 0)
        self._callbacks: dict[str, Callback] = {
            name: CALLBACKS.find(name, options, "extensions.callbacks")(context)
            for name, options in config.extensions.callbacks.items()
        }
        for name, state in self._saved.get("states", {}).items():
            if name in self._callbacks:
                self._callbacks[name].restore(state)
        if self._callbacks and (log := Path(config.run.dir, EVAL_FILE)).exists():
            for record in read_results(log):
                if record["step"] == context.step:
                    self.after_evaluation(record)

    def before_step(self, step: int, state: Any) -> None:
        self._each_at("train", step, "before_step", step, state)

    def after_step(self, finished: FinishedStep) -> None:
        self._each_at("train", finished.step, "after_step", finished)

    def after_evaluation(self, record: Record) -> None:
        if record["step"] > self._evaluated:
            self._evaluated = record["step"]
            self._each_at("eval", record["step"], "after_evaluation", record)

    def before_save(self, step: int) -> None:
        self._each("before_save", step)
        states = {name: state for name, each in self._callbacks.items() if (state := _state_of(name, each)) is not None}
        self._saved.clear()
        self._saved.update({"evaluated": self._evaluated, "states": states} if states else {})
        if stop := self._requests.stop:
            self._saved.update(stop=stop._asdict(), stop_options=self._options[stop.callback])

    def finish(self) -> None:
        self._each("finish")

    def close(self) -> None:
        self._each("close")

    def _restore_stop(self, branched_at: int) -> None:
        """A saved stop holds as long as its callback runs with the same options. A branch does not inherit it."""
        stop = CallbackStop(**self._saved["stop"]) if "stop" in self._saved else None
        if stop and stop.asked_at > branched_at and self._options.get(stop.callback) == self._saved["stop_options"]:
            self._requests.stop = stop

    def _each_at(self, group: Group, step: int, method: str, *arguments: Any) -> None:
        """Calls one of the hooks in which a callback may log a metric or stop the run."""
        try:
            for name, callback in self._callbacks.items():
                self._requests.hook = Hook(name, group, step)
                getattr(callback, method)(*arguments)
        finally:
            self._requests.hook = None

    def _each(self, method: str, *arguments: Any) -> None:
        for callback in self._callbacks.values():
            getattr(callback, method)(*arguments)


def _state_of(name: str, callback: Callback) -> Any:
    state = callback.state()
    try:
        if (copy := json.loads(json.dumps(state, allow_nan=False))) != state:
            raise ValueError("it has a tuple, or a key that is not text")
    except (TypeError, ValueError) as error:
        raise InputError(f"The state of the callback {name} would not come back from JSON: {error}.") from error
    return copy
