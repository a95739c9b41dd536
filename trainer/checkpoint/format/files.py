"""Treats a checkpoint as files: takes their checksums, seals them, and copies them between stores. Imports no JAX."""

import contextlib
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import xxhash

from longstride.data.base.durable import json_bytes
from longstride.data.base.errors import InputError
from longstride.data.base.retry import READ_PATIENCE, retrying
from longstride.data.base.storage import Folder
from longstride.data.base.units import format_bytes
from longstride.trainer.checkpoint.format import records
from longstride.trainer.checkpoint.format.records import DamageError
from longstride.trainer.checkpoint.format.stored import (
    ARRAYS_FOLDER,
    FILES_FILE,
    MANIFEST_FILE,
    SEAL_FILE,
    FileTable,
    Seal,
    StoredStep,
    item_file,
)
from longstride.trainer.distributed.peers import Peers

_THREADS = 4
_PROCESS_PREFIX = "ocdbt.process_"
T = TypeVar("T")


def checksum_share(stored: StoredStep, peers: Peers, written: list[str] | None = None) -> FileTable:
    """Checksums this rank's files from storage, past the page cache: those that it wrote, and on rank 0 the rest.

    For a step that another job wrote, `written` is this rank's part of `divide_by_writer`.
    """
    root, store = stored.folder.path, stored.folder / ARRAYS_FOLDER
    if written is None:
        written = divide_by_writer(stored, peers.size)[0] if peers.is_leader else [f"{_PROCESS_PREFIX}{peers.rank}"]
    names = [MANIFEST_FILE, *map(item_file, stored.item_hashes)] if peers.is_leader else []
    for entry in (store.path / name for name in written):
        names += [path.relative_to(root).as_posix() for path in (entry, *entry.rglob("*")) if path.is_file()]
    return dict(zip(names, _each(lambda name: _measure(stored.folder, name), names), strict=True))


def divide_by_writer(stored: StoredStep, size: int) -> list[list[str]]:
    """The entries of a step's arrays, divided among `size` processes by the rank that wrote them."""
    parts: list[list[str]] = [[] for _ in range(size)]
    for name in (stored.folder / ARRAYS_FOLDER).names():
        parts[int(name.removeprefix(_PROCESS_PREFIX)) % size if name.startswith(_PROCESS_PREFIX) else 0].append(name)
    return parts


def own_files(stored: StoredStep, peers: Peers) -> FileTable:
    """This rank's share of a sealed step's files, balanced by size. Only rank 0 reads the whole list."""

    def divide() -> list[FileTable]:
        table = _table(stored)
        names = sorted(table, key=lambda name: (-table[name][0], name))
        return [{name: table[name] for name in names[rank :: peers.size]} for rank in range(peers.size)]

    return {name: (size, checksum) for name, (size, checksum) in peers.scatter("divide the files", divide).items()}


def seal(stored: StoredStep, shares: Iterable[FileTable]) -> StoredStep:
    """Marks a step as verified. The seal is written last, and durably."""
    table = {name: entry for share in shares for name, entry in share.items()}
    listing = json_bytes(table)
    stored.folder.write(FILES_FILE, listing)
    sealed = replace(stored, seal=Seal(time.time(), sum(size for size, _ in table.values()), records.sha256(listing)))
    stored.folder.write(SEAL_FILE, records.encode(sealed.to_json()))
    return sealed


def find_damage(stored: StoredStep, table: FileTable | None = None, only: str | None = None) -> dict[str, str]:
    """Check a sealed step's files, or those in `table`, or `only` one, and describe each that differs."""
    try:
        expected = _table(stored) if table is None else table
    except DamageError as error:
        return {FILES_FILE: str(error)}
    names = [name for name in expected if only in (None, name)]
    found = _each(lambda name: _difference(stored.folder, name, expected[name]), names)
    return {name: difference for name, difference in zip(names, found, strict=True) if difference}


