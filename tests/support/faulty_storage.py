"""Crashes, a full disk, an archive that is away or hangs, and a wrong clock, planted under the checkpoint code.

A crash is an exception at one file operation. Every later operation fails too, so no clean-up can run.
"""

import contextlib
import errno
import io
import itertools
import os
import random
import threading
import time
import uuid
from types import SimpleNamespace

import jax
import numpy as np

from longstride.data.base import deadline, retry, storage
from longstride.trainer.checkpoint import archiver, save, search
from longstride.trainer.checkpoint.format import arrays, files
from longstride.trainer.checkpoint.format.fingerprint import fingerprint_in_numpy


class Crash(BaseException):
    pass


class Deferred:
    """Stands for the archiver's thread, and works only when it is waited for: so a sequence can be replayed."""

    def submit(self, work):
        return SimpleNamespace(result=work)

    def shutdown(self, **_):
        pass


class FaultyStorage:
    def __init__(self, home, monkeypatch):
        self.home, self._is_on, self._released, ticks = home, False, threading.Event(), itertools.count()
        for name in ("replace", "mkdir", "unlink", "rmdir"):
            monkeypatch.setattr(os, name, self._guarded(getattr(os, name), writes=name == "mkdir"))
        for name in ("listdir", "stat"):
            monkeypatch.setattr(os, name, self._guarded(getattr(os, name), counts=False))
        monkeypatch.setattr(io, "open", self._guarded_open(io.open))
        monkeypatch.setattr(os, "fsync", self._guarded(lambda descriptor: None))
        clock = SimpleNamespace(
            time=lambda: time.time() + self.clock_error, monotonic=lambda: float(next(ticks)), sleep=lambda _: None
        )
        for module in (retry, archiver, files, search):
            monkeypatch.setattr(module, "time", clock)
        monkeypatch.setattr(archiver, "_LONGEST_PAUSE", 0)
        monkeypatch.setattr(archiver, "ThreadPoolExecutor", lambda *_: Deferred())
        monkeypatch.setattr(files, "_each", lambda action, names: list(map(action, names)))
        monkeypatch.setattr(threading, "Timer", lambda *_: SimpleNamespace(start=int, cancel=int))
        monkeypatch.setattr(storage, "within", self._within)
        monkeypatch.setattr(uuid, "uuid4", lambda: uuid.UUID(int=self.dice.getrandbits(128)))

    def reset(self, archive):
        self._path, self.archive, self.archive_is = archive, archive, "there"
        self.is_full, self.has_crashed, self.clock_error, self._left = False, False, 0, None
        self.dice = random.Random(0)
        archive.mkdir()

    def set_archive(self, how):
        """While it is away, its path is a link to itself; while it is empty, a bare mount point that cannot be written.
        `archive` is then where its files wait."""
        if self.archive != self._path:
            self._path.rmdir() if self.archive_is == "empty" else self._path.unlink()
            self.archive = self.archive.rename(self._path)
        if how in ("away", "empty"):
            self.archive = self._path.rename(self._path.with_name("away"))
            self._path.mkdir() if how == "empty" else self._path.symlink_to(self._path.name)
        self.archive_is = how

    @contextlib.contextmanager
    def running(self, crash):
        """The faults apply within the block. It crashes after `crash` operations that change something."""
        self._is_on, self._left, self.has_crashed = True, crash, False
        try:
            yield
        finally:
            self.spare()

    def spare(self):
        self._is_on = False

    def catch_up(self, job):
        if job._archiver is not None:
            job._archiver.finish(3, None)

    def _within(self, seconds, what, action):
        """The real deadline, made short, where the call hangs. Elsewhere it would only cost a thread."""
        if self.archive_is != "hanging" or not self._is_on or threading.current_thread().name == "deadline":
            return action()
        self._released = threading.Event()
        try:
            return deadline.within(0.001, what, action)
        finally:
            self._released.set()

    def _guarded(self, call, writes=False, counts=True):
        def guarded(path, *arguments, **keywords):
            if self._is_on or threading.current_thread().name == "deadline":
                self._meet_faults(str(path), writes, counts)
            return call(path, *arguments, **keywords)

        return guarded

    def _guarded_open(self, call):
        reading, writing = self._guarded(call, counts=False), self._guarded(call, writes=True)
        return lambda path, mode="r", *more, **named: (reading if "r" in mode else writing)(path, mode, *more, **named)

    def _meet_faults(self, path, writes, counts):
        in_archive = path.startswith(str(self._path))
        if threading.current_thread().name == "deadline":
            self._released.wait(60)
            raise Crash
        assert not (in_archive and self.archive_is == "hanging"), f"{path} is called on with no deadline"
        if counts and self._left is not None:
            self.has_crashed, self._left = self._left <= 0, self._left - 1
        if self.has_crashed:
            raise Crash
        if writes and in_archive and self.archive_is == "empty":
            raise OSError(errno.EIO, os.strerror(errno.EIO), path)
        if writes and self.is_full and not in_archive:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)


def use_plain_arrays(monkeypatch):
    """A file for each array, in place of Orbax and TensorStore. Those take most of the time, and their native file
    operations cannot be made to fail from here."""

    def start_writing(folder, state):
        for name, array in state.items():
            (folder / name).write_bytes(np.asarray(array).tobytes())
        return lambda: None

    def load(folder, name):
        return np.frombuffer((folder / name).read_bytes(), np.int32)

    def read(folder, wanted):
        return {name: jax.device_put(load(folder, name)) for name in wanted}

    def read_back(stored):
        def fingerprint(name, regions):
            return fingerprint_in_numpy(load(stored.folder.path / "arrays", name), np.zeros(1, np.uint32))

        return SimpleNamespace(fingerprint=fingerprint)

    monkeypatch.setattr(arrays, "start_writing", start_writing)
    monkeypatch.setattr(arrays, "finish_writing", lambda folder: None)
    monkeypatch.setattr(arrays, "read", read)
    monkeypatch.setattr(save, "PieceReader", read_back)
