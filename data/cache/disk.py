"""A folder of cached batches that the processes of one host share, within one quota.

An entry is a file named `<stream>-<step>-<key>.rows`. A stream is one sequence of batches; processes that need the same
rows share it. An entry is created at its full size under the folder's lock, so the quota always holds. The first
process to lock an entry and find its checksum wrong, as it is in a new entry, fills it. The locks are plain `flock`s,
which end with their process and are enough on a host's own disk.
"""

import contextlib
import fcntl
import itertools
import os
import re
import threading
import uuid
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from longstride.data.config import CacheConfig

_FOLDER = "longstride-rows-1"
"""Nothing outside this folder is ever removed. Its number is the version of the layout."""
_BLOCK = 4096
_CHECKSUM_BYTES = 4
_ENTRY = re.compile(r"([0-9a-f]+)-(\d+)-[0-9a-f]+\.rows")
_LEASE = re.compile(r"([0-9a-f]+)-[0-9a-f]+\.lease")
_FREED_AT_ONCE = 0.1
"""The share of the quota that is freed in one eviction, since each eviction has to list the folder."""
_RARELY = 64
"""While there is room, the folder is listed at most once in this many new entries."""


class Stored(NamedTuple):
    stream: str
    step: int
    size: int
    written: float
    path: str


def footprint(size: int) -> int:
    """The bytes of quota that an entry uses, rounded up to whole blocks."""
    return -(-(size + _CHECKSUM_BYTES) // _BLOCK) * _BLOCK


def choose_victims(entries: list[Stored], positions: dict[str, int], wanted: int, kept_steps: int) -> list[Stored]:
    """Chooses consumed entries to evict: the oldest `wanted` bytes, and any that are `kept_steps` behind."""
    victims = []
    for entry in sorted(entries, key=lambda entry: (entry.written, entry.step)):
        behind = positions.get(entry.stream, entry.step) - entry.step
        if behind >= kept_steps or (behind >= 0 and wanted > 0):
            victims.append(entry)
            wanted -= entry.size
    return victims


class DiskCache:
    """One process's use of the folder. Any method may raise OSError."""

    def __init__(self, config: CacheConfig, stream: str, position: int, ending: str = "") -> None:
        """Given an `ending`, deletes the entries of streams that have no reader and whose names lack that ending."""
        self.folder, self._quota, self._stream = Path(str(config.dir)) / _FOLDER, config.size, stream
        self._kept_steps, self._made = config.ahead, itertools.count(1)
        self._leasing = threading.Lock()
        self.folder.mkdir(parents=True, exist_ok=True)
        self._lease_path = self.folder / f"{stream}-{uuid.uuid4().hex[:12]}.lease"
        with self._ledger() as ledger:
            self._lease = self._lease_path.open("wb", buffering=0)
            fcntl.flock(self._lease, fcntl.LOCK_EX)
            self.consumed(position)
            in_use = self._positions()
            for path in self.folder.iterdir() if ending else ():
                if (name := _ENTRY.fullmatch(path.name)) and name[1] not in in_use and not name[1].endswith(ending):
                    path.unlink()
            _write_number(ledger, self._sweep(0))

    def consumed(self, step: int) -> None:
        """Tell the other processes that this one no longer needs the steps up to this one."""
        with self._leasing:
            if not self._lease.closed:
                _write_number(self._lease.fileno(), step)

    def streams(self) -> int:
        with self._ledger():
            return max(len(self._positions()), 1)

    def get(self, step: int, key: str, size: int, fetch: Callable[[], bytes]) -> tuple[bytes, bool] | None:
        """Returns an entry's content and whether it had been damaged, or None, without fetching, if there is no
        room."""
        if (file := self._open(self.folder / f"{self._stream}-{step}-{key}.rows", size)) is None:
            return None
        with file:
            fcntl.flock(file, fcntl.LOCK_EX)
            checksum, content = file.read(_CHECKSUM_BYTES), file.read(size + 1)
            if len(content) == size and checksum == _checksum(key, content):
                return content, False
            content = fetch()
            # The checksum goes last, so that a write that is cut short is not taken for damage.
            file.seek(_CHECKSUM_BYTES)
            file.write(content)
            file.truncate()
            file.seek(0)
            file.write(_checksum(key, content))
            return content, any(checksum)

    def close(self) -> None:
        with self._leasing:
            self._lease.close()
        with contextlib.suppress(OSError):
            self._lease_path.unlink()

    def _open(self, path: Path, size: int) -> BinaryIO | None:
        with contextlib.suppress(FileNotFoundError):
            return path.open("r+b")
        with self._ledger() as ledger:
            if not path.exists():
                if not self._reserve(ledger, footprint(size)):
                    return None
                path.touch()
                os.truncate(path, size + _CHECKSUM_BYTES)
            return path.open("r+b")

    @contextlib.contextmanager
    def _ledger(self) -> Iterator[int]:
        """Lock the folder. The lock's file holds the bytes in use, or more after a crash."""
        descriptor = os.open(self.folder / "ledger", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield descriptor
        finally:
            os.close(descriptor)

    def _reserve(self, ledger: int, size: int) -> bool:
        used = _read_number(ledger)
        if used is None or used + size > self._quota or next(self._made) % max(self._kept_steps, _RARELY) == 0:
            used = self._sweep(size)
        fits = used + size <= self._quota
        _write_number(ledger, used + size * fits)
        return fits

    def _sweep(self, needed: int) -> int:
        """Evicts old entries, and more if `needed` bytes would not fit. Returns the bytes still in use."""
        positions, entries, used = self._positions(), [], 0
        with os.scandir(self.folder) as files:
            for file in files:
                with contextlib.suppress(FileNotFoundError):  # A lease may go at any time.
                    status = file.stat()
                    size = footprint(max(status.st_size, _BLOCK) - _CHECKSUM_BYTES)
                    used += size
                    if name := _ENTRY.fullmatch(file.name):
                        entries.append(Stored(name[1], int(name[2]), size, status.st_mtime, file.path))
        excess = used + needed - self._quota
        wanted = excess + int(self._quota * _FREED_AT_ONCE) if excess > 0 else 0
        for victim in choose_victims(entries, positions, wanted, self._kept_steps):
            os.unlink(victim.path)
            used -= victim.size
        return used

    def _positions(self) -> dict[str, int]:
        """For each stream that has running readers, the last step that all of them have consumed."""
        positions: dict[str, int] = {}
        for path in self.folder.glob("*.lease"):
            if (name := _LEASE.fullmatch(path.name)) and (step := _position_if_held(path)) is not None:
                positions[name[1]] = min(step, positions.get(name[1], step))
        return positions


def _position_if_held(lease: Path) -> int | None:
    with contextlib.suppress(FileNotFoundError), lease.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return _read_number(file.fileno()) or 0
        lease.unlink()
    return None


def _checksum(key: str, content: bytes) -> bytes:
    """A CRC that is never zero, since zero marks an entry that has not been filled."""
    return (zlib.crc32(content, zlib.crc32(key.encode())) or 1).to_bytes(_CHECKSUM_BYTES, "little")


def _write_number(descriptor: int, number: int) -> None:
    os.pwrite(descriptor, b"%20d\n" % number, 0)


def _read_number(descriptor: int) -> int | None:
    text = os.pread(descriptor, 20, 0).strip()
    return int(text) if text.isdigit() else None
