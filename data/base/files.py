"""Reads the byte ranges of shards: retries, a bounded set of open files, and errors that name the file."""

import functools
import logging
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import TypeVar

from longstride.data.base.errors import FaultError, InputError, LongstrideError
from longstride.data.base.retry import retrying
from longstride.data.base.storage import Entry, Folder

log = logging.getLogger(__name__)
T = TypeVar("T")
FIRST_PATIENCE = 20.0
"""Seconds of retries for a store that has never answered. It is short, since the address may be mistyped."""


class _Handle:
    """An open file or a mapping of one. It closes with its last reference, so no thread loses it in mid-read."""

    def __init__(self, path: str, mapped: bool) -> None:
        self.view: memoryview | None = None
        self.descriptor = os.open(path, os.O_RDONLY)
        close = weakref.finalize(self, os.close, self.descriptor)
        if mapped and os.fstat(self.descriptor).st_size:
            try:
                mapping = mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)
            except OSError as error:
                raise _MappingRefusedError(error) from error
            self.view = memoryview(mapping)
            close()


class _MappingRefusedError(Exception):
    pass


class Files:
    """What a process's stores share: a bounded set of open files, the time limit on retries, and a count of bytes.

    A refusal of access is bad input at first. Once the files are `known_readable` it is a fault, and is retried.
    """

    def __init__(
        self,
        *,
        mapped: bool = False,
        max_open: int = 64,
        patience: float = FIRST_PATIENCE,
        known_readable: bool = False,
    ) -> None:
        self.patience, self.known_readable = patience, known_readable
        self.bytes_fetched = 0
        self.closed = False
        self.handle = functools.lru_cache(maxsize=max_open)(self._open)
        self._mapped = mapped
        self._counting = threading.Lock()

    def store(self, root: str, options: Mapping[str, str | bool]) -> "ShardStore":
        return ShardStore(self, Folder(root, options))

    def count(self, size: int) -> None:
        with self._counting:
            self.bytes_fetched += size

    def close(self) -> None:
        """Closes the files, and stops the retries of other threads."""
        self.closed = True
        self.handle.cache_clear()

    def _open(self, store: "ShardStore", name: str) -> _Handle:
        path = store.location(name)
        try:
            return _Handle(path, self._mapped)
        except _MappingRefusedError as error:
            log.warning("%s cannot be memory-mapped (%s). Going on with plain reads, as data.read=plain.", path, error)
            self._mapped = False
            return _Handle(path, False)


class ShardStore:
    """The files under one folder, by relative name."""

    def __init__(self, files: Files, folder: Folder) -> None:
        self.files, self.root, self.folder = files, folder.location, folder

    def location(self, name: str) -> str:
        return f"{self.root.removesuffix('/')}/{name}" if name else self.root

    def read(self, name: str, start: int, size: int) -> bytes | memoryview:
        """Returns exactly `size` bytes from `start`, or raises."""
        if size == 0:
            return b""
        try:
            content = self._read(name, start, size)
        except LongstrideError:
            raise
        except Exception:  # Remote stores raise many kinds of exception.
            content = self._patiently(name, lambda: self._read(name, start, size))
        if len(content) != size:
            raise FaultError(
                f"{self.location(name)}: asked for {size:,} bytes at {start:,} and got {len(content):,}. "
                "The file has changed since it was opened, or its server does not serve ranges."
            )
        self.files.count(size)
        return content

    def read_all(self, name: str) -> bytes | None:
        """Returns the whole file, or None if it does not exist."""
        entry = self.entry(name)
        return bytes(self.read(name, 0, entry.size)) if entry and not entry.is_folder else None

    def mapped_integers(self, name: str, offset: int, count: int) -> memoryview | None:
        """Returns a view of `count` 64-bit integers, or None if the file is not memory-mapped."""
        try:
            view = self.files.handle(self, name).view if self.folder.is_local else None
        except OSError:
            return None  # The caller reads instead, which tries again and explains.
        return None if view is None or len(view) < offset + 8 * count else view[offset : offset + 8 * count].cast("q")

    def entry(self, name: str) -> Entry | None:
        return self._patiently(name, lambda: self.folder.entry(name))

    def entries(self, folder: str) -> dict[str, Entry]:
        """What a folder holds, without hidden files."""
        found = self._patiently(folder, (self.folder / folder if folder else self.folder).entries)
        return {f"{folder}/{name}" if folder else name: entry for name, entry in found.items() if name[0] != "."}

    def glob(self, pattern: str) -> list[str]:
        return self._patiently(pattern, lambda: self.folder.glob(pattern))

    def _patiently(self, name: str, action: Callable[[], T]) -> T:
        location = self.location(name)

        def attempt() -> T:
            if self.files.closed:
                raise FaultError(f"{location}: the reader was closed.")
            try:
                return action()
            except OSError as error:
                if isinstance(error, PermissionError) and not self.files.known_readable:
                    raise InputError(f"{location} may not be read: {error}") from error
                self.files.handle.cache_clear()  # A handle may have gone stale with its server.
                raise

        try:
            return retrying(f"Reading {location}", attempt, patience=self.files.patience)
        except LongstrideError:
            raise
        except FileNotFoundError as error:
            raise FaultError(f"{location} is no longer there. Was a mount lost, or the corpus moved?") from error
        except Exception as error:
            raise FaultError(
                f"{location} cannot be read, even after retries: {type(error).__name__}: {error}"
            ) from error

    def _read(self, name: str, start: int, size: int) -> bytes | memoryview:
        if not self.folder.is_local:
            return self.folder.read(name, start, size)
        handle = self.files.handle(self, name)
        return os.pread(handle.descriptor, size, start) if handle.view is None else handle.view[start : start + size]
