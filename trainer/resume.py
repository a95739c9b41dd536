"""Builds the state that a job trains from: from one of the run's checkpoints, from another run's, or at step 0."""

import functools
import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from longstride.data.base.errors import InputError
from longstride.data.base.storage import Folder
from longstride.data.pipeline import state_after
from longstride.data.sampling.recipe import Recipe
from longstride.trainer.checkpoint.format.context import check_rope_length, context_length
from longstride.trainer.checkpoint.format.lineage import Lineage
from longstride.trainer.checkpoint.format.stored import BEGINNING_ITEM, CODE_ITEM, SAFEGUARDS_ITEM, StoredStep
from longstride.trainer.checkpoint.manager import Checkpointer
from longstride.trainer.checkpoint.search import Restored, accepted_items
from longstride.trainer.checkpoint.tiers import CHECKPOINTS_FOLDER
from longstride.trainer.config.changes import Change, code_changes
from longstride.trainer.config.foreign import Place
from longstride.trainer.evaluation.stored_tokenizer import inherited_tokens
from longstride.trainer.metrics.events import Events
from longstride.trainer.run import rewinds
from longstride.trainer.run.beginning import Beginning, choose_beginning, locate_parent, refuse_other_weights
from longstride.trainer.run.branch import branch_schedule, check_has_state, find_parent, warn_of_initial_weights
from longstride.trainer.run.divergence import Health, LossWatch
from longstride.trainer.run.first_state import (
    check_initial_weights,
    check_state_fits,
    keeps_optimizer_state,
    state_at_zero,
    state_of_branch,
)
from longstride.trainer.run.larger_vocabulary import NewRows, as_stored, new_rows
from longstride.trainer.run.loop_state import LoopState
from longstride.trainer.run.outcome import Start
from longstride.trainer.run.recipe import with_corpus_checked
from longstride.trainer.run.schedule import TrainingSchedule
from longstride.trainer.run.setup import JobSetup
from longstride.trainer.run.vocabulary import check_same_tokenizer
from longstride.trainer.state import TrainState, abstract_state

log = logging.getLogger(__name__)
Sent = tuple[str, dict[str, Any], dict[str, Any]]
"""A stored step, as JSON values."""


