"""The steps of a save: fingerprint the state on the devices, write it, read it back, and seal it."""

import contextlib
import time
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from longstride.data.base import durable
from longstride.data.base.durable import make_folder
from longstride.data.base.errors import FaultError, InputError
from longstride.data.base.storage import Folder
from longstride.trainer.checkpoint.format import arrays, files, records
from longstride.trainer.checkpoint.format.device_fingerprints import (
    UNFIT,
    DeviceFingerprints,
    Findings,
    fit_to_save,
    named_arrays,
)
from longstride.trainer.checkpoint.format.fingerprint import Lanes, add, to_hex
from longstride.trainer.checkpoint.format.lineage import Lineage
from longstride.trainer.checkpoint.format.pieces import PieceReader, check_fingerprint, root_cause
from longstride.trainer.checkpoint.format.stored import (
    ARRAYS_FOLDER,
    MANIFEST_FILE,
    ArrayRecord,
    FileTable,
    StoredStep,
)
from longstride.trainer.distributed.peers import Peers


class Save:
    """One save. The constructor blocks the training thread until the state is off the devices, and `finish` does the
    rest on any thread. The step is written under a scratch name, and renamed once every byte is on storage."""

    def __init__(self, step: int, tree: Any, items: Mapping[str, Any], lineage: Lineage, scratch: Folder) -> None:
        state = {name: _checked(name, leaf) for name, leaf in named_arrays(tree).items()}
        self.step, self._lineage, self._scratch = step, lineage, scratch
        self.started = time.monotonic()
        self.written: float | None = None
        self._items = {name: durable.json_bytes(item) for name, item in items.items()}
        self._layout = {name: (array.shape, array.dtype.name) for name, array in state.items()}
        self._own_regions = {
            name: [shard.index for shard in array.addressable_shards if shard.replica_id == 0]
            for name, array in state.items()
        }
        self._findings: Callable[[], Findings] = DeviceFingerprints(state).findings
        self._wait_for_orbax: Callable[[], None] = lambda: None
        self._early_failure: OSError | None = None
        try:
            (scratch / ARRAYS_FOLDER).path.mkdir(parents=True, exist_ok=True)
            self._wait_for_orbax = arrays.start_writing((scratch / ARRAYS_FOLDER).path, state)
        except OSError as error:
            self._early_failure = error  # `finish` raises it, so that the other ranks learn of it too.

    def finish(self, target: Folder, peers: Peers, for_archive: bool = False, milestone: bool = False) -> StoredStep:
        """Return the sealed step. If anything fails on any process, all raise, and nothing of the step is left."""
        try:
            peers.together(f"write step {self.step}", self._wait_until_written)
            fingerprints = peers.decide("compare replicas", self._findings, fit_to_save)
            stored = StoredStep(
                self._scratch,
                self.step,
                self._lineage,
                {name: ArrayRecord(*layout, fingerprints[name]) for name, layout in self._layout.items()},
                {name: records.sha256(content) for name, content in self._items.items()},
                for_archive,
                milestone=milestone,
            )
            peers.from_leader(f"commit step {self.step}", lambda: self._commit(stored, target))
            stored = replace(stored, folder=target)
            sealed = peers.decide(
                f"read step {self.step} back",
                lambda: self._read_back(stored, peers),
                lambda shares: _seal_if_matched(stored, shares).to_json(),
            )
        except Exception:
            if peers.is_leader:
                self._discard(target)
            raise
        return StoredStep.from_json(target, sealed)

    def _wait_until_written(self) -> None:
        try:
            if self._early_failure:
                raise self._early_failure
            self._wait_for_orbax()
        except Exception as error:
            raise FaultError(root_cause(error)) from error

    def _commit(self, stored: StoredStep, target: Folder) -> None:
        store = (self._scratch / ARRAYS_FOLDER).path
        arrays.finish_writing(store)
        for entry in (*store.iterdir(), store):  # TensorStore flushes the array data; Orbax flushes nothing.
            durable.sync(entry)
        stored.write_manifest(self._items)
        if target.names():
            raise FaultError(f"{target} is in the way. Longstride did not write it, and leaves it alone.")
        durable.rename(self._scratch.path, target.path)
        self.written = time.monotonic()

    def _read_back(self, stored: StoredStep, peers: Peers) -> tuple[FileTable, dict[str, Lanes]]:
        # The checksums evict each file from the page cache first, so all that is read here has come from storage.
        table = files.checksum_share(stored, peers)
        if peers.is_leader:
            records.read(stored.folder, MANIFEST_FILE)
            for name in stored.item_hashes:
                stored.item(name)
        reader = PieceReader(stored)
        return table, {name: reader.fingerprint(name, regions) for name, regions in self._own_regions.items()}

    def _discard(self, target: Folder) -> None:
        with contextlib.suppress(OSError):  # What cannot be removed now is cleared or judged at the next start.
            if self.written is not None:
                durable.rename(target.path, self._scratch.path)
            self._scratch.remove_all()


class SaveThread:
    """Runs the background half of one tier's saves, one save at a time."""

    def __init__(self, name: str, peers: Peers) -> None:
        self._pool, self._is_alone = ThreadPoolExecutor(1, name), peers.size == 1
        self._in_flight: Future[None] | None = None
        self.failure: Exception | None = None
        """Why the last finished save failed."""
        self.last_save_seconds = 0.0

    @property
    def saving(self) -> bool:
        return self._in_flight is not None and not self._in_flight.done()

    def join(self) -> None:
        """Wait until no save is in flight, however the last one ended."""
        if self._in_flight is not None:
            self._in_flight.result()

    def raise_if_unfit(self) -> None:
        """Raise if the last save found drifted replicas or non-finite values."""
        if isinstance(self.failure, UNFIT):
            raise self.failure

    def close(self) -> None:
        # In one process a save can always finish. With several, it may be waiting for one that has died.
        self._pool.shutdown(wait=self._is_alone)

    def _in_background(self, work: Callable[[], None]) -> None:
        self._in_flight = self._pool.submit(work)


def write_checkpoint(folder: str | Path, tree: Any, items: Mapping[str, Any], step: int = 0) -> StoredStep:
    """Write one sealed step into a new folder, from one process, and wait for it."""
    target, scratch = new_folders(folder)
    return Save(step, tree, items, Lineage(), scratch).finish(target, Peers())


def new_folders(folder: str | Path) -> tuple[Folder, Folder]:
    """For a step outside any run: where it will be, and where it is written first."""
    target = Folder(str(Path(folder).absolute()))
    if target.names() or target.path.is_file():
        raise InputError(f"{target} is not empty. Name a new folder.")
    make_folder(target.path.parent)
    return target, Folder(str(target.path.with_name(f".longstride-writing-{uuid.uuid4().hex[:8]}")))


def _seal_if_matched(stored: StoredStep, shares: list[tuple[FileTable, dict[str, Lanes]]]) -> StoredStep:
    for name in stored.arrays:
        check_fingerprint(stored, name, to_hex(add(lanes[name] for _, lanes in shares)))
    return files.seal(stored, (table for table, _ in shares))


def _checked(name: str, leaf: Any) -> jax.Array:
    if not isinstance(leaf, jax.Array):
        raise InputError(f"{name} is a {type(leaf).__name__}. A checkpoint holds JAX arrays; give the rest as items.")
    if jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        raise InputError(f"{name} is a typed random key. Save jax.random.key_data of it.")
    if leaf.dtype.itemsize > 4 or leaf.size == 0:
        raise InputError(f"{name} is {leaf.dtype}{list(leaf.shape)}. Arrays must have elements, of at most 32 bits.")
    return leaf
