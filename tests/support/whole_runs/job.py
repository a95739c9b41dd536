"""One start of `train` in a history: it plants the job's faults, and holds each step to the true history."""

import signal
from collections import Counter
from dataclasses import dataclass, field

import jax
import numpy as np
import pytest

from longstride.data.base.errors import LongstrideError
from longstride.trainer.callbacks.base import Callback
from longstride.trainer.checkpoint.format.fingerprint import to_hex
from longstride.trainer.config import Config
from longstride.trainer.train import Start, train
from support.commands import only_devices
from support.faulty_storage import Crash
from support.whole_runs.configs import beginning_of, place_of
from support.whole_runs.steps import Ready, digest, weights_of
from support.whole_runs.truth import Run, Step

KILLED = "killed"
_MOST_STEPS = 2000


@dataclass
class Plan:
    """What is to befall a job. Steps are counted from its start."""

    flags: dict = field(default_factory=dict)
    kill: tuple | None = None
    """After an event or a step, its how-manyth, and how many more changes to files."""
    signal_at: int | None = None
    stop_file_at: int | None = None
    no_room_at: int | None = None
    wrong_from: int | None = None
    tracker_is_down: bool | None = None
    is_requeued: bool | None = None
    """A script gives again the command with which the last job went back."""
    pace: float = 1.0
    """The chance that a background thread gets a turn at a step."""


