"""Records a profiler trace of a range of steps, for TensorBoard's profile plugin or Perfetto."""

import logging
from pathlib import Path
from typing import Any

import jax

from longstride.trainer.callbacks.base import Callback, CallbackContext
from longstride.trainer.distributed.stop_requests import TRACE_FILE, RequestFile

log = logging.getLogger(__name__)


class Profiler(Callback):
    """Traces rank 0 into `RUN/trace`, from `xla.trace_from` or on request. It costs nothing at other times."""

    def __init__(self, context: CallbackContext) -> None:
        config = context.schedule.config
        first = config.xla.trace_from
        self._steps = range(0) if first is None else range(first, first + config.xla.trace_steps)
        self._folder = Path(config.run.dir) / "trace"
        self._request, self._length = RequestFile(Path(config.run.dir, TRACE_FILE)), config.xla.trace_steps
        self._recording, self._expect_delay = False, context.expect_delay
        self._asked = range(0)

    def before_step(self, step: int, state: Any) -> None:
        if not self._recording and self._request.is_waiting():
            self._request.take()
            self._asked = range(step, step + self._length)
        if step not in self._steps and step not in self._asked:
            self.close(state)
        elif not self._recording:
            self._expect_delay()
            jax.block_until_ready(state)
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # Tracing every Python call would slow down what is being measured.
            jax.profiler.start_trace(self._folder, profiler_options=options)
            self._recording = True

    def close(self, state: Any = None) -> None:
        if self._recording:
            self._recording = False
            self._expect_delay()
            jax.block_until_ready(state)
            jax.profiler.stop_trace()
            log.info(f"Wrote a profiler trace to {self._folder}")
            self._request.finish()
