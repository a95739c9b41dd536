"""Works out what saves and failures cost on one cluster, and compares the ways of saving."""

from dataclasses import dataclass

from longstride.data.base.units import format_bytes, format_seconds
from longstride.tools.planner.inputs import Inputs
from longstride.tools.planner.machine import Machine
from longstride.tools.planner.measured import Measurements, first
from longstride.tools.planner.storage import acceptance_target, cold_start_rate, write_rate_needed
from longstride.tools.planner.timing import DAY, Timing, at_local_interval, count_saves
from longstride.tools.planner.waste import LocalTimes, SaveModel, SaveTimes
from longstride.tools.planner.workload import Workload
from longstride.trainer.config import Config
from longstride.trainer.config.checkpoint import CheckpointConfig
from longstride.trainer.config.cluster import FailureRecord

DEFAULT_RATE = 1e9
LLAMA_3_FAILURES = FailureRecord(count=419, time=54 * DAY, gpus=16_384)
STORE_FACTORS = (2, 4, 10)
_COPY_RATE = 10e9
"""Bytes a second from a device to its host."""
_SAVE_OVERHEAD = 1.0
_HOST_RATE = 1e9
"""Bytes a second at which a process writes or reads its local tier."""
_LOST_WITH_ONE_COPY = 0.5
"""A guess at the share of failures that lose a whole host, and with it an only local copy."""


@dataclass(frozen=True)
class StoreRates:
    read_rate: float
    write_rate: float


@dataclass(frozen=True)
class Strategy:
    """A way of saving at an interval. A cost is the wasted share of the planned run's bill."""

    stall: float
    interval: float
    first_order_waste: float
    first_order_cost: float
    waste: float
    cost: float
    written_a_day: float


@dataclass(frozen=True)
class FasterStore:
    """Dollars saved by a store that is this many times faster, with both at their best interval."""

    factor: float
    write_rate: float
    synchronous: float
    asynchronous: float


@dataclass(frozen=True)
class Saving:
    times: SaveTimes
    configured: Strategy
    asynchronous: Strategy
    synchronous: Strategy
    faster_stores: list[FasterStore]


def choose_save_times(
    config: Config, workload: Workload, machine: Machine, size: int, measurements: Measurements, inputs: Inputs
) -> tuple[StoreRates, SaveTimes]:
    cluster, timed = config.cluster, _of_this_size(measurements, size, inputs)
    usual = "default: the target, or 1 GB/s"
    read_rate = inputs.choose(
        "Read rate",
        "bytes/s",
        measured=first(measurements, "read_rate"),
        stated=(cluster.storage.read, "cluster.storage.read"),
        default=(max(acceptance_target(cold_start_rate(config, workload, size)), DEFAULT_RATE), usual),
    )
    written = first(timed, "write_seconds")
    write_rate = inputs.choose(
        "Write rate",
        "bytes/s",
        measured=written and (size / written[0], written[1]),
        stated=(cluster.storage.write, "cluster.storage.write"),
        default=(max(acceptance_target(write_rate_needed(config, size)), DEFAULT_RATE), usual),
    )
    stall = inputs.choose(
        "Stall of a save",
        "seconds",
        measured=first(timed, "save_stall_seconds"),
        stated=(cluster.save_stall, "cluster.save_stall"),
        default=(_SAVE_OVERHEAD + size / machine.devices / _COPY_RATE, "default: 1 s and a copy at 10 GB/s a device"),
    )
    write, read = size / write_rate, size / read_rate
    usable = inputs.choose(
        "Until a save is usable",
        "seconds",
        measured=first(timed, "save_seconds"),
        default=(write + read, "a write and a read"),
    )
    restore = inputs.choose("Restore", "seconds", measured=first(timed, "restore_seconds"), default=(read, "a read"))
    restart = inputs.assumed("Restart", "seconds", cluster.restart, "cluster.restart")
    write = min(write, usable)
    detection = inputs.choose(
        "Until a failure is noticed",
        "seconds",
        stated=(cluster.detection, "cluster.detection"),
        default=(config.launch.heartbeat_timeout, "default: launch.heartbeat_timeout, as for a host that falls silent"),
    )
    mtbf = _choose_mtbf(config, machine.devices, inputs)
    local = _choose_local_times(config, machine, size, timed, inputs) if config.checkpoint.local.dir else None
    times = SaveTimes(stall, write, usable - write, restore, restart, mtbf, detection, local)
    return StoreRates(read_rate, write_rate), times


