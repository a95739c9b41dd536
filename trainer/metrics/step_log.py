"""Writes and reads `metrics.jsonl` and `eval.jsonl`, which have at most one record for each step."""

import contextlib
import itertools
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from longstride.data.base.storage import Folder
from longstride.trainer.metrics.events import Record, decode_record, encode_record
from longstride.trainer.metrics.fields import is_sound_step
from longstride.trainer.metrics.sinks import Group, Sink, SinkContext

log = logging.getLogger(__name__)
METRICS_FILE = "metrics.jsonl"
EVAL_FILE = "eval.jsonl"
_BLOCK_BYTES = 1 << 16


class JsonLines(Sink):
    essential = True

    def __init__(self, context: SinkContext) -> None:
        run_dir, kept = context.run_dir, context.abandoned_records
        kept = None if kept is None or kept.exists() else kept  # They show why the run had to go back.
        self._logs = {"train": StepLog(run_dir / METRICS_FILE, context.step, kept)}
        if context.config.eval.enabled or (run_dir / EVAL_FILE).exists():
            self._logs["eval"] = StepLog(run_dir / EVAL_FILE, context.step)

    def write(self, group: Group, record: Record) -> None:
        self._logs[group].append(record)

    def sync(self) -> None:
        self._logs["train"].sync()

    def close(self) -> None:
        for step_log in self._logs.values():
            step_log.close()


class StepLog:
    """Opening it cuts off the records after `step`, which are about to be made again, and copies them to `kept`.

    A full disk does not stop training: records wait in memory until they can be written.
    """

    def __init__(self, path: Path, step: int, kept: Path | None = None) -> None:
        self._path, self._file = path, path.open("a+b", buffering=0)
        self._unwritten = bytearray()
        end, _ = _end_of_step(self._file.fileno(), step)
        if kept:
            self._file.seek(end)
            _keep(iter(lambda: self._file.read(_BLOCK_BYTES), b""), kept)
        self._file.truncate(end)

    def append(self, record: Record) -> None:
        was_behind = bool(self._unwritten)
        self._unwritten += encode_record(record)
        try:
            while self._unwritten:
                del self._unwritten[: self._file.write(self._unwritten)]
        except OSError as error:
            if not was_behind:
                log.warning("%s cannot be written, so its records are held back: %s", self._path, error.strerror)

    def sync(self) -> None:
        """Flushes to storage. Called before a save, so that every saved step has its records."""
        try:
            os.fsync(self._file.fileno())
        except OSError as error:
            log.warning("%s cannot be flushed: %s", self._path, error.strerror)

    def close(self) -> None:
        self._file.close()


def has_record(path: Path, step: int) -> bool:
    with path.open("rb") as file:
        return _end_of_step(file.fileno(), step)[1] == step


def last_record(path: Path, step: int) -> Record | None:
    """The last record up to `step`, or None if the file has none or cannot be read."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        sound = (record for _, record in _backwards(file.fileno()) if is_sound_step(record))
        return next((record for record in sound if record["step"] <= step), None)
    return None


def records_after(path: Path, step: int) -> Iterator[Record]:
    """Yields the records after `step`. The file may be growing, or missing."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(_end_of_step(file.fileno(), step)[0] if step > 0 else 0)
        whole_lines = itertools.takewhile(lambda line: line.endswith(b"\n"), file)
        yield from filter(is_sound_step, filter(None, map(decode_record, whole_lines)))


def last_step_made_by(path: Path, step: int, time: float) -> int:
    """The last step up to `step` whose record was made no later than `time`, or 0."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        for _, record in _backwards(file.fileno()) if step else ():
            if is_sound_step(record) and record["step"] <= step and (record.get("time") or 0) <= time:
                return int(record["step"])
    return 0


def _end_of_step(descriptor: int, step: int) -> tuple[int, int | None]:
    """Where the last whole record of a step up to `step` ends, and its step."""
    steps = ((end, record.get("step")) for end, record in _backwards(descriptor))
    return next(((end, found) for end, found in steps if isinstance(found, int) and found <= step), (0, None))


def _backwards(descriptor: int) -> Iterator[tuple[int, Record]]:
    """Yields each whole line's end offset and record, last line first, so that a long file costs no more."""
    start, rest = os.fstat(descriptor).st_size, b""
    while start:
        size = min(start, max(_BLOCK_BYTES, len(rest)))
        start -= size
        block = os.pread(descriptor, size, start) + rest
        first = block.find(b"\n") + 1 if start else 0  # What is before it belongs to a line that begins earlier.
        *lines, torn = block[first:].split(b"\n")
        end, rest = start + len(block) - len(torn), block[:first]
        for line in reversed(lines):
            yield end, decode_record(line) or {}
            end -= len(line) + 1


def _keep(blocks: Iterator[bytes], path: Path) -> None:
    try:
        Folder(str(path.parent)).write_blocks(path.name, blocks)
    except OSError as error:
        log.warning("The metrics of the abandoned steps cannot be kept in %s: %s", path, error.strerror)