class Resumer:
    """Restores or creates the state. Every rank makes the same calls. `recovery.py` decides when to go back."""

    def __init__(self, setup: JobSetup, accept_changes: bool) -> None:
        self._setup, self._accept_changes = setup, accept_changes
        self._peers, self._run_dir = setup.peers, Path(setup.config.run.dir)
        self._events = Events(self._run_dir if self._peers.is_leader else None)
        self._target = abstract_state(setup.config, setup.mesh)
        self._accepted: tuple[TrainingSchedule, list[Change]] = (setup.schedule, [])
        self._beginning: Beginning | None = None
        self.has_begun = False
        """Whether this job has started from step 0, or from the parent's checkpoint."""

    def parent(self, start: Start) -> dict[str, Any] | None:
        """Finds the checkpoint that `--from` names, and returns what the lineage records about it."""
        if start.branch_from is None:
            return None

        def find() -> dict[str, Any]:
            return find_parent(self._setup.config, start, check)

        def check(stored: StoredStep) -> None:
            self._check_fit(stored, start.new_stage)
            Place(stored.location, stored.folder.options).trust()

        return self._peers.from_leader("find the parent", find)

    def resume(self, checkpointer: Checkpointer) -> LoopState:
        """Restores the newest checkpoint that verifies, or starts from the beginning if the run has never had one."""
        if restored := checkpointer.restore_latest(self._target, self._accept):
            self._say("Resuming from step %d, verified (%s).", restored.step, restored.stored.location)
            return self._resumed(restored, checkpointer)
        if not checkpointer.lineage.parent:
            self._say("No checkpoint has been sealed in %s, so the run starts from step 0.", self._run_dir)
        return self._begin(checkpointer, is_asked=True)

    def go_back(
        self, checkpointer: Checkpointer, steps: range, reason: str, skip_to: int = 0, request: str = ""
    ) -> LoopState:
        """Restores the newest verified checkpoint among `steps`, and abandons all later steps."""
        restored = checkpointer.go_back(steps, self._target, self._accept, reason, skip_to, request=request)
        rewind = checkpointer.lineage.rewinds[-1]
        skipping = f", and skipping the data of the next {rewind.skip} steps" if rewind.skip else ""
        self._say("Going back to step %d as generation %d%s.", rewind.step, checkpointer.lineage.generation, skipping)
        return self._resumed(restored, checkpointer) if restored else self._begin(checkpointer, reason == rewinds.ASKED)

    def locate_parent(self, lineage: Lineage) -> StoredStep:
        return _received(self._peers.from_leader("find a checkpoint", lambda: _sent(locate_parent(lineage))))

    def check_initial_weights(self, lineage: Lineage) -> None:
        """Raises if a start from step 0 would refuse the weights that `model.init_from` names."""
        self._peers.from_leader("look at the beginning", lambda: asdict(self._choose_beginning(lineage, True)[0]))

    def _check_fit(self, stored: StoredStep, new_stage: bool) -> NewRows:
        """Raises unless the checkpoint fits the model. Returns the rows that a stage adds to the vocabulary."""
        config = self._setup.config
        check_has_state(stored)
        if (rows := new_rows(stored, config.model, self._setup.catalog)) and not new_stage:
            raise InputError(
                f"The corpus's tokenizer has more tokens than {stored.location} knows.\n"
                "To add them, begin a stage in another run.dir, with --from CKPT --new-stage."
            )
        check_state_fits(stored, config, as_stored(self._target, stored, config.model, rows), new_stage)
        check_rope_length(stored, config.model)
        return rows

    def _accept(
        self, stored: StoredStep, items: dict[str, Any], parent: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        """Checks a checkpoint's items against the config, before its arrays are read. A branch accepts changes.

        Runs on the leader, and returns what the other ranks need: the recipe too, but without its list of shards.
        """
        new_stage, accept = bool(parent and parent.get("new_stage")), self._accept_changes
        rows = self._check_fit(stored, new_stage)
        saved, wanted = TrainingSchedule.of_checkpoint(items, stored.location), self._setup.schedule
        code, beginning = code_changes(items.get(CODE_ITEM, {}), self._setup.code), None
        if parent:
            schedule, changes = branch_schedule(saved, wanted, stored.step, new_stage=new_stage, adds_tokens=bool(rows))
            changes += code
            held = as_stored(self._target, stored, wanted.config.model, rows)
            if not keeps_optimizer_state(stored, wanted.config, held):
                changes.append(Change("the optimizer's state", "the parent's", "a new one"))
        else:
            schedule, changes = wanted.continuing(saved, stored.step, accept_changes=accept, code=code)
        if not parent and not stored.lineage.parent:
            beginning = items.get(BEGINNING_ITEM) or asdict(Beginning.asked(saved.config))
            if (named := wanted.config.model.init_from) not in (None, saved.config.model.init_from) and not accept:
                refuse_other_weights(Beginning(**beginning), str(named))
        schedule.check()
        schedule = with_corpus_checked(schedule, self._setup.catalog, saved.recipe, stored.step, accept_changes=accept)
        self._accepted = schedule, changes
        stocks = {name: replace(source, shards=(), files=None) for name, source in schedule.recipe.stocks.items()}
        needed = {name: item for name, item in items.items() if name not in ("config", "tokenizer")}
        if new_stage or any(change.key.startswith("model.") and change.alters_trajectory for change in changes):
            safeguards = needed.get(SAFEGUARDS_ITEM, {"trusted": stored.step})  # The loss may rightly change level.
            needed[SAFEGUARDS_ITEM] = safeguards | {"watch": asdict(LossWatch.beginning_after(stored.step))}
        return needed | {"recipe": replace(schedule.recipe, stocks=stocks).to_json(), BEGINNING_ITEM: beginning}

    def _loop_state(self, stored: StoredStep, items: dict[str, Any], state: TrainState) -> LoopState:
        schedule, changes = self._accepted
        if not self._peers.is_leader:
            schedule = TrainingSchedule(schedule.config, Recipe.from_json(items["recipe"]))
        if changes:
            self._say("Going on with changes:%s", "".join(f"\n  {change}" for change in changes))
            self._events.write("config_changed", step=stored.step, changes=[str(change) for change in changes])
        return LoopState.of_items(schedule, state, stored.step, items)

    def _resumed(self, restored: Restored[TrainState], checkpointer: Checkpointer) -> LoopState:
        progress, lineage = self._loop_state(restored.stored, restored.items, restored.tree), checkpointer.lineage
        # If the run went back to this step because a replay had confirmed it, it stays trusted.
        confirmed = [r.step for r in lineage.rewinds if r.reason == rewinds.WRONG_RESULTS and r.step == progress.step]
        progress.trusted = max([progress.trusted, *confirmed])
        self._keep(progress.beginning, lineage)
        return _with_skips(progress, checkpointer, restored.stored.generation)

    def _begin(self, checkpointer: Checkpointer, is_asked: bool) -> LoopState:
        """Starts from the parent's checkpoint, or from step 0. `is_asked` is false if the job went back by itself."""
        self.has_begun = True
        lineage = checkpointer.lineage
        return self._branch(lineage) if lineage.parent else self._from_zero(checkpointer, is_asked)

    def _branch(self, lineage: Lineage) -> LoopState:
        setup, parent = self._setup, lineage.parent or {}
        stored, accept = self.locate_parent(lineage), functools.partial(self._accept, parent=parent)
        items = self._peers.from_leader("read the items", lambda: accepted_items(stored, accept))
        scratch = self._run_dir / CHECKPOINTS_FOLDER
        state = state_of_branch(stored, setup.config, setup.mesh, setup.catalog, self._peers, scratch)
        how = "Beginning a new stage" if parent.get("new_stage") else "Branching"
        self._say("%s from step %d, verified (%s).", how, stored.step, stored.location)
        self._events.write("branched", step=stored.step, parent=stored.location)
        progress = replace(self._loop_state(stored, items, state), trusted=stored.step)
        # A stage's loss may rightly be at another level, which must not be taken for a spike.
        return replace(progress, health=Health()) if parent.get("new_stage") else progress

    def _from_zero(self, checkpointer: Checkpointer, is_asked: bool) -> LoopState:
        setup, schedule = self._setup, self._setup.schedule

        def look() -> tuple[dict[str, Any], Sent | None, dict[str, Any] | None]:
            nonlocal schedule  # Only the leader's recipe is saved, so it is not sent.
            schedule = with_corpus_checked(
                schedule, setup.catalog, None, 0, accept_changes=self._accept_changes or not is_asked
            )
            beginning, stored = self._choose_beginning(checkpointer.lineage, is_asked)
            if stored is None:
                return asdict(beginning), None, None
            warn_of_initial_weights(stored, schedule)
            log.info("The initial weights are from %s.", stored.location)
            return asdict(beginning), _sent(stored), {"max_length": context_length(stored), **inherited_tokens(stored)}

        fields, sent, context = self._peers.from_leader("look at the beginning", look)
        beginning, weights = Beginning(**fields), _received(sent) if sent else None
        scratch = self._run_dir / CHECKPOINTS_FOLDER
        config = beginning.applied_to(setup.config)
        state = state_at_zero(config, setup.mesh, weights, setup.catalog, self._peers, scratch)
        self._keep(beginning, checkpointer.lineage)
        progress = LoopState(schedule, state, 0, state_after(0), beginning=beginning, context=context)
        return _with_skips(progress, checkpointer, 0)

    def _choose_beginning(self, lineage: Lineage, is_asked: bool) -> tuple[Beginning, StoredStep | None]:
        config, recorded = self._setup.config, self._beginning or Beginning.read(self._run_dir, lineage.run_id)
        if recorded and not is_asked:
            config = recorded.applied_to(config)
            Place(recorded.init_from or "/").require(self._run_dir, "name it as model.init_from")
        beginning, stored = choose_beginning(config, recorded, self._accept_changes and is_asked)
        if stored is not None:
            check_same_tokenizer(stored, self._setup.catalog, self._accept_changes or not is_asked)
            rows = new_rows(stored, config.model, self._setup.catalog)
            held = as_stored({"params": self._target.params}, stored, config.model, rows)
            check_initial_weights(stored, held, config)
            check_rope_length(stored, config.model)
        return beginning, stored

    def _keep(self, beginning: Beginning | None, lineage: Lineage) -> None:
        self._beginning = beginning
        if beginning and self._peers.is_leader:
            beginning.write(self._run_dir, lineage.run_id)

    def _say(self, message: str, *arguments: object) -> None:
        if self._peers.is_leader:
            log.info(message, *arguments)


def _sent(stored: StoredStep) -> Sent:
    return stored.location, dict(stored.folder.options), stored.to_json()


def _received(sent: Sent) -> StoredStep:
    location, options, fields = sent
    return StoredStep.from_json(Folder(location, options), fields)


def _with_skips(progress: LoopState, checkpointer: Checkpointer, generation: int) -> LoopState:
    recipe = progress.schedule.recipe
    for rewind in checkpointer.lineage.skips_since(generation):
        recipe = recipe.skipping(rewind.step, rewind.skip)
    schedule = TrainingSchedule(progress.schedule.config, recipe)
    schedule.check()  # Skipped rows count towards max_epochs.
    return replace(progress, schedule=schedule)
