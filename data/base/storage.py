"""The storage layer: a folder on a file system or behind an fsspec URL. Nothing here retries."""

import errno
import functools
import glob
import os
import posixpath
import shutil
import stat
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import IO, Any, Concatenate, NamedTuple, ParamSpec, TypeVar, cast
from urllib.parse import urlsplit

from longstride.data.base import durable
from longstride.data.base.aws_keys import renew_keys
from longstride.data.base.deadline import within
from longstride.data.base.errors import InputError, missing_extra
from longstride.data.base.schema import is_url

T = TypeVar("T")
P = ParamSpec("P")
DEADLINE = 30.0
"""Seconds within which a URL's store must answer a small call."""
_BLOCK_BYTES = 4 << 20
# These have no folders, and asking them for one creates a bucket.
_OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "abfs", "az")
# The first key that a store reports is used. Content hashes come first: on GCS and Azure, a change of
# metadata moves `etag` and the time too.
_STAMP_KEYS = (
    *("generation", "content_md5", "Content-MD5", "Digest", "blob_id", "sha", "ETag", "etag"),
    *("Last-Modified", "LastModified", "last_modified", "mtime", "modificationTime", "modify", "created"),
)
_NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


class Entry(NamedTuple):
    is_folder: bool
    size: int
    stamp: str
    """Changes when the file is written again."""
    touched: int = 0
    """The ctime of a local file, in nanoseconds. Unlike the mtime, a writer cannot set it back."""


BROKEN_LINK = Entry(False, 0, "a link that leads nowhere")


def _timed(times: int) -> Callable[[Callable[Concatenate["Folder", P], T]], Callable[Concatenate["Folder", P], T]]:
    """The method raises TimeoutError after this many times the folder's deadline."""

    def decorate(method: Callable[Concatenate["Folder", P], T]) -> Callable[Concatenate["Folder", P], T]:
        @functools.wraps(method)
        def timed(folder: "Folder", /, *arguments: P.args, **keywords: P.kwargs) -> T:
            if folder.deadline is None and folder.is_local:
                return method(folder, *arguments, **keywords)
            return within(times * (folder.deadline or DEADLINE), folder, lambda: method(folder, *arguments, **keywords))

        return timed

    return decorate