def _choose_local_times(config: Config, machine: Machine, size: int, timed: Measurements, inputs: Inputs) -> LocalTimes:
    local, each = config.checkpoint.local, size / machine.devices
    held = local_bytes(config, machine, size) / machine.devices
    copied = held / _COPY_RATE + (held - each) / config.cluster.network
    stall = inputs.choose(
        "Stall of a local save",
        "seconds",
        measured=first(timed, "local_stall_seconds"),
        default=(copied, "default: a copy at 10 GB/s a device, and one to a peer at cluster.network"),
    )
    restore = inputs.choose(
        "Local restore",
        "seconds",
        measured=first(timed, "local_restore_seconds"),
        default=(held / _HOST_RATE + copied, "default: a read at 1 GB/s a device, and those copies"),
    )
    lost = local.lost_share if min(local.copies, machine.hosts) > 1 else max(local.lost_share, _LOST_WITH_ONE_COPY)
    origin = "checkpoint.local.lost_share" if lost == local.lost_share else "default for one copy"
    return LocalTimes(
        stall, held / _HOST_RATE, restore, inputs.assumed("Failures that take every copy", "share", lost, origin)
    )


def local_bytes(config: Config, machine: Machine, size: int) -> int:
    """The size of one checkpoint in the local tier, with its copies, over all hosts."""
    return size * min(config.checkpoint.local.copies, machine.hosts)


def compare_saving(times: SaveTimes, store: StoreRates, timing: Timing, size: int, bill: float) -> Saving:
    def at(model: SaveModel, interval: float) -> Strategy:
        first_order, waste = model.first_order_waste(interval), 1 - model.goodput(interval)
        _, saves_a_day = count_saves(model, interval, timing.training_seconds)
        return Strategy(model.stall, interval, first_order, first_order * bill, waste, waste * bill, size * saves_a_day)

    def best(model: SaveModel) -> Strategy:
        return at(model, min(model.best_interval, timing.training_seconds))

    def faster(factor: float) -> FasterStore:
        then = times.faster(factor)
        savings = synchronous.cost - best(then.synchronous()).cost, asynchronous.cost - best(then.asynchronous()).cost
        return FasterStore(factor, factor * store.write_rate, *savings)

    times = at_local_interval(times, timing.local_interval)
    synchronous, asynchronous = best(times.synchronous()), best(times.asynchronous())
    configured = at(times.asynchronous(), timing.interval)
    return Saving(times, configured, asynchronous, synchronous, [faster(factor) for factor in STORE_FACTORS])


def _of_this_size(measurements: Measurements, size: int, inputs: Inputs) -> Measurements:
    """Keep only times measured on a checkpoint of about this size. A small one's times are mostly latency."""
    kept = {}
    for origin, figures in measurements.items():
        if figures.checkpoint_bytes is None:
            continue
        if 0.8 <= figures.checkpoint_bytes / size <= 1.25:
            kept[origin] = figures
        else:
            inputs.warnings.append(
                f"The save times of {origin} are not used: they are for a checkpoint of "
                f"{format_bytes(figures.checkpoint_bytes)}, and this run's has {format_bytes(size)}."
            )
    return kept


def _choose_mtbf(config: Config, devices: int, inputs: Inputs) -> float:
    name, own = "Mean time between failures", config.checkpoint.mean_time_between_failures
    if config.cluster.failures is None and own != CheckpointConfig().mean_time_between_failures:
        return inputs.assumed(name, "seconds", max(own, 0.001), "checkpoint.mean_time_between_failures")
    record = config.cluster.failures or LLAMA_3_FAILURES
    gpus = record.gpus or devices
    seen = f"{record.count:,} in {format_seconds(record.time)} on {gpus:,} GPUs"
    origin = f"cluster.failures: {seen}" if config.cluster.failures else f"Llama 3's {seen}; set cluster.failures"
    return inputs.assumed(name, "seconds", record.time / record.count * gpus / devices, origin)
