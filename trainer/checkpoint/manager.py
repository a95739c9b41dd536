"""Verified checkpoints for a training loop: asynchronous saves, retention, the archive, resuming and going back."""

import contextlib
import functools
import logging
import math
import re
import threading
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

import jax

from longstride.data.base.errors import CheckFailedError, FaultError, InputError, LongstrideError
from longstride.data.base.units import format_bytes, format_seconds
from longstride.trainer.checkpoint import tiers
from longstride.trainer.checkpoint.archiver import Archiver
from longstride.trainer.checkpoint.format.device_fingerprints import UNFIT
from longstride.trainer.checkpoint.format.lineage import FALL_BACK, Lineage, Rewind
from longstride.trainer.checkpoint.format.stored import MILESTONE_ITEM, StoredStep
from longstride.trainer.checkpoint.registry import CheckpointRegistry, Origin
from longstride.trainer.checkpoint.save import Save, SaveThread
from longstride.trainer.checkpoint.search import Accept, Restored, Search
from longstride.trainer.checkpoint.tiers import ANY_STEP, SET_ASIDE_FOLDER, Archive, LocalTier, WorkingStore
from longstride.trainer.checkpoint.tiers.base import is_multiple
from longstride.trainer.checkpoint.tiers.local.copies import LocalCopies, unreachable_step
from longstride.trainer.checkpoint.tiers.local.folder import refuse_a_strangers
from longstride.trainer.config.checkpoint import CheckpointConfig
from longstride.trainer.distributed.peers import Peers
from longstride.trainer.metrics.events import Events

log = logging.getLogger(__name__)
T = TypeVar("T")
# How long background work waits for a slow process. A dead or stuck one is the watchdog's to notice.
_BACKGROUND_TIMEOUT = 24 * 3600.0
_NO_ROOM = re.compile("No space left on device|Disk quota exceeded")


class NoGoodStepError(CheckFailedError):
    """The run has trained, and cannot be resumed from where it was."""


