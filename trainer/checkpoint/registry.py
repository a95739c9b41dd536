"""Rank 0's side of checkpointing: it locks the run folder, keeps the lineage in every tier, and alone moves or
deletes steps. The rules are in `lineage.py`. Imports no JAX.

A change to the lineage is recorded in the run folder first, so no other tier is ever ahead of the folder that owns it.
"""

import errno
import logging
import math
import threading
import uuid
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from longstride.data.base.errors import FaultError, InputError
from longstride.data.base.storage import Folder
from longstride.trainer.checkpoint.format.lineage import Lineage, Rewind, check_owner, check_parent, reconcile
from longstride.trainer.checkpoint.format.stored import SEAL_FILE, StoredStep
from longstride.trainer.checkpoint.policy.retention import resume_order, steps_to_go_back_to, steps_to_prune
from longstride.trainer.checkpoint.tiers import Archive, Listed, Tier, WorkingStore, read_lineage
from longstride.trainer.checkpoint.tiers.base import was_milestone
from longstride.trainer.checkpoint.tiers.outages import Outages
from longstride.trainer.checkpoint.tiers.working import InRunFolder
from longstride.trainer.config.checkpoint import CheckpointConfig
from longstride.trainer.config.foreign import Place

log = logging.getLogger(__name__)
_FULL = (errno.ENOSPC, errno.EDQUOT)
_ORIGINAL_DEADLINE = 10.0


class Origin(NamedTuple):
    """What the caller knows of the run's past."""

    parent: dict[str, Any] | None
    """The checkpoint that the run is to branch from."""
    has_trained: bool
    """Whether the run folder shows that steps were taken. This matters only if its lineage is lost."""


