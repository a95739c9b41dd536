"""Reads and appends to a run folder's JSON Lines files, above all `events.jsonl`. `event_kinds.py` lists the events."""

import functools
import json
import logging
import math
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from longstride.data.base.errors import InputError
from longstride.data.base.redaction import redact_values
from longstride.trainer.metrics.fields import is_sound, is_sound_event

log = logging.getLogger(__name__)
EVENTS_FILE = "events.jsonl"
Record = dict[str, Any]
T = TypeVar("T")
LISTENERS: list[Callable[[Record], None]] = []
"""Each is called with every event that this process writes, even if the disk is full. It must not block."""


class Events:
    """Appends events from any thread. With no folder it drops them, which is what all ranks but rank 0 do."""

    def __init__(self, run_dir: Path | None) -> None:
        self._path = None if run_dir is None else run_dir / EVENTS_FILE

    def write(self, event: str, /, **fields: Any) -> bool:
        """Returns whether the event is in the file."""
        if self._path is None:
            return False
        record, written = {"event": event, "time": time.time(), **fields}, True
        try:
            append_record(self._path, record)
        except OSError as error:  # A full disk must not stop the run, nor hide the event that tells of it.
            log.warning("The event %s could not be written to %s: %s", event, self._path, error.strerror)
            written = False
        for listen in LISTENERS:
            listen(record)
        return written


def read_events(run_dir: Path) -> list[Record]:
    return list(read_records(run_dir / EVENTS_FILE, is_sound_event))


def encode_record(record: Record) -> bytes:
    """One line of strict JSON: a non-finite number becomes null."""
    return (json.dumps(_finite(record), allow_nan=False) + "\n").encode()


def append_record(path: Path, record: Record) -> None:
    """Append in one write, without secrets. A line that a crash tore is closed first, so that it spoils no other."""
    with path.open("a+b", buffering=0) as file:
        size = file.tell()
        torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
        file.write(b"\n" * torn + encode_record(redact_values(record)))


def read_records(path: Path, accept: Callable[[Record], bool] = is_sound, last_bytes: int = 0) -> Iterator[Record]:
    """Yields the records of a file, or of its `last_bytes`. A missing file has none, and damaged lines are skipped with
    a warning. These files hold no training state, so nothing in them may stop a command."""
    passed_over = 0
    try:
        with path.open("rb") as file:
            if last_bytes and file.seek(max(file.seek(0, os.SEEK_END) - last_bytes, 0)):
                file.readline()
            for line in file:
                if (record := decode_record(line)) is not None and accept(record):
                    yield record
                else:
                    passed_over += line.endswith(b"\n") or not line.startswith(b'{"')  # Not one still being written.
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        warn_once(f"{path} cannot be read, and is passed over: {error.strerror}.")
    if passed_over:
        warn_once(f"{path} has {passed_over:,} damaged or torn lines, which are passed over.")


def read_record(path: Path, accept: Callable[[Record], bool] = is_sound) -> Record | None:
    """Like `read_records`, for a file that is one JSON object."""
    try:
        if (record := decode_record(path.read_bytes())) is not None and accept(record):
            return record
        warn_once(f"{path} is damaged, and is passed over.")
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        warn_once(f"{path} cannot be read, and is passed over: {error.strerror}.")
    return None


def or_else(read: Callable[[], T], default: T) -> T:
    """Returns what `read` returns. If that refuses a file, warns and returns `default`."""
    try:
        return read()
    except (InputError, OSError) as error:
        warn_once(f"{error}\nThat file is passed over.")
        return default


@functools.lru_cache(maxsize=100)
def warn_once(message: str) -> None:
    log.warning("%s", message)


def decode_record(line: bytes) -> Record | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
