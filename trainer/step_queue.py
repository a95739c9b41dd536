"""Launches steps without waiting for them, and hands their results back a fixed number of steps later."""

import contextlib
import functools
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from longstride.data.batch import Batch
from longstride.trainer.config import Config
from longstride.trainer.distributed.compilation_cache import compiling_first
from longstride.trainer.distributed.gauges import Gauges, Readings
from longstride.trainer.distributed.health import PROBE_EVERY, DeviceProbe
from longstride.trainer.distributed.phase_tracker import PhaseTracker
from longstride.trainer.engine.training_spec import training_spec
from longstride.trainer.model.attention import crowded_rows
from longstride.trainer.replay.spot_checks import SpotChecks
from longstride.trainer.run.diagnostics import make_diagnostics
from longstride.trainer.state import TrainState
from longstride.trainer.step import StepMetrics, compile_step, has_crowded_rows, place_requests

FORESIGHT = 3
"""Each step reports whether the batch this many steps ahead is crowded, so that all hosts choose the same program."""
_CROWDED = 128
"""A bit that travels with the requests. It says that a row has more documents than one call of cuDNN takes."""
_Program = tuple[tuple[int, ...], bool]
"""What selects a compiled step: the batch's shape, and whether the batch has crowded rows."""


@dataclass
class Launched:
    step: int
    metrics: Any
    """`StepMetrics`: on the devices at first, and NumPy's once it is handed back."""
    data_wait: float
    seconds: float | None = None
    """The time from the end of the previous step to the end of this one. None while this one is running."""
    readings: Readings | None = None


class StepQueue:
    def __init__(
        self, config: Config, mesh: Mesh, tracker: PhaseTracker, checks: SpotChecks, probe: DeviceProbe | None = None
    ) -> None:
        self.spot_checks = checks
        self._config, self._mesh, self._tracker, self._probe = config, mesh, tracker, probe
        self._spec = training_spec(config, mesh)
        self._ahead: dict[_Program, Future[Any]] = {}
        self._compiled: dict[_Program, Any] = {}
        self._diagnostics: dict[_Program, Any] = {}
        self._is_crowded: dict[int, bool] = {}
        self._on_devices = functools.lru_cache(maxsize=8)(functools.partial(place_requests, mesh))
        self._gauges = Gauges(lambda: tracker.own_seconds, _peak_memory)
        self._in_flight: deque[Launched] = deque()
        self._clock = time.perf_counter()

    @contextlib.contextmanager
    def compiling(self, shape: tuple[int, int]) -> Iterator[None]:
        """Compile the step for this shape while the block runs. An error is raised only if the shape is launched."""
        compile = functools.partial(compile_step, self._config, self._mesh, shape, crowded=False)
        with compiling_first(compile, lambda: self._tracker.phase("compile")) as self._ahead[shape, False]:
            yield

    def launch(
        self,
        step: int,
        state: TrainState,
        batch: Batch,
        lr: float,
        requests: int,
        data_wait: float,
        diagnose: bool = False,
        upcoming: np.ndarray | None = None,
    ) -> TrainState:
        """`upcoming` has this process's segment ids for the step `FORESIGHT` later, if that step will be taken."""
        self._tracker.note_launch()
        if self._probe and step % PROBE_EVERY == 0:
            self._stamp(wait=True)
            self._tracker.note_probe(self._probe.measure())
        if self._spec.caps_documents and (upcoming is None or crowded_rows(self._spec, upcoming)):
            requests |= _CROWDED
        if (crowded := self._is_crowded.pop(step, None)) is None:  # The first few steps have had no report.
            crowded = has_crowded_rows(self._spec, batch)
        arguments = (state, batch, np.float32(lr), self._on_devices(requests | self._gauges.bits()))
        if (program := (batch.tokens.shape, crowded)) not in self._compiled:
            self._stamp(wait=True)
            with self._tracker.phase("compile"):
                ahead = self._ahead.pop(program, None)
                compile = functools.partial(compile_step, self._config, self._mesh, program[0], crowded=crowded)
                self._compiled[program], remat = ahead.result() if ahead else compile()
                if self._config.log.layer_norms_every != "never":
                    diagnostics = make_diagnostics(self._config, self._mesh, remat)
                    self._diagnostics[program] = diagnostics.lower(*arguments).compile()
            self._clock = time.perf_counter()
        if not self._in_flight:  # What went before, a save or an evaluation, is no part of this step.
            self._clock = max(self._clock, time.perf_counter() - data_wait)
        layer_norms = self._diagnostics[program](*arguments) if diagnose else None

        def run(state: TrainState, batch: Batch) -> tuple[TrainState, StepMetrics]:
            return self._compiled[program](state, batch, *arguments[2:])  # type: ignore[no-any-return]

        if self.spot_checks.is_due(step):
            self._stamp(wait=True)
            with self._tracker.phase("evaluate"):
                result = self.spot_checks.replay(step, run, state, batch)
        else:
            result = run(state, batch)
        state, metrics = result[0], result[1]._replace(layer_norms=layer_norms)
        for value in jax.tree.leaves(metrics):
            value.copy_to_host_async()
        self._in_flight.append(Launched(step, metrics, data_wait))
        return state

    def results(self, leave: int) -> Iterator[Launched]:
        """Wait for all but the newest `leave` steps, which keep the devices busy meanwhile."""
        while len(self._in_flight) > leave:
            self._in_flight[0].metrics.loss.block_until_ready()
            self._stamp(wait=False)
            launched = self._in_flight.popleft()
            metrics = jax.device_get(launched.metrics)
            self._is_crowded[launched.step + FORESIGHT] = bool(metrics.requests & _CROWDED)
            launched.metrics = metrics._replace(requests=metrics.requests & (_CROWDED - 1))
            launched.readings = Readings.decode(int(metrics.requests))
            self.spot_checks.observe(launched.step, launched.metrics)
            yield launched
        self._stamp(wait=False)

    def abandon(self) -> None:
        """Let the steps in flight end, and drop their results."""
        self._stamp(wait=True)
        self._in_flight.clear()
        self._is_crowded.clear()

    def _stamp(self, *, wait: bool) -> None:
        """Records the duration of each step that has ended. Steps that are seen to end together share the time."""
        if wait:
            jax.block_until_ready([launched.metrics for launched in self._in_flight])
        ended = [step for step in self._in_flight if step.seconds is None and step.metrics.loss.is_ready()]
        if ended:
            before, self._clock = self._clock, time.perf_counter()
            for launched in ended:
                launched.seconds = (self._clock - before) / len(ended)


def _peak_memory() -> int | None:
    """The peak memory in use on this process's fullest device. None on a CPU, which does not report it."""
    return max((device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in jax.local_devices()) or None
