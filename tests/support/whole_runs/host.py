"""The machine that a history's jobs run on. Its threads take turns and its clock counts calls, so a seed decides all.

A kill is an exception at one change to a file. Every later change fails too, so no clean-up can run.
"""

import contextlib
import errno
import functools
import importlib
import io
import itertools
import json
import os
import pkgutil
import sys
import threading
import time
from concurrent.futures import Future
from importlib import metadata
from types import SimpleNamespace

import yaml
from pydantic import TypeAdapter

from longstride import trainer
from longstride.data.base import storage
from longstride.data.corpus.tokenizer import canonical_identity
from longstride.trainer.checkpoint import archiver, save
from longstride.trainer.checkpoint.format import files
from longstride.trainer.distributed import phase_tracker, stop_requests
from longstride.trainer.parallel.install import check_install
from support.faulty_storage import Crash

_TURNS_OF_A_WAIT = 3
_MKDIR = os.mkdir


def replace_everywhere(monkeypatch, original, replacement, package="longstride."):
    """Under every name by which the package's modules have imported it."""
    for module in [module for name, module in sys.modules.items() if name.startswith(package)]:
        for name in [name for name, value in vars(module).items() if value is original]:
            monkeypatch.setattr(module, name, replacement)


class Clock:
    def __init__(self):
        self.now = time.time()

    def time(self):
        self.now += 0.001
        return self.now

    monotonic = perf_counter = time

    def sleep(self, seconds):
        self.now += seconds

    def __getattr__(self, name):
        return getattr(time, name)


class Task(Future):
    def __init__(self, pool, work):
        super().__init__()
        self.pool, self.work = pool, work

    def result(self, timeout=None):
        while not self.done():
            self.pool.turn()
        return super().result()


class Pool:
    """An executor with one thread, which does a task when it gets a turn or is waited for."""

    def __init__(self, host):
        self._host, self._tasks = host, []
        host.workers.append(self)

    def submit(self, work, *arguments):
        self._tasks.append(Task(self, lambda: work(*arguments)))
        return self._tasks[-1]

    def turn(self):
        self._host.check_alive()
        if self._tasks:
            task = self._tasks.pop(0)
            try:
                task.set_result(task.work())
            except Exception as error:
                task.set_exception(error)
            self._host.after_task()

    def shutdown(self, wait=True, cancel_futures=False):
        while wait and self._tasks and not cancel_futures and not self._host.is_dead:
            self.turn()
        self._tasks.clear()


class Thread:
    """It runs only while the thread that gave it the turn waits, and gives the turn back when it waits itself."""

    def __init__(self, host, target, args=(), **_):
        self._host, self._work, self._is_alive = host, lambda: target(*args), False
        self._go, self._paused = threading.Semaphore(0), threading.Semaphore(0)

    def start(self):
        self._is_alive = True
        self._host.workers.append(self)
        threading.Thread(target=self._run, daemon=True).start()

    def is_alive(self):
        return self._is_alive

    def turn(self):
        if self._is_alive:
            self._go.release()
            self._paused.acquire()

    def join(self, timeout=None):
        for _ in itertools.count() if timeout is None else range(_TURNS_OF_A_WAIT):
            if not self._is_alive:
                break
            self.turn()
        self._host.check_alive()

    def pause(self):
        self._paused.release()
        self._go.acquire()
        self._host.check_alive()

    def _run(self):
        self._host.own.thread = self
        self._go.acquire()
        try:
            with contextlib.suppress(Crash):
                self._host.check_alive()
                self._work()
        finally:
            self._is_alive = False
            self._paused.release()


class Event(threading.Event):
    def __init__(self, host):
        super().__init__()
        self._host = host

    def wait(self, timeout=None):
        if not self.is_set():
            self._host.own.thread.pause()
        return self.is_set()


class Host:
    def __init__(self, monkeypatch):
        self.clock, self.own, self.workers = Clock(), threading.local(), []
        self.is_dead, self._changes_left, self.after_task = False, None, None
        self.has_no_room = False
        """For a checkpoint in the run folder."""
        # A module that was first imported later would keep the replacements after the test.
        for module in pkgutil.walk_packages(trainer.__path__, f"{trainer.__name__}."):
            importlib.import_module(module.name)
        self._take_turns(monkeypatch)
        self._guard_files(monkeypatch)
        _leave_out_what_is_slow(monkeypatch)

    def _take_turns(self, monkeypatch):
        turns = {"Thread": lambda **named: Thread(self, **named), "Event": lambda: Event(self)}
        threads, idle = (
            SimpleNamespace(**vars(threading) | turns),
            SimpleNamespace(start=int, cancel=int, arm=id, close=int),
        )
        replace_everywhere(monkeypatch, threading, threads, "longstride.trainer.metrics.")
        replace_everywhere(monkeypatch, time, self.clock, "longstride.trainer.")
        for module in (save, archiver):
            monkeypatch.setattr(module, "ThreadPoolExecutor", lambda *_: Pool(self))
        monkeypatch.setattr(threading, "Timer", lambda *_: idle)
        monkeypatch.setattr(phase_tracker, "Watchdog", lambda *_: idle)
        monkeypatch.setattr(files, "_each", lambda action, names: list(map(action, names)))
        monkeypatch.setattr(storage, "within", lambda seconds, what, action: action())
        monkeypatch.setattr(stop_requests, "_LOOK_EVERY", 0)
        monkeypatch.setattr(stop_requests, "os", SimpleNamespace(**vars(os) | {"write": lambda *_: None}))  # Hushed.

    def _guard_files(self, monkeypatch):
        def open_file(path, mode="r", *more, **named):
            return (read if "r" in mode else write)(path, mode, *more, **named)

        read, write = io.open, self._guarded(io.open)
        monkeypatch.setattr(io, "open", open_file)
        for name in ("replace", "rename", "mkdir", "unlink", "rmdir", "ftruncate"):
            monkeypatch.setattr(os, name, self._guarded(getattr(os, name)))

    @contextlib.contextmanager
    def job(self, after_task):
        """At its end the process is gone, with whatever its threads had still to do."""
        self.own.thread, self.after_task, self.has_no_room = "main", after_task, False
        try:
            yield
        finally:
            self.is_dead = True
            for worker in self.workers:
                if isinstance(worker, Thread):
                    worker.turn()
            self.own.thread, self.workers, self.is_dead, self._changes_left = None, [], False, None
            self.clock.sleep(60)

    def give_turns(self, dice, chance):
        for worker in dice.sample(self.workers, len(self.workers)):
            if dice.random() < chance:
                worker.turn()
        self.check_alive()

    def kill_after(self, changes):
        self._changes_left = changes

    def check_alive(self):
        if self.is_dead:
            raise Crash

    def _guarded(self, change):
        def guarded(*arguments, **named):
            if getattr(self.own, "thread", None):  # The data's threads, and Orbax's, are left alone.
                if self._changes_left is not None:
                    self.is_dead |= self._changes_left <= 0
                    self._changes_left -= 1
                self.check_alive()
                if self.has_no_room and ".longstride-writing-" in str(arguments[0]) and change is _MKDIR:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return change(*arguments, **named)

        return guarded


def _leave_out_what_is_slow(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(yaml, "safe_dump", lambda values, **_: json.dumps(values))  # It is YAML too.
    monkeypatch.setattr(metadata, "entry_points", functools.cache(metadata.entry_points))
    replace_everywhere(monkeypatch, check_install, lambda **_: None)
    for function in (TypeAdapter, canonical_identity):
        replace_everywhere(monkeypatch, function, functools.cache(function), "longstride.data.corpus.")
