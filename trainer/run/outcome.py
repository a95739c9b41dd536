"""How a job is asked to start, and how it ended."""

from dataclasses import dataclass, field
from typing import Any, Literal

from longstride.data.base.errors import Exit, InputError
from longstride.trainer.run.divergence import DivergedError

Ending = Literal["done", "stopped", "preempted", "diverged", "error"]


@dataclass(frozen=True, kw_only=True)
class Start:
    """How `train` starts a job. Each field stands for a flag of `longstride train`."""

    stop_at: int | None = None
    """Save and stop after this step. The schedule still follows the run's whole length."""
    rewind: int | None = None
    """Go back to this step's checkpoint, and abandon all later steps."""
    branch_from: str | None = None
    """`--from`: a checkpoint of another run. The new run takes its whole state and its data position."""
    accept_changes: bool = False
    """Resume although the config has changed in a way that alters the run."""
    new_stage: bool = False
    """With `branch_from`: the config's length, schedule and data phases count from that checkpoint."""

    def __post_init__(self) -> None:
        if self.new_stage and self.branch_from is None:
            raise InputError("--new-stage needs --from CKPT, where the stage begins. To resume a stage, give neither.")

    @property
    def flags(self) -> list[str]:
        """The flags for `longstride train`. They leave out `--rewind`, which the supervisor adds by itself."""
        values = {"--stop-at": self.stop_at, "--from": self.branch_from}
        switches = ["--new-stage"] * self.new_stage + ["--accept-changes"] * self.accept_changes
        return [*(f"{flag}={value}" for flag, value in values.items() if value), *switches]


@dataclass(frozen=True)
class Outcome:
    """What `train` returns."""

    ending: Ending
    """`done` at the end of the run, `stopped` if it was asked to stop, or `preempted` after a signal or time limit."""
    step: int | None
    """The newest verified step, or None if a `STOP` file kept the job from starting."""
    is_leader: bool = True
    """Whether this is rank 0. On other ranks the fields below are None."""
    metrics: dict[str, Any] | None = field(default=None, compare=False)
    """The last line of metrics.jsonl up to `step`, or None if there is none."""
    evaluation: dict[str, Any] | None = field(default=None, compare=False)
    """The last line of eval.jsonl up to `step`, or None if there is none."""
    stopped_by: str | None = None
    """The callback that stopped the run and its reason, or None."""

    @property
    def exit_code(self) -> int:
        return Exit.PREEMPTED if self.ending == "preempted" else Exit.DONE


def ending_of(error: BaseException) -> Ending:
    return "diverged" if isinstance(error, DivergedError) else "error"
