"""The training loop: it launches steps, reads their results, and saves and evaluates when that is due."""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from longstride.data.base.errors import FaultError
from longstride.data.base.units import Span
from longstride.data.pipeline import Loader
from longstride.trainer.callbacks.base import Callback, CallbackContext, FinishedStep
from longstride.trainer.callbacks.metrics_writer import MetricsWriter
from longstride.trainer.callbacks.profiler import Profiler
from longstride.trainer.callbacks.registered import RegisteredCallbacks
from longstride.trainer.callbacks.requests import CallbackRequests
from longstride.trainer.checkpoint.format.device_fingerprints import NonFiniteError
from longstride.trainer.checkpoint.manager import Checkpointer
from longstride.trainer.checkpoint.policy.cadence import SaveClock, crosses
from longstride.trainer.distributed.phase_tracker import PhaseTracker
from longstride.trainer.distributed.stop_requests import SAVE_FILE, LoopRequest, RequestFile, StopRequests
from longstride.trainer.metrics.events import Events
from longstride.trainer.metrics.step_log import EVAL_FILE, has_record
from longstride.trainer.parallel.prefetch import DevicePrefetcher, local_rows
from longstride.trainer.run.divergence import DivergedError, check_ending
from longstride.trainer.run.loop_state import LoopState
from longstride.trainer.run.setup import JobSetup
from longstride.trainer.step_queue import FORESIGHT, StepQueue

log = logging.getLogger(__name__)
LAG = FORESIGHT - 1
"""A step's result, with the requests that it carries, is read once this many later steps have been launched."""
HOOKS: tuple[type[Callback], ...] = (Profiler, RegisteredCallbacks, MetricsWriter)
"""`MetricsWriter` comes last, so that a record includes the metrics that the registered callbacks logged."""
_ENDING = LoopRequest.PREEMPT | LoopRequest.STOP | LoopRequest.FAIL


@dataclass(frozen=True)
class JobResources(JobSetup):
    """What a job opens once, and keeps through every rewind."""

    queue: StepQueue
    checkpointer: Checkpointer
    save_clock: SaveClock
    tracker: PhaseTracker
    stops: StopRequests
    events: Events


