"""Takes a run back to an earlier step: for `--rewind`, after silent data corruption (SDC), or after a divergence."""

import contextlib
import functools
import logging
from pathlib import Path

from longstride.data.base.errors import CheckFailedError, FaultError, InputError
from longstride.trainer.checkpoint.manager import Checkpointer, NoGoodStepError
from longstride.trainer.metrics.events import Events, Record, read_events
from longstride.trainer.replay.spot_checks import SpotChecks, WrongResultsError
from longstride.trainer.resume import Resumer
from longstride.trainer.run import rewinds
from longstride.trainer.run.divergence import DivergedError
from longstride.trainer.run.loop_state import LoopState
from longstride.trainer.run.setup import JobSetup

log = logging.getLogger(__name__)


class Recovery:
    """Decides whether to go back and how far. The `Resumer` then restores the step. All processes make every call."""

    def __init__(self, setup: JobSetup, resumer: Resumer, checkpointer: Checkpointer) -> None:
        self._setup, self._resumer, self._checkpointer = setup, resumer, checkpointer
        self._peers, self._run_dir = setup.peers, Path(setup.config.run.dir)
        self._events = Events(self._run_dir if self._peers.is_leader else None)

    def start(self, rewind: int | None = None) -> LoopState:
        """Restores the step that `--rewind` names, or else the newest step that can be trusted."""
        if rewind is not None:
            return self._rewind(rewind)
        lineage = self._checkpointer.lineage
        mismatch = self._peers.from_leader(
            "look for wrong results", lambda: rewinds.unheeded_mismatch(lineage, read_events(self._run_dir))
        )
        return self.after_mismatch(mismatch) if mismatch else self._resumer.resume(self._checkpointer)

    def record_mismatch(self, wrong: WrongResultsError) -> Record:
        """Writes the `wrong_results` event. If the job dies before it has gone back, the next start acts on that."""
        history = self._checkpointer.lineage.chosen_history
        mismatch = {"step": wrong.step, "trusted": wrong.trusted, "cause": str(wrong), "history": history}
        write = functools.partial(self._events.write, "wrong_results", ranks=wrong.ranks, **mismatch)
        return mismatch | {"unwritten": not self._peers.from_leader("record wrong results", write)}

    def after_mismatch(self, mismatch: Record) -> LoopState:
        """Abandon the steps that a faulty device may have computed, so that no later start resumes from them."""
        trusted, first = mismatch["trusted"], (self._checkpointer.lineage.parent or {}).get("step", 0)
        may_begin_again = self._resumer.has_begun or self._peers.from_leader(
            "look for an earlier save", lambda: rewinds.saved_nothing_by(trusted, read_events(self._run_dir), first)
        )
        steps = range(0 if may_begin_again else 1, trusted + 1)
        try:
            return self._resumer.go_back(self._checkpointer, steps, rewinds.WRONG_RESULTS)
        except (InputError, FaultError) as error:
            both = f"{mismatch['cause']}\n{error}"
            if isinstance(error, FaultError) and not mismatch.get("unwritten"):
                raise FaultError(both) from error  # The next start tries again.
            advice = f"Repair the host, and choose a step up to {trusted} with --rewind."
            raise CheckFailedError(f"{both}\n{advice}") from error

    def after_divergence(self, diverged: DivergedError, checks: SpotChecks) -> LoopState:
        """Goes back, either to replay the loss spike, which tells bad hardware from bad data, or to skip its data."""
        config, is_confirming = self._setup.config.divergence, checks.is_replaying(diverged.first)
        replays = config.rewind and checks.wants_to_replay(diverged.first)
        is_exhausted = rewinds.rewinds_used(self._checkpointer.lineage, is_confirming) >= config.max_rewinds
        if is_exhausted or not replays:
            self._events.write("diverged", first=diverged.first, step=diverged.last, cause=str(diverged))
        if not config.rewind:
            advice = "Lower optimizer.lr and go back with --rewind, or set divergence.rewind to skip such data."
            raise DivergedError(f"{diverged}\n{advice}")
        if is_exhausted:
            raise DivergedError(f"{diverged}\nIt has gone back {config.max_rewinds} times (divergence.max_rewinds).")
        if self._peers.is_leader:
            log.warning("%s", diverged)
        self._checkpointer.join()
        steps = rewinds.steps_before(diverged.first, self._checkpointer.lineage, bool(self._checkpointer.newest))
        reason, skip_to = (
            (rewinds.SPIKE_REPLAY, 0) if replays else (rewinds.DIVERGENCE, diverged.last + config.skip_more)
        )
        try:
            return self._resumer.go_back(self._checkpointer, steps, reason, skip_to)
        except InputError as error:
            raise DivergedError(f"{diverged}\n{error}") from error

    def _rewind(self, step: int) -> LoopState:
        """Carries out `--rewind`. Before it abandons every step for step 0, it checks that the run can begin again."""
        lineage, request = self._checkpointer.lineage, rewinds.request_of(self._setup.config, self._setup.code)
        if step == 0 and lineage.parent:
            self._resumer.locate_parent(lineage)
        if self._peers.from_leader(
            "look for this rewind", lambda: rewinds.is_repeated(lineage, step, request, read_events(self._run_dir))
        ):
            if self._peers.is_leader:
                log.info(
                    f"The run has already gone back to step {step} with this config, so it resumes. "
                    "To go back once more, start it without --rewind first."
                )
            with contextlib.suppress(NoGoodStepError):
                return self.start()
        if step == 0 and not lineage.parent:
            self._resumer.check_initial_weights(lineage)
        return self._resumer.go_back(self._checkpointer, range(step, step + 1), rewinds.ASKED, request=request)
