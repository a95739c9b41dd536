"""Shows a run's progress: a bar on a terminal, and plain lines anywhere else."""

import logging
import math
import sys
import time
from collections import deque

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from longstride.data.base.units import format_count, format_seconds
from longstride.trainer.metrics.events import Record
from longstride.trainer.metrics.sinks import Group, Sink, SinkContext

log = logging.getLogger(__name__)
_WINDOW = 30


class ProgressDisplay(Sink):
    def __init__(self, context: SinkContext) -> None:
        step, last_step = context.step, context.last_step
        self._last_step, self._last_tokens, self._line_every = last_step, context.last_tokens, context.config.log.every
        self._recent: deque[Record] = deque(maxlen=_WINDOW)
        self._last_line = -math.inf
        self._bar: Progress | None = None
        if sys.stderr.isatty() and step < last_step:
            columns = (BarColumn(bar_width=20), MofNCompleteColumn(), TextColumn("{task.description}", markup=False))
            self._bar = Progress(*columns, console=Console(stderr=True), refresh_per_second=4)
            self._task = self._bar.add_task("compiling", total=last_step, completed=step)
            self._bar.start()

    def write(self, group: Group, record: Record) -> None:
        if group != "train":
            return
        self._recent.append(record)
        if self._bar is not None:
            self._bar.update(self._task, completed=record["step"], description=self._describe(record))
        elif record["step"] == self._last_step or time.monotonic() - self._last_line >= self._line_every:
            self._last_line = time.monotonic()
            log.info("step %d/%d  %s", record["step"], self._last_step, self._describe(record))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()

    def _describe(self, record: Record) -> str:
        rate = self._mean("tokens_per_second")
        mfu = "" if record["mfu"] is None else f"  MFU {self._mean('mfu'):.1%}"
        left = format_seconds((self._last_tokens - record["tokens"]) / rate)
        return f"loss {record['loss']:.4f}  {format_count(rate)} tokens/s{mfu}  {left} left"

    def _mean(self, rate: str) -> float:
        """The mean over the recent steps, weighted by their duration."""
        seconds = sum(record["step_seconds"] for record in self._recent)
        return float(sum(record[rate] * record["step_seconds"] for record in self._recent) / seconds)