class Loop:
    """Trains from a state to `last_step`. Every decision depends only on the step number and on the steps' results.
    Those are the same on all ranks, so all ranks decide alike."""

    def __init__(self, job: JobResources, progress: LoopState, last_step: int) -> None:
        self._job, self._progress, self._last_step = job, progress, last_step
        self._config, self._peers, self._schedule = job.config, job.peers, progress.schedule
        self._checkpointer, self._clock, self._tracker = job.checkpointer, job.save_clock, job.tracker
        self._agreed, self._checks = LoopRequest(0), job.queue.spot_checks
        self._checks.begin(progress.step, progress.trusted, last_step)
        self._save_file, self._is_spiking = RequestFile(Path(job.config.run.dir, SAVE_FILE)), False
        self._milestone: int | None = None
        """The last save's step, if that is a milestone and may not be sealed yet."""
        self._loader = Loader(
            progress.schedule.recipe,
            job.catalog,
            job.config.data,
            vocab_size=job.config.model.vocab_size,
            rows=functools.partial(local_rows, job.mesh),
            state=progress.iterator,
            last_step=last_step,
        )
        self._prefetcher = DevicePrefetcher(self._loader, progress.schedule.recipe, job.mesh, depth=LAG + 2)
        lineage, self._asked = job.checkpointer.lineage, CallbackRequests()
        self._stop_after: float = math.inf
        """The step after which a callback stops the run, once all processes know of it."""
        context = CallbackContext(
            progress.schedule,
            progress.step,
            last_step,
            lineage.generation,
            job.events,
            lineage.run_id,
            progress.callbacks,
            lineage.parent["step"] if lineage.parent else 0,
            self._asked,
            job.tracker.expect_delay,
        )
        self._callbacks = [kind(context) for kind in HOOKS] if self._peers.is_leader else []

    def run(self) -> LoopRequest:
        """Trains until the last step is saved and sealed. Returns the requests that ended the loop early, if any."""
        with contextlib.closing(self):
            self._begin()
            while self._progress.step < self._last_step and self._goes_on():
                self._launch()
                self._collect(leave=LAG)
                if LoopRequest.SAVE in self._agreed or self._save_is_due():
                    self._save()
                if LoopRequest.SAVE_LOCALLY in self._agreed or self._is_due(self._config.checkpoint.local.every):
                    self._save_locally()
                if self._evaluation_is_due() and (self._progress.step == self._last_step or not self._agreed & _ENDING):
                    self._evaluate()
            self._end()
        return self._agreed & _ENDING if self._progress.step < self._last_step else LoopRequest(0)

    @property
    def stopped_by(self) -> str | None:
        """The callback that stopped the run, and its reason. Only rank 0 knows them."""
        stop = self._asked.stop
        return str(stop) if stop and self._progress.step >= stop.last_step else None

    def close(self) -> None:
        with contextlib.ExitStack() as stack:  # If one callback fails to close, the others still must.
            for callback in reversed(self._callbacks):
                stack.callback(callback.close)
            self._loader.close()

    def _goes_on(self) -> bool:
        """With replays on, a stopping job takes one more step and replays it: the next job may have other hosts."""
        step = self._progress.step
        if step >= self._stop_after:
            self._agreed |= LoopRequest.STOP
        if self._agreed & _ENDING and LoopRequest.FAIL not in self._agreed and self._checks.trusted(step) < step:
            self._checks.end_at(step + 1)
            return True
        return not self._agreed & _ENDING

    def _begin(self) -> None:
        step, newest = self._progress.step, self._checkpointer.newest
        # Save at once if this step exists only in the parent run, or is a milestone that only the local tier holds.
        is_new_branch = newest is None and self._checkpointer.lineage.parent
        if step > (newest.step if newest else 0) and (is_new_branch or self._schedule.is_milestone(step)):
            self._save()
        with self._tracker.phase("data"):
            self._prefetcher.fill()
            self._peers.together("read the first batches", self._prefetcher.raise_error)
        self._agree_on_stop()
        if self._progress.step > 0 and self._evaluation_is_due():
            logged = functools.partial(has_record, Path(self._config.run.dir, EVAL_FILE), self._progress.step)
            if not self._peers.from_leader("look for the last evaluation", logged):
                self._evaluate()

    def _agree_on_stop(self) -> None:
        """Rank 0 tells the others of a callback's stop. This costs a round trip, so no step may be in flight."""
        if self._config.extensions.callbacks:
            stop = self._asked.stop
            last_step = self._peers.from_leader("look for a callback's stop", lambda: stop and stop.last_step)
            self._stop_after = last_step or math.inf

    def _launch(self) -> None:
        progress, started = self._progress, time.perf_counter()
        with self._tracker.phase("data"):
            self._prefetcher.fill()
        waited = time.perf_counter() - started
        batch, progress.iterator = self._prefetcher.take()
        progress.step += 1
        for callback in self._callbacks:
            callback.before_step(progress.step, progress.state)
        diagnose = self._is_due(self._config.log.layer_norms_every)
        lr, upcoming = self._schedule.lr(progress.step), self._prefetcher.segment_ids(FORESIGHT)
        progress.state = self._job.queue.launch(
            progress.step, progress.state, batch, lr, self._requests(), waited, diagnose, upcoming
        )

    def _requests(self) -> LoopRequest:
        wanted = self._job.stops.wanted(leader=self._peers.is_leader)
        if self._peers.is_leader and (self._clock.due or self._save_file.is_waiting()):
            wanted |= LoopRequest.SAVE
        if self._asked.stop and self._progress.step + LAG >= self._asked.stop.last_step:
            wanted |= LoopRequest.STOP_SOON
        saving = self._checkpointer.saving
        if self._clock.local and self._clock.local.due and not (self._milestone and saving):
            wanted |= LoopRequest.SAVE_LOCALLY
        lost_milestone = self._milestone and not saving and self._checkpointer.failure
        if self._prefetcher.error or self._checkpointer.state_is_unfit or lost_milestone:
            wanted |= LoopRequest.FAIL
        return wanted

    def _collect(self, leave: int) -> None:
        progress, config = self._progress, self._config
        for result in self._job.queue.results(leave):
            metrics, seconds = result.metrics, result.seconds or 0.0
            self._tracker.step_done(result.step)
            self._agreed |= LoopRequest(int(metrics.requests))
            if LoopRequest.STOP_SOON in self._agreed:
                self._stop_after = min(self._stop_after, result.step + LAG)
            progress.targets += int(metrics.targets)
            progress.health = progress.health.after(config.divergence, float(metrics.loss), bool(metrics.skipped))
            self._watch(result.step, float(metrics.loss), bool(metrics.skipped))
            fetched = self._loader.stats()["bytes_fetched"]
            finished = FinishedStep(
                result.step, metrics, progress.targets, seconds, result.data_wait, fetched, result.readings
            )
            for callback in self._callbacks:
                callback.after_step(finished)
            if self._peers.is_leader:
                self._clock.step_done(seconds)
            progress.health.check(config.divergence, config.train.max_skipped_steps, result.step)
        if not self._checkpointer.saving:
            self._note_save_cost()
            if not self._checkpointer.failure:
                self._save_file.finish()
        if self._clock.local and (local := self._checkpointer.local) and not local.saving:
            self._clock.local.save_finished(local.last_save_seconds)

    def _watch(self, step: int, loss: float, skipped: bool) -> None:
        progress, config = self._progress, self._config.divergence
        was_blown_up = progress.watch.is_blown_up(config, step - 1)
        begins_phase = self._schedule.recipe.phase_at(step).first_step == step
        progress.watch = watch = progress.watch.after(config, step, loss, skipped, begins_phase)
        was_spiking, self._is_spiking = self._is_spiking, watch.calm < step and not skipped and 0 < loss < math.inf
        if self._is_spiking and not was_spiking:
            self._job.events.write("loss_spike", step=step, loss=loss, usual=watch.best)
        if watch.is_blown_up(config, step) and not was_blown_up and not config.rewind and self._peers.is_leader:
            log.warning(
                "The loss has stayed high since step %d. A checkpoint from before that is kept, for --rewind. "
                "If the loss has not come back by the last step, the job exits 1.",
                watch.level,
            )
            self._job.events.write("blown_up", step=step, first=watch.level + 1)

    def _seal_milestone(self) -> None:
        """Waits for a milestone's seal before a later save, since a restart from there would skip the milestone."""
        if self._milestone not in (None, self._progress.step):
            self._checkpointer.join()
            self._checkpointer.raise_if_unfit()
            if failure := self._checkpointer.failure:
                raise FaultError(
                    f"Step {self._milestone} is a milestone, and could not be saved: {failure}\n"
                    "The job stops, so that its next start takes that step again."
                ) from failure
            self._milestone = None

    def _save(self) -> None:
        self._collect(leave=0)
        self._agreed &= ~LoopRequest.SAVE
        progress, started = self._progress, time.perf_counter()
        with self._tracker.phase("save"), self._non_finite_is_divergence():
            self._seal_milestone()
            for callback in self._callbacks:
                callback.before_save(progress.step)
            # While the run may be diverging, the checkpoints from before are the ones that it will need.
            prune = not (self._config.divergence.rewind and progress.health.in_doubt)
            # Also keep one from before any loss spike, and the newest that a replay has confirmed.
            sound = [*progress.watch.sound_steps(progress.step), self._checks.trusted(progress.step)]
            self._checkpointer.save(progress.step, progress.state, self._items(), prune=prune, sound=sound)
            self._milestone = progress.step if self._schedule.is_milestone(progress.step) else None
        self._save_file.take()
        self._clock.save_started(time.perf_counter() - started)

    def _items(self) -> dict[str, Any]:
        self._progress.trusted = self._checks.trusted(self._progress.step)
        return self._progress.items(self._job) if self._peers.is_leader else {}

    def _save_locally(self) -> None:
        progress, local = self._progress, self._checkpointer.local
        self._collect(leave=0)
        self._agreed &= ~LoopRequest.SAVE_LOCALLY
        if local is None or (self._config.divergence.rewind and progress.health.in_doubt):
            return  # This save would replace a local step that the run may need to go back to.
        if self._milestone == progress.step:
            return
        started = time.perf_counter()
        with self._tracker.phase("save"), self._non_finite_is_divergence():
            self._seal_milestone()
            for callback in self._callbacks:
                callback.before_save(progress.step)
            local.save(progress.step, progress.state, self._items())
        if self._clock.local:
            self._clock.local.save_started(time.perf_counter() - started)

    def _evaluate(self) -> None:
        assert self._job.evaluator is not None
        self._collect(leave=0)
        started = time.perf_counter()
        with self._tracker.phase("evaluate"):
            record = self._job.evaluator.run(self._progress.state.params, *self._schedule.position(self._progress.step))
        for callback in self._callbacks:
            callback.after_evaluation(record)
        self._agree_on_stop()
        self._clock.passed(time.perf_counter() - started)

    def _end(self) -> None:
        self._collect(leave=0)
        with self._tracker.phase("finish"), self._non_finite_is_divergence():
            self._checkpointer.join()
            newest = self._checkpointer.newest
            if self._progress.step > (newest.step if newest else 0):
                self._save()
            self._checkpointer.wait()
            self._save_file.finish()
            progress, is_finished = self._progress, self._progress.step >= self._schedule.total_steps
            if progress.step >= self._last_step or LoopRequest.STOP in self._agreed:
                check_ending(self._config, progress.health, progress.watch, progress.step, is_finished)
            if self._checkpointer.local:
                self._checkpointer.local.clear()
            for callback in self._callbacks:
                callback.finish()
        if LoopRequest.FAIL in self._agreed:
            self._peers.together("report an error", self._prefetcher.raise_error)

    def _is_due(self, every: Span | str) -> bool:
        step = self._progress.step
        return crosses(every, self._schedule.position(step - 1), self._schedule.position(step))

    def _save_is_due(self) -> bool:
        return self._is_due(self._config.checkpoint.every) or self._schedule.is_milestone(self._progress.step)

    def _evaluation_is_due(self) -> bool:
        if self._job.evaluator is None:
            return False
        return self._progress.step == self._schedule.total_steps or self._is_due(self._config.eval.every)

    def _note_save_cost(self) -> None:
        seconds = self._checkpointer.last_save_seconds
        if (lost := self._clock.save_finished(seconds)) is not None:
            self._job.events.write("save_cost", lost_seconds=lost, save_seconds=seconds, interval=self._clock.interval)

    @contextlib.contextmanager
    def _non_finite_is_divergence(self) -> Iterator[None]:
        """Treats a NaN or an infinity in the state as a divergence, even if the loss does not show one yet."""
        try:
            yield
        except NonFiniteError as error:
            step = self._progress.step
            raise DivergedError(f"The run has diverged: {error}", step + 1, step) from error
