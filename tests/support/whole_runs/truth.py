"""The true history of a run, kept apart from the product: each step that led to the present, and what it promised."""

import contextlib
import json
import os
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from longstride.data.sampling.recipe import Recipe, continue_recipe
from longstride.trainer.checkpoint.format.lineage import FALL_BACK
from support.true_history import children, read
from support.whole_runs.configs import WARMUP, place_of, settings_of
from support.whole_runs.steps import WEIGHTS

PASSING, LASTING = ("NaN", "spike"), ("NaN for good", "blow-up")
"""What bad data can do: to its own step alone, or to the weights and so to all later steps."""


@dataclass(eq=False)
class Step:
    number: int
    state: bytes
    weights: str
    position: int = 0
    """In the data, which is ahead of the number once some has been skipped."""
    recipe: Recipe | None = None
    settings: tuple = ()
    """Those that alter a run: its data and its peak rate."""
    windows: np.ndarray | None = None
    excluded: frozenset = frozenset()
    record: dict = field(default_factory=dict)
    """What its line in metrics.jsonl must say."""
    symptom: str | None = None
    """`NaN` or `spike`."""
    disease: str | None = None
    """The symptom that its weights will give every later step."""
    is_masked: bool = False
    """A high loss has come with new data, which may rightly have one. So a blow-up need not be seen."""
    is_wrong: bool = False
    """A faulty device had a part in it, and the job has had the chance to find that out."""
    is_milestone: bool = False
    is_pinned: bool = False

    @property
    def is_sound(self):
        return not (self.disease or self.is_wrong)


