"""Saves a step to the local tier and restores it, on all of a job's hosts together."""

import functools
import logging
import os
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from longstride.data.base import durable
from longstride.data.base.units import format_seconds
from longstride.trainer.checkpoint.format import records
from longstride.trainer.checkpoint.format.device_fingerprints import (
    DeviceFingerprints,
    Findings,
    fit_to_save,
    named_arrays,
)
from longstride.trainer.checkpoint.format.lineage import Lineage
from longstride.trainer.checkpoint.format.records import DamageError
from longstride.trainer.checkpoint.format.stored import ArrayRecord, StoredStep
from longstride.trainer.checkpoint.restore import abstract, check_restored
from longstride.trainer.checkpoint.save import SaveThread
from longstride.trainer.checkpoint.tiers.local import transfer
from longstride.trainer.checkpoint.tiers.local.folder import HostFolder
from longstride.trainer.checkpoint.tiers.local.placement import Keepers, Transfer, choose_keepers, plan_transfers
from longstride.trainer.checkpoint.tiers.local.tier import LocalTier
from longstride.trainer.config.checkpoint import LocalConfig
from longstride.trainer.distributed.peers import Peers
from longstride.trainer.distributed.rank_info import host_name
from longstride.trainer.metrics.events import Events, read_events

log = logging.getLogger(__name__)
T = TypeVar("T")
LOCAL_ITEM = "local"
"""The item that names the save's folder on the hosts, and records the mesh and set-up that a restore needs."""