class CheckpointRegistry:
    def __init__(self, run_dir: Path, config: CheckpointConfig, tiers: list[Tier], origin: Origin):
        self.store, self.tiers = WorkingStore(run_dir, config), tiers
        self.start = uuid.uuid4().hex[:8]
        """Names this start of a job."""
        self.may_prune = False
        self.sound: Collection[int] = ()
        """The last save's `prune` and `sound` arguments."""
        self._others = [tier for tier in tiers if not isinstance(tier, InRunFolder)]
        """The tiers that have their own copy of the lineage, and that may be out of reach."""
        self._outages = Outages()
        self._recording, self._publishing = threading.Lock(), threading.Lock()
        self._published: dict[Tier, Lineage] = {}
        try:
            self._claim = self.store.claim()
        except OSError as error:
            kind = FaultError if error.errno in _FULL else InputError
            raise kind(f"run.dir: {run_dir} cannot be written: {error.strerror}.") from error
        try:
            self._open(config, *origin)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._claim.close()

    def choose(self, among: range, tried: Collection[str]) -> Listed | None:
        """The step to restore next. Other tiers are waited for only if the run folder has none to offer."""

        def newest(tier: Tier) -> Listed | None:
            steps = tier.steps(self.lineage, among)
            return next((s for s in steps if s.folder.location not in tried and resume_order([s])), None)

        own = {tier: newest(tier) for tier in self.tiers if tier not in self._others}
        needed = self.lineage.ever_sealed and not any(own.values())
        offers = [own[tier] if tier in own else self._outages.consult(tier, newest, needed) for tier in self.tiers]
        return next(iter(resume_order(filter(None, offers))), None)

    def newest_verified(self, tier: Tier) -> Listed | None:
        """The tier's newest verified step, or None if it has none or is out of reach."""
        return self._outages.consult(tier, lambda _: next((s for s in tier.steps(self.lineage) if s.verified), None))

    def lineage_of_save(self, step: int) -> Lineage:
        """The lineage to store in a new step: as it will be once that step is sealed."""
        return self.lineage.changed_by(self.start, head=step)

    def note_sealed(self, step: int) -> None:
        """Always counts a change, as `lineage_of_save` did, even if a local save has already moved the head."""
        self._record(lambda lineage: replace(lineage, head=max(lineage.head, step), ever_sealed=True), always=True)

    def note_local(self, step: int) -> Lineage:
        """Returns the lineage to store in the local step."""
        self._record(lambda lineage: replace(lineage, head=max(lineage.head, step)))
        return self.lineage

    def newest_sealed(self, step: int) -> StoredStep | None:
        """The run folder's newest sealed step up to a local one. Unsealed steps between the two are set aside."""
        for listed in self.store.steps(self.lineage, range(step + 1)):
            if listed.verified:
                return listed.stored
            log.info(
                "Step %d has no seal, and is now in %s", listed.step, self.store.set_aside(listed.folder, "abandoned")
            )
        return None

    def resume_at(self, step: int) -> bool:
        """Records a resume, and returns whether it is a fall-back. Other tiers are told before their next step."""
        generation = self.lineage.generation
        self._record(lambda lineage: lineage.resumed_at(step))
        return self.lineage.generation > generation

    def go_back(self, rewind: Rewind) -> None:
        """Starts a generation in every tier. Otherwise, losing the run folder would bring abandoned steps back."""
        for tier in self._others:
            self._outages.ask(tier, self.publish, needed=True)  # Fail before any change if a tier is down.
        self._record(lambda lineage: lineage.rewound(rewind))
        for tier in self._others:
            self._outages.ask(tier, self.publish, needed=True)
        self._set_abandoned_aside()

    def publish(self, tier: Tier) -> None:
        """Give another tier the current lineage. Raise if another folder has taken the run over there."""
        if tier not in self._others:
            return
        with self._publishing:
            lineage, theirs = self.lineage, tier.read_lineage(self.lineage.run_id)
            check_owner(lineage, theirs, tier.root)
            if not lineage == theirs == self._published.get(tier):
                tier.write_lineage(lineage)
                self._published[tier] = lineage

    def set_damaged_aside(self, folder: Folder, tier: Tier) -> str:
        if tier not in self._others:
            return tier.set_damaged_aside(folder)
        return self._outages.ask(tier, lambda _: tier.set_damaged_aside(folder), needed=False) or ""

    def prune(self, tier: Tier, held: Collection[int] = ()) -> None:
        """Deletes the tier's old steps. A pin in the run folder protects the step's other copies too."""
        if not self.may_prune or tier.keep is None:
            return
        steps = {listed.step: listed for listed in tier.steps(self.lineage) if listed.verified}
        pinnable = [*steps.values(), *(self.store.steps(self.lineage) if tier in self._others else ())]
        held = {*held, *(listed.step for listed in pinnable if listed.pinned)}
        held |= steps_to_go_back_to(steps, self.sound)
        for step in steps_to_prune(steps, keep=tier.keep, keep_every=tier.keep_every, held=held):
            _retire_unless_kept(tier, steps[step])

    def prune_abandoned(self, archive: Archive, copied: StoredStep) -> None:
        """Deletes abandoned steps once the archive has one of the current generation, if `archive.keep` is set."""
        lineage = self.lineage
        if self.may_prune and archive.keep is not None and copied.generation == lineage.generation:
            for listed in archive.abandoned(lineage):
                _retire_unless_kept(archive, listed)

    def _open(self, config: CheckpointConfig, parent: dict[str, Any] | None, has_trained: bool) -> None:
        run, settings, recorded = self.store.root, config.archive, self.store.recorded_lineages()
        found = self._find_lineage(is_recorded=any(recorded))
        if found is not None and parent is not None:
            check_parent(found, parent, run)
        where = None if settings.path is None else {"path": settings.path, "options": settings.options}
        if settings.path is not None:
            Place(settings.path, settings.options, run.location).trust()
        progressed = not any(recorded) and (has_trained or self.store.shows_progress())
        self.lineage = found or Lineage(parent=parent, ever_sealed=progressed, run_dir=run.location, archive=where)
        if found is None and progressed:
            return  # A new run id would disown the steps that may yet be put back.
        if found is not None and any(copy != found for copy in recorded):
            self._write(found)
        for tier in self._others:
            if tier not in self._outages.has_served:  # Try a new tier before the lineage names it.
                self._outages.consult(tier, self.publish)
        if found is None:
            self._write(self.lineage)
        sealed = [listed.step for listed in self.store.steps(self.lineage) if listed.folder.has(SEAL_FILE)]
        head, ever_sealed = max([self.lineage.head, *sealed]), self.lineage.ever_sealed or progressed or bool(sealed)
        self._record(lambda was: replace(was, run_dir=run.location, archive=where, head=head, ever_sealed=ever_sealed))
        for tier in self._others:
            self._outages.consult(tier, self.publish)
        self._outages.has_served |= self._outages.answered
        self._set_abandoned_aside()
        for folder in self.store.strangers():
            log.warning("%s is not a checkpoint that Longstride wrote. It is left alone.", folder)

    def _find_lineage(self, is_recorded: bool) -> Lineage | None:
        """Asks the other tiers too, and waits for them if the run folder has no lineage of its own."""
        run, lineage = self.store.root, self.store.read_lineage()
        for tier in self._others:
            if lineage is not None:
                lineage = self._reconcile(lineage, tier, needed=not is_recorded)
            elif lineage := self._outages.ask(tier, lambda tier: tier.find_run(run.location), needed=True):
                log.warning("%s holds no run, but the %s has one from there. Recovering it.", run, tier.title)
        return lineage

    def _reconcile(self, ours: Lineage, tier: Tier, needed: bool) -> Lineage:
        has_served = ours.archive is not None and ours.archive["path"] == tier.root.location
        if has_served:
            self._outages.has_served.add(tier)
            _refuse_a_copy(self.store.root, ours)
        theirs = self._outages.ask(tier, lambda _: tier.read_lineage(ours.run_id), needed=needed)
        if theirs is None and has_served and tier in self._outages.answered:
            problem = f"The {tier.title} {tier.root} no longer knows this run. Is a mount missing?"
            if needed:
                raise FaultError(
                    f"{problem} The run folder has lost its lineage too, so the job cannot tell where this run stands. "
                    f"If the {tier.title} is gone for good, start once with another one, or with none."
                )
            log.warning("%s", problem)
        return reconcile(ours, theirs, self.store.root.location, tier.root)

    def _record(self, change: Callable[[Lineage], Lineage], always: bool = False) -> None:
        with self._recording:
            if (changed := change(self.lineage)) != self.lineage or always:
                self._write(changed := changed.changed_by(self.start))
                self.lineage = changed

    def _write(self, lineage: Lineage) -> None:
        try:
            self.store.write_lineage(lineage)
        except OSError as error:
            if error.errno not in _FULL or not self.store.make_room(math.inf):
                raise FaultError(f"The lineage cannot be written in {self.store.root}: {error}") from error
            self._write(lineage)

    def _set_abandoned_aside(self) -> None:
        for listed in reversed(self.store.all_steps()):
            if listed.belongs_to(self.lineage):
                continue
            if listed.stored is not None and listed.stored.lineage.run_id == self.lineage.run_id:
                moved = self.store.set_aside(listed.folder, "abandoned")
                log.info("Step %d is abandoned, and now in %s", listed.step, moved)
            else:
                log.warning("%s belongs to another run. It is left alone.", listed.folder)


def _retire_unless_kept(tier: Tier, listed: Listed) -> None:
    if listed.stored is not None and not listed.pinned and not was_milestone(listed.stored):
        tier.retire(listed.folder)


def _refuse_a_copy(run: Folder, lineage: Lineage) -> None:
    """Refuses a copy of a run folder, which would take over the original's place in the archive."""
    original = Folder(lineage.run_dir, deadline=_ORIGINAL_DEADLINE)
    try:
        theirs = None if original == run or not original.is_local else read_lineage(original)
        is_a_copy = theirs and theirs.run_id == lineage.run_id and not original.path.samefile(run.path)
    except OSError:
        return  # The run may have moved because that place has failed. `check_owner` still keeps two copies apart.
    if is_a_copy:
        raise InputError(
            f"{run} is a copy of {original}, and the two cannot share an archive. Give it another "
            "checkpoint.archive.path, remove the original, or branch with --from."
        )
