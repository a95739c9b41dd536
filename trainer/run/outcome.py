"""How a job is asked to start, and how it ended."""

from dataclasses import dataclass, field
from typing import Any, Literal

from longstride.data.base.errors import Exit, InputError
from longstride.trainer.run.divergence import DivergedError

Ending = Literal["done", "stopped", "preempted", "diverged", "error"]


@dataclass(frozen=True, kw_only=True)
class Start:
    stop_at: int | None = None
    """Save and stop after this step. The schedule still follows the run's whole length."""
    rewind: int | None = None
    """Go back to this step, and abandon all after it."""
    branch_from: str | None = None
    """A checkpoint of another run, whose whole state and data position a new run takes."""
    accept_changes: bool = False
    new_stage: bool = False
    """With `branch_from`: the config's length, schedule and data phases count from that checkpoint."""

    def __post_init__(self) -> None:
        if self.new_stage and self.branch_from is None:
            raise InputError("--new-stage needs --from CKPT, where the stage begins. To resume a stage, give neither.")

    @property
    def flags(self) -> list[str]:
        """For `train`. They leave out `rewind`, which must not be given twice."""
        values = {"--stop-at": self.stop_at, "--from": self.branch_from}
        switches = ["--new-stage"] * self.new_stage + ["--accept-changes"] * self.accept_changes
        return [*(f"{flag}={value}" for flag, value in values.items() if value), *switches]


@dataclass(frozen=True)
class Outcome:
    ending: Ending
    step: int | None
    """The newest verified step; None if a stop file kept the job from starting."""
    is_leader: bool = True
    """Whether this is rank 0, which alone has the fields below."""
    metrics: dict[str, Any] | None = field(default=None, compare=False)
    """The last line of metrics.jsonl up to `step`."""
    evaluation: dict[str, Any] | None = field(default=None, compare=False)
    """The last line of eval.jsonl up to `step`."""
    stopped_by: str | None = None
    """The callback that stopped the run, and its reason."""

    @property
    def exit_code(self) -> int:
        return Exit.PREEMPTED if self.ending == "preempted" else Exit.DONE


def ending_of(error: BaseException) -> Ending:
    return "diverged" if isinstance(error, DivergedError) else "error"
