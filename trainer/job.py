"""Runs one job, which is one start of a run: checks the input, restores the state, trains, and records the outcome."""

import contextlib
import functools
import logging
import os
from pathlib import Path

import jax

from longstride.data.base.storage import Folder
from longstride.data.base.units import format_count
from longstride.trainer.checkpoint.manager import Checkpointer
from longstride.trainer.checkpoint.policy.cadence import SaveClock
from longstride.trainer.config import Config
from longstride.trainer.costs.size import parameter_count
from longstride.trainer.distributed.health import DeviceProbe
from longstride.trainer.distributed.heartbeat import is_supervised
from longstride.trainer.distributed.join import check_shared_folder
from longstride.trainer.distributed.peers import Peers
from longstride.trainer.distributed.phase_tracker import PhaseTracker
from longstride.trainer.distributed.stop_requests import LoopRequest, StopRequests
from longstride.trainer.loop import JobResources, Loop
from longstride.trainer.metrics.events import Events, read_records
from longstride.trainer.metrics.fields import is_sound_step
from longstride.trainer.metrics.step_log import EVAL_FILE, METRICS_FILE, last_record
from longstride.trainer.parallel.axes import layout
from longstride.trainer.recovery import Recovery
from longstride.trainer.replay.spot_checks import SpotChecks, WrongResultsError
from longstride.trainer.resume import Resumer
from longstride.trainer.run.divergence import DivergedError
from longstride.trainer.run.folder import describe_run
from longstride.trainer.run.loop_state import LoopState
from longstride.trainer.run.outcome import Ending, Outcome, Start, ending_of
from longstride.trainer.run.setup import JobSetup, prepare
from longstride.trainer.run.vocabulary import find_vocab_size, with_vocab_size
from longstride.trainer.step_queue import StepQueue

log = logging.getLogger(__name__)
_RECENT_BYTES = 64 << 10


def run(config: Config, start: Start, peers: Peers, tracker: PhaseTracker, stops: StopRequests) -> Outcome:
    run_dir = Path(config.run.dir)
    if peers.from_leader("look for a stop file", lambda: os.path.exists(stops.file)):
        log.warning("%s is there, so the job does not start. Remove it to go on.", stops.file)
        return Outcome("stopped", None, peers.is_leader)
    config = with_vocab_size(
        config, peers.from_leader("find the vocabulary", lambda: find_vocab_size(config, start.branch_from))
    )
    setup = prepare(config, peers)
    if probe := DeviceProbe() if is_supervised() else None:
        probe.check(peers)
    resumer = Resumer(setup, start.accept_changes)
    parent = resumer.parent(start)
    has_trained = peers.is_leader and bool(Folder(str(run_dir)).size(METRICS_FILE))
    checkpointer = Checkpointer(run_dir, config.checkpoint, peers, parent=parent, has_trained=has_trained)
    with contextlib.closing(checkpointer):
        check_shared_folder(peers, run_dir)
        events = Events(run_dir if peers.is_leader else None)
        clock = SaveClock.of_run(config.checkpoint, run_dir if peers.is_leader else None)
        checks = SpotChecks(config, setup.mesh, peers)
        queue = StepQueue(config, setup.mesh, tracker, checks, probe if peers.size > 1 else None)
        job = JobResources(
            **vars(setup),
            queue=queue,
            checkpointer=checkpointer,
            save_clock=clock,
            tracker=tracker,
            stops=stops,
            events=events,
        )
        recovery = Recovery(setup, resumer, checkpointer)
        overlap = queue.compiling(_likely_shape(setup)) if is_supervised() else contextlib.nullcontext()
        with tracker.phase("restore"), overlap:
            progress = recovery.start(start.rewind)
        _announce(job, progress, start)
        try:
            ending, stopped_by = _train(job, recovery, progress, start.stop_at)
        except BaseException as error:
            events.write("stop", step=_saved_step(checkpointer), outcome=ending_of(error), cause=str(error))
            raise
        step = _saved_step(checkpointer)
        events.write("stop", step=step, outcome=ending, **{"stopped_by": stopped_by} if stopped_by else {})
        if not peers.is_leader:
            return Outcome(ending, step, is_leader=False)
        metrics, evaluation = (last_record(run_dir / name, step) for name in (METRICS_FILE, EVAL_FILE))
        return Outcome(ending, step, metrics=metrics, evaluation=evaluation, stopped_by=stopped_by)


def _train(
    job: JobResources, recovery: Recovery, progress: LoopState, stop_at: int | None
) -> tuple[Ending, str | None]:
    """Runs the loop, and restarts it from an earlier step after a divergence. Also returns `Outcome.stopped_by`."""
    while True:
        job.peers.from_leader("describe the run", functools.partial(describe_run, progress.schedule, progress.step))
        job.tracker.begin(job.events, progress.step)
        total_steps = progress.schedule.total_steps
        try:
            loop = Loop(job, progress, total_steps if stop_at is None else min(stop_at, total_steps))
            requests = loop.run()
            break
        except WrongResultsError as error:
            mismatch = recovery.record_mismatch(error)
            _drop_state(job, progress)
            with job.tracker.phase("restore"):
                recovery.after_mismatch(mismatch)
            raise
        except DivergedError as error:
            _drop_state(job, progress)
            with job.tracker.phase("restore"):
                progress = recovery.after_divergence(error, job.queue.spot_checks)
    if LoopRequest.PREEMPT in requests and LoopRequest.STOP not in requests:
        return "preempted", None
    with job.tracker.phase("finish"):
        job.checkpointer.archive_newest()
    return ("done", None) if progress.step >= total_steps else ("stopped", loop.stopped_by)


def _drop_state(job: JobResources, progress: LoopState) -> None:
    """Frees the state before another is restored, since the devices may have no room for two."""
    job.queue.abandon()
    for array in jax.tree.leaves(progress.state):
        if not array.is_deleted():
            array.delete()


def _likely_shape(setup: JobSetup) -> tuple[int, int]:
    """Guesses the next batch's shape from the last logged step, to compile early. A wrong guess only costs time."""

    def last_step() -> int:
        recent = read_records(Path(setup.config.run.dir, METRICS_FILE), is_sound_step, _RECENT_BYTES)
        return int([{"step": 1}, *recent][-1]["step"])

    step = setup.peers.from_leader("look for the last step", last_step)
    return setup.schedule.recipe.shape(max(min(step, setup.schedule.total_steps), 1))


def _announce(job: JobResources, progress: LoopState, start: Start) -> None:
    schedule, mesh, parameters = progress.schedule, job.mesh, parameter_count(job.config.model)
    kind, saving = mesh.devices.flat[0].device_kind, job.config.checkpoint
    job.events.write(
        "start",
        step=progress.step,
        generation=job.checkpointer.lineage.generation,
        processes=job.peers.size,
        devices=mesh.size,
        device_kind=kind,
        layout=layout(mesh.shape),
        stage_start=schedule.recipe.stage_start,
        total_steps=schedule.total_steps,
        total_tokens=schedule.total_tokens,
        parameters=parameters,
        save_every=str(saving.every),
        archive_every=str(saving.archive.every) if saving.archive.path else None,
        without_rewind=start.rewind is None and not is_supervised(),  # A supervisor drops the flag by itself.
    )
    if job.peers.is_leader:
        log.info(
            f"{format_count(parameters)} parameters, {schedule.total_steps:,} steps, "
            f"{format_count(schedule.total_tokens)} tokens, on {mesh.size} x {kind} ({layout(mesh.shape)})."
        )


def _saved_step(checkpointer: Checkpointer) -> int:
    return checkpointer.newest.step if checkpointer.newest else 0