class LocalCopies(SaveThread):
    """Every process makes the same calls in the same order, on its training thread. A host holds two steps at most."""

    def __init__(
        self,
        run_dir: Path,
        config: LocalConfig,
        job: str,
        peers: Peers,
        background: Peers,
        note_saved: Callable[[int], Lineage],
    ) -> None:
        """`job` names this start of a job. The leader calls `note_saved` to record a step in the lineage."""
        assert config.dir is not None
        super().__init__("checkpoint-local", peers)
        self._job, self._peers, self._background, self._note_saved = job, peers, background, note_saved
        self._tier, self._events = LocalTier(run_dir), Events(run_dir if peers.is_leader else None)
        self._set_up = {"dir": config.dir, "processes": peers.size, "run folder": str(run_dir)}
        host = host_name(os.environ)
        self._hosts = peers.decide("name the hosts", lambda: host, _number_hosts)
        self._folder = HostFolder(config.dir, run_dir, host, self._hosts[: peers.rank].count(self._hosts[peers.rank]))
        self.copies = min(config.copies, len(set(self._hosts)))
        if self.copies < config.copies and peers.is_leader:
            log.warning("checkpoint.local.copies is %d, but the job has hosts for only %d.", config.copies, self.copies)
        self._keepers = functools.cache(self._choose_keepers)
        self._newest: tuple[int, str] | None = None
        """The step and the name of the newest save that this job has completed or restored."""
        self._saves, self._told_of_waiting = 0, False

    @property
    def has_a_step(self) -> bool:
        return self._newest is not None

    def save(self, step: int, tree: Any, items: Mapping[str, Any]) -> None:
        """Like `Checkpointer.save`, beside which it may run. The arrays must all be on one mesh."""
        asked = time.monotonic()
        self.join()
        self.raise_if_unfit()
        started, state, self._saves = time.monotonic(), named_arrays(tree), self._saves + 1
        if started - asked > 0.05 and self._peers.is_leader and not self._told_of_waiting:
            self._told_of_waiting, waited = True, format_seconds(started - asked)
            log.warning("Training waited %s for the last local save. If that lasts, save less often.", waited)
        fingerprints = DeviceFingerprints(state)
        pieces = transfer.cut(state, self._keepers(transfer.mesh_of(state)))
        name, shapes = f"{step}-{self._job}-{self._saves}", {key: abstract(array) for key, array in state.items()}
        blocked, size = time.monotonic() - asked, sum(array.nbytes for array in state.values())

        def describe(agreed: dict[str, str]) -> None:
            arrays = {key: ArrayRecord(like.shape, like.dtype.name, agreed[key]) for key, like in shapes.items()}
            about = {"save": name, "layout": transfer.layout_of(shapes), **self._set_up}
            self._describe(step, arrays, {**items, LOCAL_ITEM: about})
            times = {"blocked_seconds": blocked, "seconds": time.monotonic() - started}
            self._events.write("saved_locally", step=step, bytes=size, copies=self.copies, **times)

        def write() -> Findings:
            self._keep_only(self._newest)
            self._folder.write(name, pieces)
            return fingerprints.findings()

        def finish() -> None:
            try:
                self._background.decide(f"save step {step} locally", write, lambda ranks: describe(fit_to_save(ranks)))
                self._newest, self.failure = (step, name), None
            except Exception as error:
                self._failed(step, error)
            pieces.clear()
            self.last_save_seconds = time.monotonic() - started

        self._in_background(finish)

    def restore(self, stored: StoredStep, target: T) -> T:
        """Give each host the pieces that it lacks, and check the whole on the devices. Or raise DamageError."""
        wanted = {name: abstract(leaf) for name, leaf in named_arrays(target).items()}
        about = self._peers.from_leader("name the local save", lambda: stored.item(LOCAL_ITEM))
        mesh = transfer.mesh_of(wanted)
        if about["layout"] != transfer.layout_of(wanted):
            raise DamageError("It was saved on another mesh.")
        if not re.fullmatch(r"[\w-]+", about["save"]):
            raise DamageError("Its save has a name that no job gives.")
        pieces, problems = self._folder.read(about["save"])
        rounds = self._peers.decide(
            "find the local copies", lambda: (list(pieces), problems), lambda ranks: self._plan(stored, mesh, ranks)
        )
        received: dict[int, np.ndarray] = {}
        for transfers in rounds:
            received |= transfer.exchange(mesh, [Transfer(*t) for t in transfers], pieces, transfer.piece_bytes(wanted))
        restored = transfer.assemble(pieces | received, wanted)
        check_restored(stored, restored, self._peers)
        self._newest = stored.step, about["save"]
        if received:
            self._in_background(functools.partial(self._mend, about["save"], received))
        tree: T = jax.tree.unflatten(jax.tree.structure(target), list(restored.values()))
        return tree

    def obstacle(self, stored: StoredStep, target: Any) -> str | None:
        """Why this job's set-up keeps it from restoring a local step, if it does."""
        about, wanted = stored.item(LOCAL_ITEM), {name: abstract(leaf) for name, leaf in named_arrays(target).items()}
        if about["layout"] != transfer.layout_of(wanted):
            return "it was saved on another mesh"
        changed = [key for key, value in self._set_up.items() if about.get(key, value) != value]
        return f"it was saved with {changed[0]} {about[changed[0]]}" if changed else None

    def go_on_from(self, step: int) -> None:
        """Abandons the local steps after `step`. Their pieces are deleted at the next save."""
        self._newest, self.failure = self._newest if self._newest and self._newest[0] == step else None, None
        self._forget(lambda listed: listed > step)

    def clear(self) -> None:
        """Deletes all local steps. The run folder must hold a sealed step that is at least as new."""
        self.join()
        self._newest = None
        self._forget(lambda _: True)
        self._folder.remove()

    def _choose_keepers(self, mesh: Mesh) -> Keepers:
        return choose_keepers([self._hosts[device.process_index] for device in mesh.devices.flat], self.copies)

    def _describe(self, step: int, arrays: dict[str, ArrayRecord], items: Mapping[str, Any]) -> None:
        """Writes the manifest. The lineage records the step first, so that a later job notices if it is lost."""
        lineage = self._note_saved(step)
        contents = {name: durable.json_bytes(item) for name, item in items.items()}
        hashes = {name: records.sha256(content) for name, content in contents.items()}
        StoredStep(self._tier.manifests / step, step, lineage, arrays, hashes).write_manifest(contents)

    def _failed(self, step: int, error: Exception) -> None:
        if self._peers.is_leader and self.failure is None:
            log.warning("Step %d was not saved locally; further failures in a row are only events: %s", step, error)
        self._events.write("save_failed", step=step, tier=self._tier.name, cause=str(error))
        self.failure = error
        self._keep_only(self._newest)

    def _plan(self, stored: StoredStep, mesh: Mesh, ranks: list[tuple[list[int], list[str]]]) -> list[list[Transfer]]:
        for rank, (_, problems) in enumerate(ranks):
            for problem in problems:
                log.warning("A local copy of step %d on rank %d is damaged: %s", stored.step, rank, problem)
                self._events.write("damaged", step=stored.step, tier=self._tier.name, cause=f"Rank {rank}: {problem}")
        owners, held = [device.process_index for device in mesh.devices.flat], [set(pieces) for pieces, _ in ranks]
        if lost := set(range(mesh.size)).difference(*held):
            raise DamageError(f"No host has an intact copy of what rank {owners[min(lost)]} held.")
        rounds = plan_transfers(self._keepers(mesh), owners, held)
        if needy := sorted({owners[move.target] for moves in rounds for move in moves}):
            log.info(
                "Step %d: peers send their copies to %d ranks, from rank %d on.", stored.step, len(needy), needy[0]
            )
            self._events.write("copied_from_peers", step=stored.step, ranks=needy[:100])
        return rounds

    def _mend(self, name: str, received: dict[int, np.ndarray]) -> None:
        try:
            self._folder.keep_only(name)
            self._folder.write(name, {piece: [content] for piece, content in received.items()})
        except OSError as error:
            log.warning("The pieces that this host lacked cannot be kept in %s: %s", self._folder.path, error)
        received.clear()

    def _keep_only(self, save: tuple[int, str] | None) -> None:
        step, name = save or (None, None)
        self._forget(lambda listed: listed != step)
        self._folder.keep_only(name)

    def _forget(self, is_obsolete: Callable[[int], bool]) -> None:
        if self._peers.is_leader:
            self._tier.retire_where(is_obsolete)


def _number_hosts(names: list[str]) -> list[int]:
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
    return [numbers[name] for name in names]


def unreachable_step(run: Path, lineage: Lineage, after: int, copies: LocalCopies | None, target: Any) -> str | None:
    """Describes a later local step that may be intact, and that this job cannot use only because of its own set-up."""
    listed = next((each for each in LocalTier(run).steps(lineage) if each.stored and each.step > after), None)
    if listed is None or listed.stored is None:
        return None
    turns = [event["event"] for event in read_events(run) if event["event"] in ("start", "replicas_dropped")]
    if turns[-1:] == ["replicas_dropped"]:  # The supervisor has lost hosts, and cannot start the job as it was.
        return None
    try:
        obstacle = copies.obstacle(listed.stored, target) if copies else "checkpoint.local.dir is not set"
    except DamageError:
        return None
    return obstacle and f"The run has reached local step {listed.step}, which this job cannot use: {obstacle}."
