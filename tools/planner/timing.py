"""Works out how long a run takes: its training speed, and then the time lost to saves and failures."""

import math
from dataclasses import dataclass, replace

import numpy as np

from longstride.data.base.units import Span
from longstride.tools.compile.timeline import StepTime
from longstride.tools.planner.inputs import Inputs
from longstride.tools.planner.layouts import step_time
from longstride.tools.planner.machine import Machine
from longstride.tools.planner.measured import Measurements, first
from longstride.tools.planner.waste import SaveModel, SaveTimes
from longstride.tools.planner.workload import Workload
from longstride.trainer.config import Config
from longstride.trainer.costs.weight_groups import muon_flops

DAY = 86400.0
DEFAULT_MFU = 0.4
"""The MFU assumed for a device that has no published rates."""
SHORTEST_DEFAULT_STEP = 0.05
"""A small model does not reach the default MFU, since its step is mostly overhead."""


@dataclass(frozen=True)
class Timing:
    training_seconds: float
    """The whole run's time if there were no saves and no failures."""
    step_seconds: float
    interval: float
    """The training time between two saves, as `checkpoint.every` has it."""
    saves: int
    saves_a_day: float
    wall_seconds: float
    local_interval: float | None
    wall_seconds_range: tuple[float, float] | None = None
    """The best and the worst case, if the speed is an estimate."""


def choose_timing(
    config: Config,
    workload: Workload,
    machine: Machine,
    saving: SaveTimes,
    measurements: Measurements,
    inputs: Inputs,
    compiled: StepTime | None,
) -> Timing:
    """Time the run at a measured speed, else at `compile`'s estimate, else at `cluster.mfu`, else at our estimate."""
    cluster, flops = config.cluster, workload.flops / machine.devices
    peak, muon = machine.peak_flops, muon_flops(config, machine.devices)

    def at_mfu(mfu: float, origin: str) -> float:
        """The training time at this MFU. MFU leaves out Muon's matmuls, so they are added at the same FLOP/s."""
        rate = (peak or 0) * inputs.assumed("MFU", "share", mfu, origin)
        extra = muon and inputs.assumed("Muon's time in a step", "seconds", muon / rate, "its FLOPs at that MFU")
        return flops / rate + workload.steps * extra

    def estimated(seconds: list[float], origin: str) -> Timing:
        """`seconds` has the training time in the likely, the best and the worst case."""
        if machine.target and machine.devices > machine.target.nvlink_domain:
            inputs.assumed("Network, for each GPU", "bytes/s", cluster.network, "cluster.network")
        inputs.assumed("MFU", "share", flops / (peak or math.inf) / seconds[0], origin)
        likely, best, worst = (time_run(config, workload, saving, each) for each in seconds)
        return replace(likely, wall_seconds_range=(best.wall_seconds, worst.wall_seconds))

    if measured := first(measurements, "model_flops"):
        seconds = flops / measured[0]
        inputs.choose(
            "Pace of a device", "flop/s", measured=measured, stated=(cluster.mfu, "cluster.mfu"), default=measured
        )
    elif compiled and peak:
        seconds_at = [flops / peak / mfu for mfu in (compiled.mfu, *compiled.mfu_range)]
        return estimated(seconds_at, "the estimate of longstride compile")
    elif cluster.mfu and peak:
        seconds = at_mfu(cluster.mfu, "cluster.mfu")
    elif target := machine.target:
        times = [step_time(config, target, machine.axes, shape) for shape in workload.shapes]
        steps = np.array(workload.steps_by_shape, float)
        seconds_at = (steps @ [(time.step_seconds, *time.step_seconds_range) for time in times]).tolist()
        return estimated(seconds_at, "estimated from published rates; or set cluster.mfu")
    elif cluster.deadline and not cluster.gpu_tflops:  # Nothing says how fast this device trains.
        seconds = training_time_within(cluster.deadline, config, workload, saving)
        inputs.assumed("Pace of a device", "flop/s", flops / seconds, "just meets cluster.deadline; or set cluster.mfu")
    elif peak and flops / peak / DEFAULT_MFU >= SHORTEST_DEFAULT_STEP * workload.steps:
        seconds = at_mfu(DEFAULT_MFU, "default; set cluster.mfu")
    else:
        origin = "default for a small model; set cluster.mfu"
        seconds = workload.steps * inputs.assumed("Time of a step", "seconds", SHORTEST_DEFAULT_STEP, origin)
    return time_run(config, workload, saving, seconds)


def time_run(config: Config, workload: Workload, times: SaveTimes, training_seconds: float) -> Timing:
    step_seconds = training_seconds / workload.steps

    def interval_of(every: Span | str, saving: SaveModel) -> float:
        if isinstance(every, Span):
            seconds_in = {"seconds": 0.001, "steps": step_seconds, "tokens": training_seconds / workload.tokens}
            asked = every.amount * seconds_in[every.unit]
        else:
            asked = saving.best_interval if every == "auto" else training_seconds
        return min(max(asked, step_seconds), training_seconds)

    local = interval_of(config.checkpoint.local.every, times.local_tier(times.local)) if times.local else None
    saving = at_local_interval(times, local).asynchronous()
    interval = interval_of(config.checkpoint.every, saving)
    saves, wall_seconds = count_saves(saving, interval, training_seconds), training_seconds / saving.goodput(interval)
    return Timing(training_seconds, step_seconds, interval, *saves, wall_seconds, local)


def at_local_interval(times: SaveTimes, interval: float | None) -> SaveTimes:
    return replace(times, local=times.local and replace(times.local, interval=interval))


def count_saves(saving: SaveModel, interval: float, training_seconds: float) -> tuple[int, float]:
    """The number of saves in the whole run, and in a day with no failure."""
    saves = math.ceil(round(training_seconds / interval, 6))
    return saves, min(saves, DAY / max(interval, saving.busy))


def training_time_within(deadline: float, config: Config, workload: Workload, saving: SaveTimes) -> float:
    """The longest training time that meets the deadline. It bisects, since the waste may depend on the speed."""
    low, high = deadline * 1e-6, deadline
    for _ in range(60):
        middle = (low + high) / 2
        if time_run(config, workload, saving, middle).wall_seconds <= deadline:
            low = middle
        else:
            high = middle
    return low