class Checkpointer(SaveThread):
    """Saves verified checkpoints of any pytree of JAX arrays, plus JSON items, in `folder/checkpoints/<step>`.

    Use it in a `with` block. Leaving the block normally waits for the last save and its archive copy, and raises if
    either failed. With several processes, pass `peers`, and make the same calls in the same order on each process's
    training thread. `parent` and `has_trained` are for Longstride's own loop.
    """

    def __init__(
        self,
        folder: str | Path,
        config: CheckpointConfig | None = None,
        peers: Peers | None = None,
        *,
        parent: dict[str, Any] | None = None,
        has_trained: bool = False,
    ) -> None:
        run_dir = Path(folder).absolute()
        self._config, self._peers = config or CheckpointConfig(), (peers or Peers()).channel(folder=run_dir)
        if self._peers.size != jax.process_count():
            raise InputError("In a job of several processes, give the Checkpointer peers=Peers.of_this_job().")
        super().__init__("checkpoint-save", self._peers)
        self._store, self._tiers = WorkingStore(run_dir, self._config), tiers.open_tiers(run_dir, self._config)
        self._events = Events(run_dir if self._peers.is_leader else None)
        self._registry: CheckpointRegistry | None = None
        if (template := self._config.local.dir) is not None:
            self._peers.together("look at the local folder", lambda: refuse_a_strangers(template, run_dir))

        def open_folder() -> str:
            self._registry = CheckpointRegistry(run_dir, self._config, self._tiers, Origin(parent, has_trained))
            return self._registry.start

        self._job, self._saves = self._peers.from_leader("open the run folder", open_folder), 0
        self.lineage = self._agreed_lineage()
        self._background = self._peers.channel(_BACKGROUND_TIMEOUT)
        self._archiver: Archiver | None = None
        if archive := next((tier for tier in self._tiers if isinstance(tier, Archive)), None):
            channel = self._peers.channel(_BACKGROUND_TIMEOUT)
            self._archiver = Archiver(archive, self._registry, channel, self._events, self._config.archive.every)
        self.local: LocalCopies | None = None
        """Saves to the local tier, if `checkpoint.local.dir` is set."""
        if self._config.local.dir is not None:
            channel = self._peers.channel(_BACKGROUND_TIMEOUT)
            self.local = LocalCopies(
                run_dir, self._config.local, self._job, self._peers, channel, lambda s: self._leader().note_local(s)
            )
        self.newest: StoredStep | None = None
        """The newest step in the run folder that this job has sealed or gone on from."""

    def restore_latest(self, target: T, accept: Accept = lambda stored, items: None) -> Restored[T] | None:
        """Restores the newest step that verifies, sharded like `target`. Call it before the first save.

        The result has `.step`, `.tree` and `.items`. It is None only if no step was ever sealed.
        """
        search = Search(self._tiers, self._registry, self._peers, self._events, target, accept, self.local)
        restored = search.newest(ANY_STEP)
        step = restored.step if restored else 0
        if restored is None or self._config.every == "never":  # A fall-back could then lose any number of steps.
            look = functools.partial(unreachable_step, self._store.root.path, self.lineage, step, self.local, target)
            if problem := self._peers.from_leader("look for local steps", look):
                raise NoGoodStepError(f"{problem}\nStart the job as it was, or give that step up with --rewind {step}.")
        if restored is None and (self.lineage.ever_sealed or self.newest):
            raise NoGoodStepError(
                "This run has had checkpoints, or shows signs of training, but no good one is left in "
                f"{self._store.checkpoints} or in an archive. Damaged ones are in {SET_ASIDE_FOLDER}/."
                "\nLongstride does not start such a run from zero. Put a step back, choose another run.dir, or pass "
                "--rewind 0."
            )
        fell_back = self._peers.from_leader("note the resume", lambda: self._leader().resume_at(step))
        self._go_on_from(restored, fell_back)
        return restored

    def go_back(
        self, steps: range, target: T, accept: Accept, reason: str, skip_to: int = 0, *, request: str = ""
    ) -> Restored[T] | None:
        """Restore the newest good step among `steps`, and abandon all after it. None means step 0, the very start.

        With `skip_to`, the lineage records that the data up to that step is skipped.
        """
        self.join()
        search = Search(self._tiers, self._registry, self._peers, self._events, target, accept, self.local)
        restored = search.newest(steps)
        if restored is None and (0 not in steps or search.damaged):
            which = f"of step {steps.start}" if len(steps) == 1 else f"from before step {steps.stop}"
            listing = f"longstride checkpoint list {self._store.root}"
            raise InputError(f"There is no good checkpoint {which} to go back to. See: {listing}")
        step = restored.step if restored else 0
        rewind = Rewind(step, reason, self.lineage.data_between(step, skip_to) if skip_to else 0, request=request)
        self._peers.from_leader("start a generation", lambda: self._leader().go_back(rewind))
        self._go_on_from(restored, went_back=True)
        return restored

    def save(
        self,
        step: int,
        tree: Any,
        items: Mapping[str, Any] | None = None,
        *,
        prune: bool = True,
        sound: Collection[int] = (),
    ) -> None:
        """Starts to save a pytree of arrays and some JSON items, and returns once the arrays may be changed or donated.

        Arrays may have elements of up to 32 bits. Save a typed random key as `jax.random.key_data(key)`. Only rank 0's
        items are stored. One save runs at a time, so this first waits for the previous one. If that failed to write,
        the failure was logged and this save goes ahead. If it found non-finite values or replicas that differ, this
        call raises. `sound` lists steps known to be good. For each, the newest checkpoint at or before it is kept.
        """
        asked = time.monotonic()
        self.join()
        self.raise_if_unfit()
        if self.newest is not None and step <= self.newest.step:
            raise InputError(f"Step {step} cannot be saved after step {self.newest.step}.")
        if self.newest is None and self.lineage.ever_sealed and not (self.local and self.local.has_a_step):
            raise InputError(f"{self._store.root} has checkpoints. Restore the latest before saving another.")
        stalled, self._saves = time.monotonic() - asked, self._saves + 1
        scratch = self._store.scratch("writing", f"{step}-{self._job}-{self._saves}")
        if self._registry is None:
            save = Save(step, tree, {}, self.lineage, scratch)
        else:
            self._make_room(sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(tree)))
            save = Save(step, tree, items or {}, self._registry.lineage_of_save(step), scratch)
        if stalled > 0.05 and self._peers.is_leader:
            log.warning("Training waited %s at step %d for the save before.", format_seconds(stalled), step)
        self._events.write("save", step=step, blocked_seconds=time.monotonic() - asked, stalled_seconds=stalled)
        milestone = MILESTONE_ITEM in (items or {}) or is_multiple(step, self._config.keep_every)
        position = (step, _tokens(items or {}))
        self._in_background(functools.partial(self._finish, save, position, milestone, prune, sound))

    @property
    def state_is_unfit(self) -> bool:
        """A save found drifted replicas or non-finite values: training on would be wasted."""
        return isinstance(self.failure, UNFIT) or (self.local is not None and isinstance(self.local.failure, UNFIT))

    def raise_if_unfit(self) -> None:
        super().raise_if_unfit()
        if self.local is not None:
            self.local.raise_if_unfit()

    def join(self) -> None:
        super().join()
        if self.local is not None:
            self.local.join()

    def wait(self) -> None:
        """Waits until the last save is sealed, and raises if it failed."""
        self.join()
        self.raise_if_unfit()
        if self.failure is not None:
            raise FaultError(f"The last checkpoint could not be saved: {_describe(self.failure)}") from self.failure

    def archive_newest(self) -> None:
        """Make sure that the archive has the newest step, whatever its cadence says, and wait for all copies."""
        self.join()
        if self._archiver is not None:
            self._archiver.add(*filter(None, [self.newest]))
            self._archiver.finish(self._config.archive.patience, self.newest)
            self._peers.from_leader("prune", self._prune)

    def close(self) -> None:
        """Releases the run folder. Unfinished work is left for the next start, as after a crash."""
        if self._archiver is not None:
            self._archiver.cancel()
        super().close()
        if self.local is not None:
            self.local.close()
        if self._registry is not None:
            self._registry.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                self.wait()
                self.archive_newest()
        finally:
            self.close()

    def _finish(
        self, save: Save, position: tuple[int, int], milestone: bool, prune: bool, sound: Collection[int]
    ) -> None:
        """The background half of a save."""
        overdue = threading.Timer(self._config.deadline, self._warn_overdue, [save.step])
        overdue.daemon = True
        overdue.start()
        try:
            for_archive = self._archiver is not None and self._archiver.is_due(position)  # The leader's answer counts.
            stored = save.finish(self._store.checkpoints / save.step, self._background, for_archive, milestone)
            self._background.from_leader("note the seal", lambda: self._note_sealed(save, stored))
        except Exception as error:
            self.failure = error
            if self._peers.is_leader:
                log.warning("Step %d was not saved, and no checkpoint was deleted: %s", save.step, _describe(error))
                self._events.write("save_failed", step=save.step, cause=_describe(error))
                self._make_room(math.inf if _NO_ROOM.search(str(error)) else 0)
            return
        finally:
            overdue.cancel()
            self.last_save_seconds = time.monotonic() - save.started
        self.newest, self.failure = stored, None
        if self._registry is not None:
            self._registry.sound, self._registry.may_prune = sound, prune
        if self._archiver is not None:
            self._archiver.after_seal(stored, position)
        if self._registry is not None:
            self._prune()

    def _note_sealed(self, save: Save, stored: StoredStep) -> None:
        assert stored.seal is not None and save.written is not None
        self._leader().note_sealed(save.step)
        seconds, size = time.monotonic() - save.started, stored.seal.bytes
        log.info(
            "Step %d is saved, read back and sealed (%s in %s).", save.step, format_bytes(size), format_seconds(seconds)
        )
        self._events.write(
            "sealed", step=save.step, seconds=seconds, written_seconds=save.written - save.started, bytes=size
        )

    def _warn_overdue(self, step: int) -> None:
        if self._peers.is_leader:
            deadline = format_seconds(self._config.deadline)
            log.warning("Step %d is still not sealed after %s (checkpoint.deadline).", step, deadline)
            self._events.write("save_overdue", step=step, seconds=self._config.deadline)

    def _prune(self) -> None:
        for tier in (tier for tier in self._tiers if not tier.is_slow):
            try:
                self._leader().publish(tier)
                self._leader().prune(tier, self._archiver.held if self._archiver else ())
            except Exception as error:  # Each store has its own exceptions.
                log.warning("Old checkpoints could not be removed from the %s: %s", tier.title, error)

    def _make_room(self, size: float) -> None:
        try:
            self._store.make_room(size)
        except OSError as error:
            log.warning("What was set aside could not be removed: %s", error)

    def _go_on_from(self, restored: Restored[Any] | None, went_back: bool) -> None:
        self.lineage = self._agreed_lineage()
        self.newest, self.failure = restored.stored if restored else None, None
        if went_back:
            last, generation = self.lineage.rewinds[-1], self.lineage.generation
            self._events.write("rewound", step=last.step, generation=generation, reason=last.reason, skip=last.skip)
            if last.reason == FALL_BACK and self._peers.is_leader:
                log.warning(
                    "The run had gone further, so it falls back to step %d, as generation %d.", last.step, generation
                )
        position = (restored.step, _tokens(restored.items)) if restored else (0, 0)
        if self.local is not None:
            self.local.go_on_from(position[0])
        if restored and restored.tier == LocalTier.name:
            self.newest, position = self._newest_sealed(restored.step)
        if self._archiver is not None:
            self._archiver.resume(position)

    def _newest_sealed(self, step: int) -> tuple[StoredStep | None, tuple[int, int]]:
        """The newest sealed step up to a local one, and the (step, tokens) from which the archive's cadence counts."""
        found = self._peers.from_leader(
            "find a seal", lambda: (s := self._leader().newest_sealed(step)) and s.to_json()
        )
        if not found:
            return None, (0, 0)
        stored, tokens = StoredStep.from_json(self._store.checkpoints / found["step"], found), 0
        with contextlib.suppress(LongstrideError, OSError):  # At worst, one more step is archived.
            tokens = _tokens({"progress": stored.item("progress")}) if self._peers.is_leader else 0
        return stored, (stored.step, tokens)

    def _agreed_lineage(self) -> Lineage:
        return Lineage.from_json(self._peers.from_leader("share the lineage", lambda: self._leader().lineage.to_json()))

    def _leader(self) -> CheckpointRegistry:
        assert self._registry is not None
        return self._registry


def _tokens(items: Mapping[str, Any]) -> int:
    progress = items.get("progress")
    return int(progress.get("tokens", 0)) if isinstance(progress, dict) else 0


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, LongstrideError) else f"{type(error).__name__}: {error}"
