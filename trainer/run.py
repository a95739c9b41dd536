"""One start of a job, from the checks of its input to its last checkpoint."""

import contextlib
import functools
import logging
import os
from pathlib import Path

import jax

from longstride.data.units import format_count
from longstride.trainer.checkpoint.cadence import Experience, SaveClock
from longstride.trainer.checkpoint.checkpointer import Checkpointer
from longstride.trainer.cluster.activity import Activity
from longstride.trainer.cluster.join import check_shared_folder
from longstride.trainer.cluster.peers import Peers
from longstride.trainer.cluster.stops import Request, Stops
from longstride.trainer.config import Config
from longstride.trainer.divergence import DivergedError
from longstride.trainer.events import Events
from longstride.trainer.loop import Crew, Loop
from longstride.trainer.model.size import parameter_count
from longstride.trainer.outcome import Ending, Outcome, Start, ending_of
from longstride.trainer.run_folder import describe_run
from longstride.trainer.runner import Runner
from longstride.trainer.setting import Setting, prepare
from longstride.trainer.start import Position, Starter

log = logging.getLogger(__name__)


def run(config: Config, start: Start, peers: Peers, activity: Activity, stops: Stops) -> Outcome:
    run_dir = Path(config.run.dir)
    if peers.from_leader("look for a stop file", lambda: os.path.exists(stops.file)):
        log.warning("%s is there, so the job does not start. Remove it to go on.", stops.file)
        return Outcome("stopped", None, peers.is_leader)
    setting = prepare(config, peers)
    starter = Starter(setting, start.accept_changes)
    parent = starter.parent(start.branch_from)
    with contextlib.closing(Checkpointer(run_dir, config.checkpoint, peers, parent=parent)) as checkpointer:
        check_shared_folder(peers, run_dir)
        events = Events(run_dir if peers.is_leader else None)
        clock = SaveClock(config.checkpoint, Experience.of_run(run_dir) if peers.is_leader else Experience())
        crew = Crew(Runner(config, setting.mesh, activity), checkpointer, clock, activity, stops, events)
        with activity.phase("restore"):
            position = (
                starter.resume(checkpointer) if start.rewind is None else starter.rewind(checkpointer, start.rewind)
            )
        _announce(setting, position, crew)
        try:
            ending = _train(setting, starter, position, start.stop_at, crew)
        except BaseException as error:
            events.write("stop", step=_saved_step(checkpointer), outcome=ending_of(error), cause=str(error))
            raise
        events.write("stop", step=_saved_step(checkpointer), outcome=ending)
        return Outcome(ending, _saved_step(checkpointer), peers.is_leader)


def _train(setting: Setting, starter: Starter, position: Position, stop_at: int | None, crew: Crew) -> Ending:
    """Run the loop, and after each divergence run it again from further back."""
    while True:
        setting.peers.from_leader("describe the run", functools.partial(describe_run, position.course, position.step))
        crew.activity.begin(crew.events, position.step)
        total_steps = position.course.total_steps
        try:
            requests = Loop(
                setting, position, total_steps if stop_at is None else min(stop_at, total_steps), crew
            ).run()
            break
        except DivergedError as diverged:
            crew.runner.abandon()
            for array in jax.tree.leaves(position.state):  # The devices may have no room for two states.
                array.delete()
            with crew.activity.phase("restore"):
                position = starter.recover(crew.checkpointer, diverged)
    if Request.PREEMPT in requests and Request.STOP not in requests:
        return "preempted"
    with crew.activity.phase("finish"):
        crew.checkpointer.archive_newest()
    return "done" if position.step >= total_steps else "stopped"


def _announce(setting: Setting, position: Position, crew: Crew) -> None:
    course, mesh, parameters = position.course, setting.mesh, parameter_count(setting.config.model)
    kind = mesh.devices.flat[0].device_kind
    crew.events.write(
        "start",
        step=position.step,
        generation=crew.checkpointer.lineage.generation,
        processes=setting.peers.size,
        devices=mesh.size,
        device_kind=kind,
        total_steps=course.total_steps,
        total_tokens=course.total_tokens,
        parameters=parameters,
    )
    if setting.peers.is_leader:
        layout = " x ".join(map(str, mesh.devices.shape))
        log.info(
            f"{format_count(parameters)} parameters, {course.total_steps:,} steps, "
            f"{format_count(course.total_tokens)} tokens, on {mesh.size} x {kind} (mesh {layout})."
        )


def _saved_step(checkpointer: Checkpointer) -> int:
    return checkpointer.newest.step if checkpointer.newest else 0