@dataclass(eq=False)
class Run:
    values: dict
    """Its config, as overrides."""
    folder: Path
    line: list = field(default_factory=list)
    """The true history: `line[n]` is step n."""
    parent: "Run | None" = None
    flags: dict = field(default_factory=dict)
    """Those with which it branches."""
    base: int = 0
    """The step that it branched from."""
    initial_weights: str | None = None
    beginning: tuple | None = None
    """The keys that made its step 0."""
    may_begin_anew: bool = False
    """It has been told to accept other such keys, and no job has begun since."""
    asked_to_rewind: int | None = None
    has_begun: bool = False
    has_own_start: bool = False
    """It has sealed a copy of the step that it branched from."""
    is_orphan: bool = False
    """Something has been done to its parent since it began."""
    bad_data: dict = field(default_factory=dict)
    """By position."""
    furthest: int = 0
    """The last position that it has ever read."""
    jumps: dict = field(default_factory=dict)
    """By step, how much data is jumped over after it."""
    rewinds: set = field(default_factory=set)
    sealed: dict = field(default_factory=dict)
    """The steps in its folder and its archives, by path."""
    local: tuple | None = None
    """The newest local step, and the mesh and place that it needs."""
    lost_place: tuple | None = None
    """The place of a local step whose pieces were lost, until the next job has started."""
    logged_after: int | None = None
    """Where its records begin. None until a job has begun in this folder."""
    lost_before: int = 0
    """Earlier milestones went with a lost folder."""
    has_stale_records: bool = False
    failures: int = 0
    excluded: frozenset = frozenset()
    """What its folder has recorded as out. That stays out when the run goes back."""

    @property
    def tip(self):
        return self.line[-1]

    def lacks_its_pieces(self, config):
        """It has a local step that a job with this config cannot use. Such a job cannot see if the pieces are lost."""
        return (self.local[1] if self.local else self.lost_place) not in (None, place_of(config))

    def holds(self, step):
        return step.number < len(self.line) and self.line[step.number] is step

    def kept(self, under=None):
        """The steps of the true history that are sealed, oldest first."""
        under = f"{under or self.folder}/"
        found = {step for path, step in self.sealed.items() if path.startswith(under) and self.holds(step)}
        return sorted(found, key=lambda step: step.number)

    def branch(self, number):
        return [replace(step, is_milestone=False, is_pinned=False) for step in self.line[: number + 1]]

    def next_step(self, config, corpus):
        """What the step after the tip must read, and at what rate. It has no result yet."""
        tip, wanted = self.tip, corpus.recipe(config)
        recipe, settings, number = tip.recipe or wanted, settings_of(config), tip.number + 1
        begins_stage = bool(self.flags.get("new_stage")) and tip.number == self.base
        if tip.recipe and (begins_stage or tip.settings[0] != settings[0]):
            recipe = continue_recipe(recipe, wanted, tip.number, accept_changes=True, new_stage=begins_stage)
        for count in (jumps := self.jumps.get(tip.number, [])):
            recipe = recipe.skipping(tip.number, count)
        self.excluded |= tip.excluded | corpus.taken_down(config)
        windows = corpus.windows(recipe, number, self.excluded)
        before, tokens = tip.record.get("tokens", 0), tip.record.get("tokens", 0) + windows[:, 1:].size
        rate = config.optimizer.lr * min(1, (number - recipe.stage_start) / WARMUP)
        step = Step(number, b"", "", tip.position + sum(jumps) + 1, recipe, settings, windows, self.excluded)
        step.record = {"step": number, "tokens": tokens, "lr": rate}
        every, data = config.checkpoint.keep_every, self.bad_data.get(step.position)
        by_steps = isinstance(every, int)
        step.is_milestone = (
            every and number % every == 0 if by_steps else tokens // every.amount > before // every.amount
        )
        step.symptom = tip.disease or (data if data in PASSING else None)
        step.disease = tip.disease or (PASSING[LASTING.index(data)] if data in LASTING else None)
        step.is_masked = tip.is_masked or (bool(step.symptom) and recipe.phase_at(number).first_step == number)
        self.furthest = max(self.furthest, step.position)
        return step

    def lineage(self):
        return json.loads(read(self.folder / "lineage.json") or b'{"rewinds": []}')

    def follow_lineage(self, job):
        """Hears where the run has gone back to, and holds that against what it had reason to do."""
        for rewind in (one for one in self.lineage()["rewinds"] if one["id"] not in self.rewinds):
            self.rewinds.add(rewind["id"])
            target, skipped = rewind["step"] or self.base, 0
            if rewind["reason"] == FALL_BACK:
                assert target >= job.best, f"step {job.best} was passed over"
            elif rewind["reason"] == "--rewind":
                assert not job.plan.is_requeued, "a restart with the same --rewind went back again"
                self.asked_to_rewind = job.rewind
                if self.base and not job.rewind:  # A branch gives up its own copy of its parent's step too.
                    self.line[target], self.has_own_start = self.branch(target)[-1], False
                assert rewind["step"] == job.rewind, f"it went back to step {target}"
            elif any(step.is_wrong for step in self.line):
                assert not rewind["skip"] or job.last_seen.symptom, "sound data was skipped"
            else:
                assert any(step.symptom for step in self.line), f"it went back to step {target} for no reason"
                is_given = target == self.asked_to_rewind and not self.line[target].symptom
                assert is_given or self.line[target].is_sound, f"it went back to step {target}, which has diverged"
            if rewind["skip"]:
                jumped = sum(self.jumps.get(target, []))
                skipped = job.last_seen.position + job.config.divergence.skip_more - self.line[target].position - jumped
            if rewind["reason"] != FALL_BACK:
                self.jumps = {step: counts for step, counts in self.jumps.items() if step <= target}
                self.jumps[target] = self.jumps.get(target, []) + [skipped] * bool(skipped)
                job.has_gone_back = True
            job.counts[f"rewinds: {rewind['reason']}"] += 1
            self.has_stale_records = True
            del self.line[target + 1 :]

    def watch(self, job):
        """Looks at the disk for itself. A step of the true history may go only if nothing has promised it."""
        checkpoint, home = job.config.checkpoint, self.folder / "checkpoints"
        self.follow_lineage(job)
        self._watch(home, children(home), checkpoint.keep)
        if checkpoint.archive.path and (run_id := self.lineage().get("run_id")):
            home = f"{checkpoint.archive.path}/{run_id}"
            self._watch(home, children(*children(home)), checkpoint.archive.keep)
        self.has_own_start |= bool(self.base and self.kept())

    def _watch(self, home, folders, keep):
        there = {folder for folder in folders if os.path.exists(f"{folder}/seal.json")}
        gone = [
            self.sealed.pop(path) for path in list(self.sealed) if path.startswith(f"{home}/") and path not in there
        ]
        for folder in there:
            number = int(os.path.basename(folder))
            is_own = folder.startswith(f"{self.folder}/")
            if folder in self.sealed and (self.holds(self.sealed[folder]) or not is_own):
                continue
            weights = json.loads(read(f"{folder}/seal.json"))["arrays"][WEIGHTS]["fingerprint"]
            with contextlib.suppress(IndexError):
                if weights == self.line[number].weights:
                    self.sealed[folder] = self.line[number]
        kept = self.kept(home)
        for step in (step for step in gone if self.holds(step) and step not in kept):
            newer, where = [other for other in kept if other.number > step.number], Path(home).parent.name
            assert not step.is_milestone, f"milestone {step.number} was deleted from {where}"
            assert not step.is_pinned, f"step {step.number} was pinned, and deleted from {where}"
            assert len(newer) >= (keep or np.inf), f"step {step.number} went too early from {where}"
            looks_sound = [other for other in kept if other.is_masked or not (other.symptom and other.disease)]
            assert looks_sound or step.disease, f"step {step.number} was the last sound one in {where}"