@dataclass
class Job:
    history: object
    run: Run
    config: Config
    plan: Plan
    best: int = 0
    """The newest step that it could go on from."""
    code: int | str | None = None
    message: str = ""
    ending: str | None = None
    has_begun: bool = False
    has_gone_back: bool = False
    has_seen_symptoms: bool = False
    last_seen: Step | None = None
    heard: Counter = field(default_factory=Counter)

    current = None

    @property
    def counts(self):
        return self.history.counts

    @property
    def rewind(self):
        return self.plan.flags.get("rewind")

    def play(self):
        host, run, Job.current = self.history.host, self.run, self
        self.history.trackers.is_down = self.plan.tracker_is_down
        archive = self.config.checkpoint.archive.path
        steps = [*run.kept(), *(run.kept(archive) if archive else ())]
        if run.local and run.holds(run.local[0]) and (run.local[1] == place_of(self.config) or not steps):
            steps.append(run.local[0])
        run.may_begin_anew |= "accept_changes" in self.plan.flags
        self.best = max([run.base, *(step.number for step in steps)])
        try:
            with host.job(lambda: run.watch(self)), only_devices(self.config.mesh.least_devices):
                self._hear("launch")
                outcome = train(self.config, Start(**self.plan.flags))
            self.code, self.ending = outcome.exit_code, outcome.ending
        except Crash:
            self.code = KILLED
        except LongstrideError as error:
            self.code, self.message = error.exit_code, str(error)
        finally:
            Job.current = None
        run.watch(self)
        if self.code == KILLED and not self.heard["wrong_results"] and self.plan.wrong_from:
            for step in run.line:  # A fault that ends with its process cannot be found.
                step.is_wrong = False
        run.failures += bool(self.heard["start"] and not self.heard["stop"]) + self.heard["error"]
        (run.folder / "STOP").unlink(missing_ok=True)

    def begin(self, number):
        run = self.run
        run.follow_lineage(self)
        if not (self.has_begun or self.has_gone_back):
            assert number >= self.best, f"it began after step {number}, and step {self.best} was passed over"
            assert self.rewind in (None, run.asked_to_rewind), "--rewind was ignored"
        assert number < max(len(run.line), 1), f"step {number} was abandoned, and has come back"
        del run.line[number + 1 :]
        assert self.has_begun or not any(step.is_wrong for step in run.line), "it goes on from wrong results"
        is_new = run.is_orphan or run.beginning not in (None, beginning_of(self.config))
        if run.may_begin_anew and number == 0 and is_new:
            run.line, run.initial_weights = [], None
        run.beginning = run.beginning if run.line else beginning_of(self.config)
        self.last_seen = run.tip if run.line else None
        run.excluded |= self.history.corpus.taken_down(self.config) | (run.tip.excluded if run.line else set())
        self.has_begun = run.has_begun = True
        run.has_stale_records = run.may_begin_anew = False
        run.logged_after = min(number, number if run.logged_after is None else run.logged_after)

    def take_step(self, compute, state, batch, lr, requests):
        run, number = self.run, int(state.step)
        if not run.line:
            run.line.append(Step(0, digest(state), weights_of(state.params)))
            assert run.initial_weights in (None, run.tip.weights), "it has other initial weights"
        del run.line[number + 1 :]  # A replay takes a step more than once.
        assert digest(state) == run.line[number].state, f"step {number + 1} does not start from the true state"
        step, before = run.next_step(self.config, self.history.corpus), run.tip
        may_differ = self.plan.flags.get("accept_changes") or number == run.base
        assert may_differ or step.settings == before.settings, "a change that alters the run was taken unasked"
        assert np.array_equal(batch.tokens, step.windows[:, :-1]), f"step {step.number} reads other data"
        assert lr == pytest.approx(step.record["lr"]), f"step {step.number} has another rate"

        unchanged = jax.tree.map(np.array, state) if step.symptom == "NaN" else None
        shardings = jax.tree.map(lambda array: array.sharding, state)
        state, metrics = compute(state, batch, lr, requests)
        metrics = jax.tree.map(np.asarray, metrics)
        if unchanged:
            state = jax.device_put(unchanged._replace(step=unchanged.step + 1), shardings)
            metrics = metrics._replace(loss=np.float32("nan"), grad_norm=np.float32("nan"), skipped=True)
        elif step.symptom:
            metrics = metrics._replace(loss=metrics.loss * 10)
        if self.plan.wrong_from and self.heard["step"] >= self.plan.wrong_from:
            self.heard["wrong"] += 1
            state = state._replace(params=jax.tree.map(lambda x: x + np.float32(self.heard["wrong"]), state.params))
            metrics = metrics._replace(row_witnesses=metrics.row_witnesses + np.uint32(self.heard["wrong"]))
            step.is_wrong = True
        step.state, step.weights = digest(state), weights_of(state.params)
        step.record |= {
            "loss": None if unchanged else float(metrics.loss),
            "batch_hash": to_hex(metrics.batch_hash),
            "targets": before.record.get("targets", 0) + int(metrics.targets),
        }
        run.line.append(step)
        self.history.host.clock.sleep(1)
        return state, jax.tree.map(lambda value: np.asarray(value).view(Ready), metrics)

    def before_step(self):
        self._hear("step")
        assert self.heard["step"] < _MOST_STEPS, "the job never ends"
        if self.heard["step"] == self.plan.signal_at:
            signal.raise_signal(signal.SIGTERM)
        if self.heard["step"] == self.plan.stop_file_at:
            (self.run.folder / "STOP").touch()
        self.history.host.has_no_room = self.heard["step"] == self.plan.no_room_at
        self.history.host.give_turns(self.history.dice, self.plan.pace)

    def after_step(self, number):
        self.last_seen = self.run.line[number]
        self.has_seen_symptoms |= bool(self.last_seen.symptom)

    def on_event(self, event):
        if event["event"] == "saved_locally":
            self.run.local = self.run.line[event["step"]], place_of(self.config)
        if event["event"] == "start":
            self.run.lost_place = None
        if event["event"] == "restored":
            self.counts[f"restores: {event['tier']}"] += 1
        self.heard["error"] += event["event"] == "stop" and event["outcome"] == "error"
        self._hear(event["event"])

    def _hear(self, moment):
        self.heard[moment] += 1
        if self.plan.kill and self.plan.kill[:2] == (moment, self.heard[moment]):
            self.history.host.kill_after(self.plan.kill[2])


class Witness(Callback):
    def __init__(self, context):
        Job.current.begin(context.step)

    def before_step(self, step, state):
        Job.current.before_step()

    def after_step(self, finished):
        Job.current.after_step(finished.step)
