"""Scalars for TensorBoard, in `RUN/tensorboard`."""

import logging
import time
from pathlib import Path
from typing import Any

from longstride.trainer.drift import flatten
from longstride.trainer.events import Record

log = logging.getLogger(__name__)
_NOT_CURVES = ("step", "time", "version")
_FLUSH_SECONDS = 10.0


class TensorBoard:
    """Tells TensorBoard to forget what an earlier start logged after `step`."""

    def __init__(self, run_dir: Path, step: int) -> None:
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto import event_pb2

        folder = run_dir / "tensorboard"
        folder.mkdir(exist_ok=True)
        self._event = event_pb2.Event
        self._writer: Any = EventsWriter(str(folder / "events"), f".{time.time_ns()}")
        self._flushed = time.monotonic()
        self._write(self._event(step=step + 1, session_log={"status": event_pb2.SessionLog.START}))

    def add(self, group: str, record: Record) -> None:
        values = [
            {"tag": f"{group}/{key.replace('.', '/')}", "simple_value": value}
            for key, value in flatten(record)
            if isinstance(value, int | float) and key not in _NOT_CURVES
        ]
        self._write(self._event(step=record["step"], summary={"value": values}))

    def close(self) -> None:
        self._flushed = -_FLUSH_SECONDS
        self._write(self._event())
        if self._writer is not None:
            self._writer.close()

    def _write(self, event: Any) -> None:
        if self._writer is None:
            return
        event.wall_time = time.time()
        try:
            self._writer.write_event(event)
            if time.monotonic() - self._flushed >= _FLUSH_SECONDS:
                self._writer.flush()
                self._flushed = time.monotonic()
        except OSError as error:
            log.error("TensorBoard's file cannot be written, and is given up until the next start: %s", error)
            self._writer = None
