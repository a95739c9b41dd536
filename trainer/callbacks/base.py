"""The hooks that the training loop calls, and what it passes to them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, SupportsFloat

from longstride.trainer.callbacks.requests import CallbackRequests
from longstride.trainer.config import Config
from longstride.trainer.distributed.gauges import Readings
from longstride.trainer.metrics.events import Events, Record
from longstride.trainer.run.schedule import TrainingSchedule

if TYPE_CHECKING:  # An extension imports this module, and must be able to do so before JAX.
    from longstride.trainer.state import TrainState
    from longstride.trainer.step import StepMetrics


@dataclass(frozen=True)
class CallbackContext:
    schedule: TrainingSchedule
    step: int
    """The step that training starts after."""
    last_step: int
    generation: int
    """How often the run has gone back."""
    events: Events
    run_id: str = ""
    saved: dict[str, Any] = field(default_factory=dict)
    """The `callbacks` item of the restored checkpoint. The next checkpoint stores whatever this holds by then."""
    branched_at: int = 0
    """The last step that a parent run took."""
    requests: CallbackRequests = field(default_factory=CallbackRequests)
    expect_delay: Callable[[], None] = lambda: None
    """Call it before a hook blocks for much longer than a step, or the supervisor takes that for a hang."""

    @property
    def config(self) -> Config:
        return self.schedule.config

    def log_metric(self, name: str, value: SupportsFloat) -> None:
        """Adds a number to `extra` in this step's line of metrics.jsonl, or in `after_evaluation` of eval.jsonl."""
        self.requests.add_metric(name, value)

    def stop(self, reason: str) -> None:
        """Saves and stops the run: in `after_evaluation` at that step, and otherwise `STOP_DELAY` steps later."""
        self.requests.add_stop(reason)


@dataclass(frozen=True)
class FinishedStep:
    """A step whose result has reached the host."""

    step: int
    metrics: "StepMetrics"
    targets: int
    """The number of scored positions in the whole run so far."""
    seconds: float
    data_wait: float
    bytes_fetched: float
    readings: Readings | None = None


class Callback:
    """Hooks in the loop. It is made at each start and rewind, on rank 0 only, so it must launch no collective."""

    def __init__(self, context: CallbackContext) -> None:
        self.context = context

    def before_step(self, step: int, state: "TrainState") -> None:
        """`state` may still be in flight. Reading it stalls the devices, and the step then donates its buffers."""

    def after_step(self, finished: FinishedStep) -> None:
        """Called for each step in order, a few steps after its launch."""

    def after_evaluation(self, record: Record) -> None:
        """Takes a line of eval.jsonl."""

    def before_save(self, step: int) -> None:
        """Called once `after_step` has seen `step`."""

    def state(self) -> Any:
        """JSON values to save in the checkpoint. It is called after `before_save`."""

    def restore(self, state: Any) -> None:
        """Takes what `state` returned for the restored checkpoint, if anything. It is called before any other hook."""

    def finish(self) -> None:
        """Called once the last checkpoint is sealed."""

    def close(self) -> None:
        """Called at the end, even after an error."""
