"""Finds the newest step that verifies on every process, in any tier, and sets damaged ones aside."""

import logging
import re
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from longstride.data.base import durable
from longstride.data.base.errors import FaultError
from longstride.data.base.retry import READ_PATIENCE, retrying
from longstride.data.base.storage import Folder
from longstride.trainer.checkpoint.format import files
from longstride.trainer.checkpoint.format.records import DamageError
from longstride.trainer.checkpoint.format.stored import FILES_FILE, FileTable, StoredStep
from longstride.trainer.checkpoint.registry import CheckpointRegistry
from longstride.trainer.checkpoint.restore import restore_tree
from longstride.trainer.checkpoint.tiers import LocalTier, Tier, WorkingStore
from longstride.trainer.checkpoint.tiers.local.copies import LOCAL_ITEM, LocalCopies
from longstride.trainer.distributed.peers import Peers
from longstride.trainer.metrics.events import Events

log = logging.getLogger(__name__)
T = TypeVar("T")
Accept = Callable[[StoredStep, dict[str, Any]], dict[str, Any] | None]
"""Checks a step's items on rank 0, which alone reads them, and may raise to refuse the step. All ranks then get the
items, or what this returns in their place."""
_PAUSES = (0.2, 1.0, 4.0)
_NOT_THE_STEPS_FAULT = re.compile(r"RESOURCE_EXHAUSTED|MemoryError|Input/output error|Stale file|Permission denied")
_IF_IT_LASTS = "The step is kept. If this lasts, go back to an earlier one with --rewind."


@dataclass(frozen=True)
class Restored(Generic[T]):
    step: int
    tree: T
    items: dict[str, Any]
    stored: StoredStep
    tier: str


