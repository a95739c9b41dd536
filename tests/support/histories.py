"""A state machine that drives the real checkpoint code through saves, crashes, damage, outages, copies and rewinds.

Every save has a number of its own, which fills its array. So what a start restores tells which history it is on.
The machine keeps the true history of each run folder apart from the product, and looks at the disk for itself.
"""

import contextlib
import copy
import itertools
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from longstride.data.base.errors import FaultError, LongstrideError
from longstride.trainer.checkpoint.locate import copies_of, locate
from longstride.trainer.checkpoint.manager import Checkpointer
from longstride.trainer.checkpoint.tiers import set_pinned
from longstride.trainer.config.checkpoint import CheckpointConfig
from support.faulty_storage import Crash
from support.true_history import ARCHIVE_KEEP, KEEP, KEEP_EVERY, LINEAGES, Run, Save, TrueHistory, read

CRASH = st.none() | st.none() | st.integers(0, 40)
PICK = st.integers(0, 200)


def state(number):
    return {"number": jax.device_put(np.full(3, number, np.int32))}


class Histories(TrueHistory, RuleBasedStateMachine):
    storage = None
    """A `FaultyStorage`, installed by the test."""
    counts = None
    beginnings = {}

    def __init__(self):
        super().__init__()
        self.home = self.storage.home / "now"
        self.home.mkdir()
        self.archive, self.names = self.home / "archive", itertools.count(1)
        self.runs, self.saves = [Run(self.home / "run")], {0: Save(0, 0)}
        self.job, self.run, self.step, self.befell = None, self.runs[0], 0, set()
        self.storage.reset(self.archive)

    @initialize(every=st.sampled_from([1, 1, 2, None]), saves=st.integers(0, 4))
    def begin(self, every, saves):
        archive = {"path": str(self.archive), "every": f"{every} steps", "keep": ARCHIVE_KEEP, "patience": "2s"}
        self.config = CheckpointConfig(keep=KEEP, keep_every=KEEP_EVERY, archive=archive if every else {})
        self.has_archive = bool(every)
        beginning = self.storage.home / f"{every}-{saves}"  # Made once, as it is a third of the work.
        if beginning not in self.beginnings:
            self.start(0, None, None)
            for _ in range(saves):
                self.save(1, None, True)
            self.kill()
            self.beginnings[beginning] = self.saves
            shutil.copytree(self.home, beginning)
        shutil.copytree(beginning, self.home, copy_function=shutil.copyfile, dirs_exist_ok=True)
        self.saves, self.run.tip = copy.deepcopy(self.beginnings[beginning]), saves
        self.storage.dice.seed(1)

    # What a job does.

    @rule(which=PICK, back=st.none() | st.none() | st.integers(0, 3), crash=CRASH)
    def start(self, which, back, crash):
        """Kill the job, and start one in any of the run folders, perhaps with a rewind."""
        self.kill()
        run = self.run = self.runs[which % len(self.runs)]
        history = self.history(run.tip)
        rewind = None if back is None else self.saves[history[min(back, len(history) - 1)]].step
        known, may_begin_anew = self.generations_on_record(run), self.is_forgotten(run)
        restored = failure = None
        with self.watching_retention() as intact, self.storage.running(crash):
            best = self.best_step(run, intact)
            try:
                self.job = Checkpointer(run.path, self.config)
                if rewind is None:
                    restored = self.job.restore_latest(state(0))
                else:
                    restored = self.job.go_back(range(rewind, rewind + 1), state(0), lambda *_: None, "asked")
            except (LongstrideError, OSError, Crash) as error:
                failure = error
            self.storage.spare()
            if failure is None:
                number = int(np.asarray(restored.tree["number"])[0]) if restored else 0
                self.step = self.saves[number].step
                assert restored is None or (restored.step, restored.items) == (self.step, {"number": number})
                if number not in history:
                    left = self.saves[number].abandoned_by.get(run.name)
                    assert left is not None, f"step {self.step} is another copy's"
                    assert left not in known, f"step {self.step} was abandoned, and has come back"
                assert rewind is not None or self.step >= best or may_begin_anew, f"step {best} was passed over"
                assert rewind is not None or number or may_begin_anew or not self.was_sealed(history), "from zero"
                assert rewind in (None, self.step)
                self.go_back_to(number)
                self.counts[
                    "fall-backs" if rewind is None and self.step < self.saves[history[0]].step else "starts"
                ] += 1
            else:
                self.judge(failure, rewind, best)
                self.follow_unfinished_departure(known, rewind, best, may_begin_anew)
        if failure is not None or self.storage.has_crashed:
            self.kill()

    @rule(stride=st.sampled_from([1, 1, 2]), crash=CRASH, archive=st.sampled_from([True, True, False]))
    def save(self, stride, crash, archive):
        if self.job is None:
            self.start(self.runs.index(self.run), None, None)
        if self.job is None:
            return
        number, self.step = len(self.saves), self.step + stride
        self.saves[number], self.run.tip = Save(self.step, self.run.tip), number
        with self.watching_retention(), self.storage.running(crash), contextlib.suppress(Crash):
            self.job.save(self.step, state(number), {"number": number})
            self.job.join()
            self.storage.spare()
            if self.job.failure is None and not self.storage.has_crashed:
                folder = self.job.newest.location
                names = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
                self.saves[number].files = {name.removeprefix(folder): read(name) for name in names}
                self.counts["saves"] += 1
            else:
                assert self.storage.has_crashed or self.storage.is_full or "is in the way" in str(self.job.failure)
        if self.storage.has_crashed:
            self.kill()
        elif archive:
            self.finish_archiving(None, last=False)

    @rule(crash=CRASH, last=st.booleans())
    def finish_archiving(self, crash, last):
        if self.job is None or not self.has_archive:
            return
        with self.watching_retention(), self.storage.running(crash), contextlib.suppress(Crash, FaultError):
            self.job.archive_newest() if last else self.storage.catch_up(self.job)
        if self.storage.has_crashed:
            self.kill()

    # What befalls it.

    @rule(
        which=PICK,
        what=st.sampled_from(["newest step", "newest step", "any file", "lineage", "both lineages"]),
        in_archive=st.booleans(),
        how=st.sampled_from(["flip", "flip", "tear", "lose"]),
    )
    def damage(self, which, what, in_archive, how):
        home = min(self.storage.archive.glob("*"), default=self.home / "none") if in_archive else self.run.path
        steps = sorted(home.glob("*/[0-9]*"), key=lambda path: (int(path.name), path))
        if "lineage" in what:
            paths = [home / name for name in LINEAGES] if "both" in what else [home / LINEAGES[which % 2]]
        else:
            place = steps[-1] if steps and what == "newest step" else home
            paths = sorted(
                path for path in place.rglob("*") if path.is_file() and path.name not in (".claim", "pinned")
            )
            paths = paths and [paths[which % len(paths)]]
        for path in filter(Path.is_file, paths):
            old = path.read_bytes()
            if how == "lose" or not old:
                path.unlink()
            else:
                path.write_bytes(old[: len(old) // 2] if how == "tear" else bytes([(old[0] + 1) % 256]) + old[1:])
            self.counts["damaged files"] += 1
            self.befell.add("lineage" if path.name in LINEAGES else "damage")

    @precondition(lambda self: self.has_archive)
    @rule(how=st.sampled_from(["there", "there", "away", "empty", "hanging"]))
    def archive_is(self, how):
        """A lost folder and an empty mount point look like a new run to anyone, so those two are kept apart."""
        self.storage.set_archive("away" if how == "empty" and "lose" in self.befell else how)

    @rule(full=st.booleans())
    def disk_is_full(self, full):
        self.storage.is_full = full

    @rule(days=st.sampled_from([-1, 1]))
    def clock_jumps(self, days):
        self.storage.clock_error += days * 86400

    @rule(how=st.sampled_from(["copy", "move", "lose"]))
    def folder(self, how):
        """A copy may be taken from under a live job."""
        if how != "copy":
            self.kill()
        run, name = self.run, next(self.names)
        if not run.path.exists():
            return
        if how == "lose":
            self.storage.set_archive(self.storage.archive_is.replace("empty", "away"))
            shutil.rmtree(run.path)
        elif how == "move":
            run.path = run.path.rename(self.home / f"run-{name}")
        else:
            self.runs.append(replace(run, path=shutil.copytree(run.path, self.home / f"run-{name}"), name=name))
            for save in self.saves.values():
                save.abandoned_by |= {name: save.abandoned_by[run.name]} if run.name in save.abandoned_by else {}
        self.befell.add(how)
        self.counts[f"folders: {how}"] += 1

    @rule(stride=st.sampled_from([1, 2]))
    def copy_goes_on_where_the_original_is_not_seen(self, stride):
        original = self.runs.index(self.run)
        self.folder("copy")
        self.folder("move")
        self.start(len(self.runs) - 1, None, None)
        self.save(stride, None, True)
        self.start(original, None, None)

    @precondition(lambda self: self.has_archive)
    @rule(back=st.sampled_from([None, 1]), what=st.sampled_from(["newest step", "both lineages"]), which=PICK)
    def damage_while_the_archive_is_away(self, back, what, which):
        own = self.runs.index(self.run)
        self.start(own, back, None)
        self.damage(which, what, False, "tear")
        self.archive_is("away")
        self.start(own, None, None)
        self.archive_is("there")
        self.finish_archiving(None, last=True)
        self.start(own, None, None)

    @rule(which=PICK)
    def pin(self, which):
        if self.storage.archive_is != "hanging" and (steps := sorted(self.intact(self.steps_in_folder()))):
            for folder in copies_of(locate(steps[which % len(steps)])):
                set_pinned(folder, True)

    def teardown(self):
        """With the faults lifted, the run goes on, unless it has nothing to go on from or its archive is another's."""
        try:
            if hasattr(self, "config") and sys.exc_info()[0] is None:
                self.storage.is_full = False
                self.storage.set_archive("there")
                self.start(self.runs.index(self.run), None, None)
                if self.job:
                    self.step += 100  # Past any folder that has lost all sign of being ours.
                    self.save(1, None, False)
                    self.job.archive_newest()
                    assert self.run.tip in self.intact(self.steps_in_folder()).values()
                    assert not self.has_archive or self.run.tip in self.intact(self.steps_in_archive()).values()
                self.counts["sequences"] += 1
        finally:
            self.kill()
            self.storage.set_archive("there")
            shutil.rmtree(self.home)

    def kill(self):
        if self.job:
            self.job.close()
        self.job = None