@dataclass(frozen=True)
class Folder:
    """Files by relative name. Local ones go through `os`, because fsspec can neither flush nor map them."""

    location: str
    options: Mapping[str, str | bool] = field(default_factory=dict, compare=False)
    deadline: float | None = field(default=None, compare=False)
    """The time limit for a small call. Unset, a URL gets `DEADLINE`, and local calls rely on the job's watchdog."""

    def __truediv__(self, name: str | int) -> "Folder":
        return Folder(f"{self.location.rstrip('/')}/{name}", self.options, self.deadline)

    def __str__(self) -> str:
        return self.location

    @functools.cached_property
    def is_local(self) -> bool:
        return not is_url(self.location)

    @property
    def path(self) -> Path:
        assert self.is_local, self.location
        return Path(self.location)

    @_timed(1)
    def names(self) -> list[str]:
        """The names in the folder; none, if it is not there."""
        try:
            return sorted(os.listdir(self.location) if self.is_local else self._list_remote())
        except (FileNotFoundError, NotADirectoryError):
            return []

    @_timed(60)
    def entries(self) -> dict[str, Entry]:
        """Like `names`, with each one's kind and size. Raises if the folder is not there."""
        if self.is_local:
            return {name: self.entry(name) or BROKEN_LINK for name in os.listdir(self.location)}
        filesystem, _ = self._remote("")
        return {  # A web server's index gives no sizes.
            name: _entry(filesystem.info(item["name"]) if item["type"] == "file" and item.get("size") is None else item)
            for name, item in self._list_remote().items()
        }

    @_timed(1)
    def entry(self, name: str) -> Entry | None:
        """Returns None if the file does not exist. Other failures are raised, so an outage never looks like absence."""
        try:
            if self.is_local:
                status = os.stat(os.path.join(self.location, name) if name else self.location)
                return Entry(stat.S_ISDIR(status.st_mode), status.st_size, str(status.st_mtime_ns), status.st_ctime_ns)
            filesystem, path = self._remote(name)
            return _entry(filesystem.info(path))
        except OSError as error:
            if isinstance(error, FileNotFoundError | NotADirectoryError) or error.errno in _NOT_THERE:
                return None
            raise

    def size(self, name: str) -> int | None:
        return entry.size if (entry := self.entry(name)) else None

    def has(self, name: str) -> bool:
        return self.entry(name) is not None

    @_timed(60)
    def glob(self, pattern: str) -> list[str]:
        if self.is_local:
            return [name.rstrip("/") for name in glob.glob(pattern, root_dir=self.location, recursive=True)]
        filesystem, prefix = self._remote("")
        return [name.removeprefix(prefix) for name in filesystem.glob(glob.escape(prefix) + pattern)]

    @_timed(1)
    def open(self, name: str) -> IO[bytes]:
        """Opens a file for reading."""
        if self.is_local:
            return (self.path / name).open("rb")
        filesystem, path = self._remote(name)
        return cast(IO[bytes], filesystem.open(path, "rb"))

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes:
        """The whole of a small file, or `size` bytes from `start`."""
        return _timed(1 + (size or 0) // _BLOCK_BYTES)(Folder._read)(self, name, start, size)

    def _read(self, name: str, start: int, size: int | None) -> bytes:
        if self.is_local:
            with self.open(name) as file:
                file.seek(start)
                return file.read(-1 if size is None else size)
        filesystem, path = self._remote(name)
        return bytes(filesystem.cat_file(path, **({} if size is None else {"start": start, "end": start + size})))

    def read_blocks(self, name: str) -> Iterator[bytes]:
        """Yields a file in blocks. A local file is read from storage, not from this host's page cache."""
        with self.open(name) as file:
            if self.is_local and hasattr(os, "posix_fadvise"):
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            read_block = _timed(20)(lambda _: file.read(_BLOCK_BYTES))  # A store may read far ahead.
            while block := read_block(self):
                yield block

    @_timed(1)
    def write(self, name: str, content: bytes) -> None:
        """Writes a small file atomically. It is on storage when this returns."""
        if self.is_local:
            durable.make_folder((self.path / name).parent)
            durable.write_bytes(self.path / name, content)
        else:
            self.write_blocks(name, [content])

    @_timed(20)
    def write_blocks(self, name: str, blocks: Iterable[bytes]) -> None:
        """Writes a large file, which is on storage when this returns. Behind a URL, a crash may leave part of it."""
        if self.is_local:
            target = self.path / name
            durable.make_folder(target.parent)
            # A call that was given up at its deadline may wake later, and must not truncate what a retry has written.
            partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}{durable.PARTIAL_SUFFIX}")
            try:
                with partial.open("wb") as file:
                    file.writelines(blocks)
                durable.sync(partial)
                durable.rename(partial, target)
            finally:
                partial.unlink(missing_ok=True)
            return
        filesystem, path = self._remote(name)
        if urlsplit(self.location).scheme not in _OBJECT_STORES:
            filesystem.makedirs(posixpath.dirname(path), exist_ok=True)
        with filesystem.open(path, "wb") as file:
            for block in blocks:
                file.write(block)

    @_timed(1)
    def remove(self, name: str) -> None:
        if self.is_local:
            (self.path / name).unlink(missing_ok=True)
            durable.sync((self.path / name).parent)
        elif self.has(name):
            filesystem, path = self._remote(name)
            filesystem.rm_file(path)

    @_timed(120)
    def remove_all(self) -> None:
        if self.is_local:
            (os.unlink if self.path.is_symlink() or self.path.is_file() else shutil.rmtree)(self.location)
            return
        filesystem, prefix = self._remote("")
        for file in filesystem.find(prefix.rstrip("/")):
            filesystem.rm_file(file)

    def _list_remote(self) -> dict[str, Mapping[str, Any]]:
        filesystem, prefix = self._remote("")
        path = prefix.rstrip("/")
        items = {item["name"].rstrip("/"): item for item in filesystem.ls(path, detail=True)}
        return {posixpath.basename(name): item for name, item in items.items() if name != path}

    def _remote(self, name: str) -> tuple[Any, str]:
        filesystem, root = self._opened
        renew_keys(filesystem)
        return filesystem, f"{root.rstrip('/')}/{name}" if root else name

    @functools.cached_property
    def _opened(self) -> tuple[Any, str]:
        return open_location(self.location, self.options)


def open_location(location: str, options: Mapping[str, str | bool] | None = None) -> tuple[Any, str]:
    """The fsspec file system of a path or URL, and the path within it. Listings are never cached."""
    import fsspec

    try:
        filesystem, path = fsspec.core.url_to_fs(location, use_listings_cache=False, **(options or {}))
    except ImportError as error:
        if fsspec.utils.get_protocol(location) in ("s3", "s3a"):
            raise missing_extra("s3fs", "s3") from error
        raise InputError(f"{location}: {error}") from error
    except (ValueError, TypeError) as error:
        raise InputError(f"{location}: this kind of URL cannot be opened: {error}") from error
    renew_keys(filesystem)
    return filesystem, str(path)


def nearest_existing(path: Path) -> Path:
    """Returns the path if it exists, or else its closest ancestor that does."""
    return next(above for above in (path, *path.absolute().parents) if above.exists())


def stamp_of(info: Mapping[str, Any]) -> str:
    """Returns a file's version from fsspec's info: a content hash if the store has one, or else an ETag or a time."""
    fields = {**info, "content_md5": (info.get("content_settings") or {}).get("content_md5")}  # Azure's, if it has one.
    stamp = next((fields[key] for key in _STAMP_KEYS if fields.get(key)), "")
    if isinstance(stamp, bytes | bytearray):
        return stamp.hex()
    return str(stamp.timestamp() if isinstance(stamp, datetime) else stamp)  # A listing may give one as the other.


def _entry(info: Mapping[str, Any]) -> Entry:
    is_folder = info["type"] == "directory" or info.get("mimetype") == "text/html"
    if info.get("size") is None and not is_folder:
        raise InputError(f"{info['name']}: its store does not tell its size, so it cannot be read by range.")
    return Entry(is_folder, info.get("size") or 0, stamp_of(info))