def copy_step(source: StoredStep, target: Folder, peers: Peers) -> StoredStep:
    """Copy a sealed step, the files divided among the processes. Files that an earlier try finished are kept, each
    file is read again from the target, and the seal goes last. DamageError means that the source is damaged."""
    share = own_files(source, peers)

    def copy_share() -> None:
        _each(lambda name: _copy_file(source.folder, target, name, share[name]), list(share))

    def finish() -> None:
        table = source.files()
        if target.is_local and (unseen := [name for name, (size, _) in table.items() if target.size(name) != size]):
            raise OSError(f"Rank 0 does not see {target / unseen[0]}. Do all hosts share that folder?")
        for name, content in ((FILES_FILE, json_bytes(table)), (SEAL_FILE, records.encode(source.to_json()))):
            target.write(name, content)
            if target.read(name) != content:
                target.remove(name)
                raise OSError(f"{target / name} does not read back as it was written.")

    peers.together(f"copy step {source.step}", copy_share)
    peers.from_leader(f"seal the copy of step {source.step}", finish)
    return replace(source, folder=target)


@contextlib.contextmanager
def on_disk(stored: StoredStep, peers: Peers, scratch: Path | None = None) -> Iterator[StoredStep]:
    """Yields the step if it is on a file system, or else a temporary copy in `scratch`, which all ranks must see."""
    if stored.folder.is_local:
        yield stored
        return

    def make_room() -> str:
        parent = scratch or Path(tempfile.gettempdir())
        if stored.seal is not None and stored.seal.bytes > shutil.disk_usage(parent).free:
            raise InputError(
                f"{stored.location} is read through a copy of {format_bytes(stored.seal.bytes)}, which does not "
                f"fit in {parent}. Set TMPDIR to a larger folder."
            )
        return tempfile.mkdtemp(prefix=".longstride-fetching-", dir=parent)

    copy = Folder(peers.from_leader("make room for a copy", make_room))
    try:
        yield copy_step(stored, copy, peers)
        peers.together("finish with the copy")
    finally:
        if peers.is_leader:
            copy.remove_all()


def _copy_file(source: Folder, target: Folder, name: str, expected: tuple[int, str]) -> None:
    if target.size(name) == expected[0] and _measure(target, name) == expected:
        return
    with contextlib.suppress(FileNotFoundError):  # Which side is at fault is found out below.
        retrying(
            f"Copying {source / name}",
            lambda: target.write_blocks(name, source.read_blocks(name)),
            patience=READ_PATIENCE,
        )
    if problem := _difference(target, name, expected):
        if damage := _difference(source, name, expected):
            raise DamageError(damage)
        raise OSError(f"After copying, {problem}")


def _difference(folder: Folder, name: str, expected: tuple[int, str]) -> str | None:
    try:
        size, checksum = _measure(folder, name)
    except FileNotFoundError:
        return f"{folder / name} is missing."
    if size != expected[0]:
        return f"{folder / name} has {size:,} bytes, not {expected[0]:,}."
    return None if checksum == expected[1] else f"{folder / name} does not match its checksum."


def _measure(folder: Folder, name: str) -> tuple[int, str]:
    def read() -> tuple[int, str]:
        size, digest = 0, xxhash.xxh3_64()
        for block in folder.read_blocks(name):
            size += len(block)
            digest.update(block)
        return size, digest.hexdigest()

    return retrying(f"Reading {folder / name}", read, patience=READ_PATIENCE)


def _table(stored: StoredStep) -> FileTable:
    return retrying(f"Reading {stored.folder / FILES_FILE}", stored.files, patience=READ_PATIENCE)


def _each(action: Callable[[str], T], names: list[str]) -> list[T]:
    pool = ThreadPoolExecutor(_THREADS, "checkpoint-files")
    try:
        return list(pool.map(action, names))
    finally:
        pool.shutdown(cancel_futures=True)