class Search(Generic[T]):
    """Tries the checkpoints from the newest to the oldest. Every rank takes part in each try."""

    def __init__(
        self,
        tiers: list[Tier],
        registry: CheckpointRegistry | None,
        peers: Peers,
        events: Events,
        target: T,
        accept: Accept,
        local: LocalCopies | None = None,
    ) -> None:
        self._tiers, self._registry, self._peers, self._events = {t.name: t for t in tiers}, registry, peers, events
        self._store = next(tier for tier in tiers if isinstance(tier, WorkingStore))
        self._target, self._accept, self._local = target, accept, local
        self._tried: set[str] = set()
        self.damaged: list[str] = []

    def newest(self, steps: range) -> Restored[T] | None:
        while choice := self._peers.from_leader("choose a step to restore", lambda: self._choose(steps)):
            started, tier = time.monotonic(), self._tiers[choice["tier"]]
            restore = self._from_hosts if isinstance(tier, LocalTier) else self._from_storage
            if restored := restore(tier, choice):
                self._events.write(
                    "restored", step=restored.step, tier=restored.tier, seconds=time.monotonic() - started
                )
                return restored
        return None

    def _from_storage(self, tier: Tier, choice: dict[str, Any]) -> Restored[T] | None:
        blamed = replace(tier.root, location=choice["location"]), tier
        try:
            stored = _chosen(blamed[0], choice)
            stored = stored if tier is self._store else self._fetch(stored, tier)
            blamed = stored.folder, self._store
            return replace(self._restore(stored), tier=tier.name)
        except DamageError as error:
            self._set_aside(choice["step"], *blamed, str(error))
            return None

    def _from_hosts(self, tier: Tier, choice: dict[str, Any]) -> Restored[T] | None:
        assert self._local is not None
        folder = Folder(choice["location"])
        try:
            stored = _chosen(folder, choice)
            items = self._peers.from_leader("read the items", lambda: accepted_items(stored, self._accept))
            items.pop(LOCAL_ITEM, None)
            return Restored(stored.step, self._local.restore(stored, self._target), items, stored, tier.name)
        except DamageError as error:
            if self._peers.is_leader:
                instead = tier.set_damaged_aside(folder)
                log.warning("Local step %d cannot be restored. %s %s", choice["step"], error, instead)
            self._events.write("local_step_lost", step=choice["step"], cause=str(error))
            return None

    def _choose(self, steps: range) -> dict[str, Any] | None:
        assert self._registry is not None
        if (listed := self._registry.choose(steps, self._tried)) is None:
            return None
        if listed.tier != self._store.name:
            self._tried.add(listed.folder.location)  # In case it is damaged and cannot be set aside.
        about = {"step": listed.step, "tier": listed.tier, "location": listed.folder.location}
        return about | {"problem": listed.problem, "stored": listed.stored and listed.stored.to_json()}

    def _fetch(self, source: StoredStep, tier: Tier) -> StoredStep:
        """Copies a step into the run folder, since Orbax reads only from a file system."""
        label = self._peers.from_leader("name the copy", lambda: f"{source.step}-{uuid.uuid4().hex[:8]}")
        scratch, target = self._store.scratch("fetching", label), self._store.checkpoints / source.step
        if self._peers.is_leader:
            log.info("Fetching step %d from the %s: %s", source.step, tier.title, source.location)
        try:
            self._peers.from_leader("make room", lambda: self._store.make_room(source.seal.bytes if source.seal else 0))
            files.copy_step(source, scratch, self._peers)
            self._peers.from_leader("name the copy", lambda: durable.rename(scratch.path, target.path))
        except (DamageError, FaultError):
            raise
        except Exception as error:  # Each store has its own exceptions.
            raise FaultError(f"{source.location} could not be fetched: {type(error).__name__}: {error}") from error
        finally:
            if self._peers.is_leader and scratch.names():
                scratch.remove_all()
        return replace(source, folder=target)

    def _restore(self, stored: StoredStep) -> Restored[T]:
        """A failed restore counts as damage only if a file differs from its checksum in the seal. A step with no seal
        has no checksums, so it is given up after several tries, unless the error points to the host."""
        for pause in (*_PAUSES, None):
            try:
                return self._try(stored)
            except DamageError as error:
                try:
                    evidence = stored.seal and self._examine(stored)
                except OSError as failure:
                    raise FaultError(f"{stored.location} cannot be read: {failure}\n{_IF_IT_LASTS}") from failure
                if evidence:
                    raise DamageError(str(error) if str(error) == evidence else f"{error} {evidence}") from error
                if pause is None and stored.seal is None and not _NOT_THE_STEPS_FAULT.search(str(error)):
                    raise
                if pause is None:
                    raise FaultError(f"{error}\nNo file is found to be damaged. {_IF_IT_LASTS}") from error
                if self._peers.is_leader:
                    log.warning("Restoring step %d failed; trying again: %s", stored.step, error)
                time.sleep(pause)
        raise AssertionError("the last try returns or raises")

    def _try(self, stored: StoredStep) -> Restored[T]:
        items = self._peers.from_leader("read the items", lambda: accepted_items(stored, self._accept))
        if stored.seal is not None:
            return Restored(stored.step, restore_tree(stored, self._target, self._peers), items, stored, "working")

        # The job died between writing this step and sealing it. Restoring it from storage is the read-back.
        share: FileTable = {}
        written = self._peers.scatter("divide the files", lambda: files.divide_by_writer(stored, self._peers.size))
        self._peers.together("read the files back", lambda: share.update(_checksums(stored, self._peers, written)))
        tree = restore_tree(stored, self._target, self._peers)
        sealed = self._peers.decide("seal", lambda: share, lambda shares: self._seal(stored, shares))
        return Restored(stored.step, tree, items, StoredStep.from_json(stored.folder, sealed), "working")

    def _seal(self, stored: StoredStep, shares: list[FileTable]) -> dict[str, Any]:
        assert self._registry is not None
        sealed = files.seal(stored, shares)
        self._registry.note_sealed(stored.step)
        log.info("Step %d was written but not sealed when the job ended. It is now verified and sealed.", stored.step)
        self._events.write("sealed", step=stored.step, bytes=sealed.seal and sealed.seal.bytes, recovered=True)
        return sealed.to_json()

    def _examine(self, stored: StoredStep) -> str | None:
        """What is wrong with a sealed step's files. A second process must agree, as one host's view may be at fault."""
        peers = self._peers

        def first(ranks: list[dict[str, str]]) -> tuple[int, str] | None:
            return next(((rank, min(found)) for rank, found in enumerate(ranks) if found), None)

        try:
            share = files.own_files(stored, peers)
            suspicion = peers.decide("look for damage", lambda: files.find_damage(stored, share), first)
        except DamageError:
            suspicion = 0, FILES_FILE
        if suspicion is None:
            return None
        rank, name = suspicion
        witness = (rank + peers.size // 2) % peers.size
        seen: dict[str, str] = peers.decide(
            "confirm the damage",
            lambda: files.find_damage(stored, only=name) if peers.rank == witness else {},
            lambda ranks: ranks[witness],
        )
        return seen.get(name)

    def _set_aside(self, step: int, folder: Folder, tier: Tier, cause: str) -> None:
        def act() -> None:
            assert self._registry is not None
            done = self._registry.set_damaged_aside(folder, tier)
            log.warning("Step %d in the %s is damaged. %s %s", step, tier.title, cause, done)
            self._events.write("damaged", step=step, tier=tier.name, cause=cause)

        self.damaged.append(f"step {step} in the {tier.title}")
        self._peers.from_leader("set a damaged step aside", act)


def accepted_items(stored: StoredStep, accept: Accept) -> dict[str, Any]:
    def read() -> dict[str, Any]:
        return {name: stored.item(name) for name in stored.item_hashes}

    items = retrying(f"Reading {stored.location}", read, patience=READ_PATIENCE)
    return items if (instead := accept(stored, items)) is None else instead


def _chosen(folder: Folder, choice: dict[str, Any]) -> StoredStep:
    if choice["problem"]:
        raise DamageError(choice["problem"])
    return StoredStep.from_json(folder, choice["stored"])


def _checksums(stored: StoredStep, peers: Peers, written: list[str]) -> FileTable:
    try:
        return files.checksum_share(stored, peers, written)
    except FileNotFoundError as error:
        raise DamageError(f"{error.filename} is missing.") from error
