"""Tracks the training thread's phase, for the watchdog, the supervisor and the goodput ledger."""

import contextlib
import faulthandler
import os
import time
from collections.abc import Iterator
from pathlib import Path

from longstride.trainer.config import Config
from longstride.trainer.distributed.heartbeat import HEARTBEAT_FILE_VARIABLE, STACKS_SIGNAL, Heartbeat, write_heartbeat
from longstride.trainer.distributed.rank_info import find_rank_info
from longstride.trainer.distributed.watchdog import Watchdog
from longstride.trainer.metrics.events import Events
from longstride.trainer.metrics.goodput_recorder import GoodputRecorder
from longstride.trainer.parallel.setup import expects_gpu

_STDERR = 2
_EXIT_SECONDS = 120.0
_JOIN_MARGIN = 60.0
_UNSETTLING = ("compile", "restore", "finish", "exit")
"""After these phases, earlier steps say nothing of how long the next may take."""
_SETTLING_STEPS, _REGULAR_STEPS = 3, 10
_PACE_DECAY = 0.998
_NEW_PROGRAM = "/jax/core/compile/backend_compile_duration"
"""JAX reports this for each program that it has compiled, or loaded from the cache."""


class PhaseTracker:
    """Each phase has a deadline, which starts again at every change of phase and at every finished step.

    Under a supervisor the host's agent enforces it, so that all ranks show their stacks before any is ended.
    """

    def __init__(self, config: Config) -> None:
        deadlines = config.launch.deadlines
        self._deadlines = {name: float(seconds) for name, seconds in deadlines}
        # A rank may wait for rank 0, and then for the others. Leave the rendezvous time to name the missing ranks.
        self._deadlines |= {"join": 2 * deadlines.join + _JOIN_MARGIN, "exit": _EXIT_SECONDS}
        self._run_dir, self._rank = Path(config.run.dir), find_rank_info(os.environ).rank
        self._phases = ["start"]
        self._heartbeat = Heartbeat("start", deadlines.start)
        self._goodput = GoodputRecorder("start")
        self._beaten, self._pace, self._regular_steps = time.monotonic(), 0.0, 0
        self._batch_began: float | None = None
        self._on_gpu, self._is_listening = expects_gpu(), False
        self._heartbeat_file: int | None = None
        self._watchdog: Watchdog | None = None
        if path := os.environ.get(HEARTBEAT_FILE_VARIABLE):
            self._heartbeat_file = os.open(path, os.O_WRONLY)
            faulthandler.register(STACKS_SIGNAL, file=_STDERR)
        else:
            self._watchdog = Watchdog(self._rank, lambda: self._heartbeat)
        if not faulthandler.is_enabled():
            faulthandler.enable(file=_STDERR)
        self._beat()

    def begin(self, events: Events, step: int) -> None:
        """Note that the state after `step` is restored and training begins. It is called again after a rewind."""
        if self._on_gpu and not self._is_listening:
            import jax.monitoring

            jax.monitoring.register_event_duration_secs_listener(self._note_program)
            self._is_listening = True
        self._phases[0] = "step"
        self._heartbeat = self._heartbeat._replace(step=step, resumed=step)
        self._beat()
        if self._rank == 0:
            self._goodput.begin(events, self._run_dir, step)

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._phases.append(name)
        self._beat()
        if name == "data":
            self._batch_began = self._beaten
        try:
            yield
        finally:
            self._phases.pop()
            self._beat()

    def note_launch(self) -> None:
        """Note that a step is about to launch. The time since the rank asked for its batch counts as its own."""
        if self._batch_began is not None:
            own, self._batch_began = self._heartbeat.own + time.monotonic() - self._batch_began, None
            self._heartbeat = self._heartbeat._replace(own=own)

    @property
    def own_seconds(self) -> float:
        return self._heartbeat.own

    def expect_delay(self) -> None:
        """This rank may now take much longer than its steps do, so only the fixed deadlines hold for a while."""
        self._regular_steps, self._heartbeat = 0, self._heartbeat._replace(pace=None)
        if self._heartbeat_file is not None:
            write_heartbeat(self._heartbeat_file, self._heartbeat)

    def note_probe(self, probe: tuple[float, float] | None) -> None:
        self._heartbeat = self._heartbeat._replace(probe=probe)

    def step_done(self, step: int) -> None:
        self._regular_steps += 1
        self._pace *= _PACE_DECAY
        self._heartbeat = self._heartbeat._replace(step=step)
        self._beat()

    def close(self, outcome: str) -> None:
        if self._phases[0] == "exit":
            return
        self._beat()
        self._goodput.close(outcome)
        self._phases[:] = ["exit"] * len(self._phases)
        self._heartbeat = self._heartbeat._replace(outcome=outcome)
        self._beat()
        if self._is_listening:
            import jax.monitoring

            jax.monitoring.unregister_event_duration_listener(self._note_program)
        if self._watchdog:
            self._watchdog.close()
        if self._heartbeat_file is not None:
            os.close(self._heartbeat_file)
        self._watchdog = self._heartbeat_file = None

    def _note_program(self, event: str, duration_secs: float, **_: str | int) -> None:
        """A new program's first run may start NCCL for another group of GPUs, which can delay steps by minutes."""
        if event == _NEW_PROGRAM:
            self._regular_steps = 0

    def _deadline(self, phase: str) -> float:
        may_start_nccl = self._on_gpu and phase in ("step", "data") and self._regular_steps < _SETTLING_STEPS
        return max(self._deadlines[phase], self._deadlines["start"] if may_start_nccl else 0)

    def _beat(self) -> None:
        phase, before, self._beaten = self._phases[-1], self._beaten, time.monotonic()
        if phase in _UNSETTLING:
            self._regular_steps, self._pace = 0, 0.0
        elif self._heartbeat.phase in ("step", "data") and self._regular_steps > _SETTLING_STEPS:
            self._pace = max(self._pace, self._beaten - before)
        self._heartbeat = self._heartbeat._replace(
            phase=phase,
            deadline=self._deadline(phase),
            serial=self._heartbeat.serial + 1,
            pace=self._pace if self._regular_steps >= _REGULAR_STEPS else None,
        )
        self._goodput.note(phase, self._heartbeat.step)
        if self._watchdog:
            self._watchdog.arm(self._heartbeat)
        if self._heartbeat_file is not None:
            write_heartbeat(self._heartbeat_file, self._heartbeat)
