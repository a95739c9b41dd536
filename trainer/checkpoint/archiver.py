"""Copies verified steps to the archive in the background. An archive that is down delays only the copies."""

import contextlib
import functools
import logging
import math
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from longstride.data.base.errors import FaultError
from longstride.data.base.storage import Folder
from longstride.data.base.units import Span, format_seconds
from longstride.trainer.checkpoint.format.files import copy_step
from longstride.trainer.checkpoint.format.records import DamageError
from longstride.trainer.checkpoint.format.stored import PIN_FILE, SEAL_FILE, StoredStep, read_step
from longstride.trainer.checkpoint.policy.cadence import crosses
from longstride.trainer.checkpoint.registry import CheckpointRegistry
from longstride.trainer.checkpoint.tiers import Archive, set_pinned
from longstride.trainer.distributed.peers import Peers
from longstride.trainer.metrics.events import Events

log = logging.getLogger(__name__)
# Steps that wait for the archive cannot be pruned, so their number is bounded: the oldest is skipped.
# Milestones stay in the run folder anyway, so they all wait.
MAX_WAITING = 16
MAX_WAITING_WHILE_DOWN = 3
_LONGEST_PAUSE = 60.0


class Archiver:
    """Rank 0 keeps the queue of steps and announces each copy. Every rank copies its part of the files."""

    def __init__(
        self, archive: Archive, registry: CheckpointRegistry | None, peers: Peers, events: Events, every: Span | str
    ) -> None:
        self._archive, self._registry, self._peers, self._events = archive, registry, peers, events
        self._waiting: list[StoredStep] = []
        self._thread = ThreadPoolExecutor(1, "checkpoint-archive")
        self._working: Future[None] | None = None
        self._failures, self._last_error = 0, ""
        self._last_copied: StoredStep | None = None
        self._give_up_at = math.inf
        self._hurry = threading.Event()
        self._cancelled = self._has_sealed = False
        self._every, self._position, self._archived_at = every, (0, 0), time.time()

    @property
    def held(self) -> set[int]:
        """The steps that are being copied or wait for it, and so must not be pruned. Only rank 0 knows them."""
        return {stored.step for stored in list(self._waiting)}

    def is_due(self, position: tuple[int, int]) -> bool:
        """Whether to archive a save at this (step, tokens). It is due too if the clock has been set back."""
        if isinstance(self._every, Span) and self._every.unit == "seconds":
            return not 0 <= time.time() - self._archived_at < self._every.seconds
        return crosses(self._every, self._position, position)

    def resume(self, position: tuple[int, int]) -> None:
        """Queues the steps that an earlier job meant to archive, if they are newer than all that the archive has."""
        self._position, owed = position, []
        if (registry := self._registry) is not None:
            newest = registry.newest_verified(self._archive)
            unarchived = range(newest.step + 1 if newest else 0, position[0] + 1)
            steps = reversed(list(registry.store.steps(registry.lineage, unarchived)))
            owed = [s.stored for s in steps if s.stored and s.stored.seal and s.stored.for_archive]
            last = owed[-1] if owed else newest and newest.stored
            self._archived_at = last.seal.sealed_at if last and last.seal else registry.lineage.created
        self.add(*owed)

    def after_seal(self, stored: StoredStep, position: tuple[int, int]) -> None:
        """The archive gets the new lineage after every seal, whether or not it gets the step."""
        self._position, self._has_sealed = position, True
        if stored.for_archive:
            self._archived_at = time.time()
        self.add(*[stored] * stored.for_archive)

    def add(self, *steps: StoredStep) -> None:
        """Every process calls this, `resume` and `after_seal` at the same points; only the leader's steps count."""
        if self._registry is not None:
            self._waiting += [stored for stored in steps if stored not in self._waiting]
        self._working = self._thread.submit(self._work)

    def finish(self, patience: float, last: StoredStep | None) -> None:
        """Wait for all copies. Raise if `last` has not reached an archive that kept failing for `patience` seconds."""
        self._give_up_at = time.monotonic() + patience
        self._hurry.set()
        if self._working is not None:
            self._working.result()

        def judge() -> None:
            if last is not None and last != self._last_copied:
                raise FaultError(
                    f"Step {last.step} is safe in the run folder, but has not reached the archive "
                    f"{self._archive.root}: {self._last_error}\nThe same command finishes the copy."
                )

        self._peers.from_leader("finish archiving", judge)

    def cancel(self) -> None:
        """Start no further copy. The next start takes up what is left."""
        self._cancelled = True
        self._hurry.set()
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _work(self) -> None:
        while job := self._peers.from_leader("choose a step to archive", self._next):
            stored, started = StoredStep.from_json(Folder(job["location"]), job["step"]), time.monotonic()
            try:
                is_there = self._peers.from_leader("prepare the archive", functools.partial(self._is_there, stored))
                if not is_there:
                    copy_step(stored, self._archive.folder_for(stored), self._peers)
            except Exception as error:
                self._failed(stored, error)
            else:
                self._succeeded(stored, None if is_there else time.monotonic() - started)

    def _next(self) -> dict[str, Any] | None:
        assert self._registry is not None
        # Other threads only append to the queue, so taking from its front needs no lock.
        while self._waiting and not self._registry.lineage.holds(self._waiting[0].generation, self._waiting[0].step):
            self._waiting.pop(0)
        if not self._waiting:
            with contextlib.suppress(Exception):  # It is tried again, and reported, before the next copy.
                if self._has_sealed:
                    self._registry.publish(self._archive)
            return None
        if self._failures:
            self._hurry.wait(min(2.0 ** min(self._failures - 1, 10), _LONGEST_PAUSE))
            self._hurry.clear()
        if self._cancelled or (self._failures and time.monotonic() > self._give_up_at):
            return None
        prunable = [stored for stored in self._waiting if not stored.milestone]
        for stored in prunable[: -(MAX_WAITING_WHILE_DOWN if self._failures else MAX_WAITING)]:
            self._waiting.remove(stored)
            log.warning("The archive has fallen behind, so step %d is skipped for newer ones.", stored.step)
            self._events.write("archive_skipped", step=stored.step)
        return {"location": self._waiting[0].location, "step": self._waiting[0].to_json()}

    def _is_there(self, stored: StoredStep) -> bool:
        assert self._registry is not None
        self._registry.publish(self._archive)
        target = self._archive.folder_for(stored)
        if target.has(SEAL_FILE):
            with contextlib.suppress(DamageError):
                if (there := read_step(target).seal) and stored.seal and there.files_hash == stored.seal.files_hash:
                    return True
            self._archive.set_damaged_aside(target)
        return False

    def _succeeded(self, stored: StoredStep, seconds: float | None) -> None:
        if self._registry is None:
            return
        self._failures = 0
        if seconds is not None:
            self._events.write("archived", step=stored.step, seconds=seconds)
            log.info("Step %d is archived and checked (%s).", stored.step, format_seconds(seconds))
        self._last_copied = self._waiting.pop(0)
        try:
            if stored.folder.has(PIN_FILE):
                set_pinned(self._archive.folder_for(stored), True)
            self._registry.prune(self._archive)
            self._registry.prune_abandoned(self._archive, stored)
        except Exception as error:
            log.warning("Old steps could not be removed from the archive: %s", error)

    def _failed(self, stored: StoredStep, error: Exception) -> None:
        if self._registry is None:
            return
        self._last_error = f"{type(error).__name__}: {error}"
        self._events.write("archive_failed", step=stored.step, cause=self._last_error)
        if isinstance(error, DamageError):
            log.warning("Step %d cannot be archived, as it is damaged: %s", stored.step, error)
            self._waiting.pop(0)
        else:
            log.warning("Step %d could not be archived, and will be tried again: %s", stored.step, self._last_error)
            self._failures += 1
