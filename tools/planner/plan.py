"""Plans a run's compute, memory, storage and cost, from its config and whatever has been measured. Imports no JAX."""

from dataclasses import asdict, dataclass
from typing import Any

from longstride.tools.compile.timeline import StepTime
from longstride.tools.planner.inputs import Input, Inputs
from longstride.tools.planner.machine import Machine, describe_machine, on_this_gpu
from longstride.tools.planner.measured import Measurements
from longstride.tools.planner.saving import Saving, StoreRates, choose_save_times, compare_saving, local_bytes
from longstride.tools.planner.storage import CUSTOMARY_BYTES, Footprint, Reading, plan_footprint, plan_reading
from longstride.tools.planner.timing import DAY, Timing, choose_timing, training_time_within
from longstride.tools.planner.waste import SaveTimes
from longstride.tools.planner.workload import Workload
from longstride.trainer.config import Config
from longstride.trainer.costs.memory import Memory, checkpoint_bytes, estimate_memory
from longstride.trainer.costs.size import active_parameter_count, parameter_count

_CUSTOMARY_STATE_BYTES = CUSTOMARY_BYTES + 2


@dataclass(frozen=True)
class Compute:
    tokens_per_parameter: float
    flops_6nd: float
    flops: float
    """The FLOPs that MFU counts: forward and backward matmuls, with causal attention halved and no embedding
    look-up."""
    device_flops: float
    """FLOP/s of one device while training."""
    mfu: float | None
    tokens_per_second: float
    device_flops_for_deadline: float | None
    """The FLOP/s that each device needs to meet the deadline, by 6ND and with no downtime."""
    mfu_for_deadline: float | None
    """The MFU that just meets the deadline, allowing for saves and failures."""
    days: float
    days_range: tuple[float, ...] | None
    """The best and the worst case, if the speed is an estimate."""
    cost: float
    customary_state_bytes: int
    """The training state as papers count it, at 16 bytes a parameter: a customary checkpoint and bfloat16 gradients."""


@dataclass(frozen=True)
class Plan:
    parameters: int
    active_parameters: int
    workload: Workload
    machine: Machine
    store: StoreRates
    timing: Timing
    compute: Compute
    memory: Memory
    reading: Reading
    ours: Footprint
    customary: Footprint
    saving: Saving
    local_bytes_per_host: float
    """The room that a host's local tier needs, for its newest checkpoint and the one being written."""
    inputs: list[Input]

    def to_json(self) -> dict[str, Any]:
        headline = {"corpus_bytes": self.reading.corpus_bytes, "checkpoint_bytes": self.ours.checkpoint_bytes}
        return headline | asdict(self)


def make_plan(
    config: Config, workload: Workload, measurements: Measurements, inputs: Inputs, compiled: StepTime | None = None
) -> Plan:
    measurements = on_this_gpu(config, measurements, inputs)
    machine = describe_machine(config, measurements, inputs)
    parameters, size = parameter_count(config.model), checkpoint_bytes(config)
    store, times = choose_save_times(config, workload, machine, size, measurements, inputs)
    timing = choose_timing(config, workload, machine, times, measurements, inputs, compiled)
    compute = _compute(config, parameters, workload, machine, timing, times)
    generation = machine.target.gpu.generation if machine.target else None
    return Plan(
        parameters=parameters,
        active_parameters=active_parameter_count(config.model),
        workload=workload,
        machine=machine,
        store=store,
        timing=timing,
        compute=compute,
        memory=estimate_memory(config, machine.axes, workload.shapes, machine.device_memory, generation),
        reading=plan_reading(config, workload, timing, machine.hosts, size),
        ours=plan_footprint(config, workload, timing, size, store.write_rate),
        customary=plan_footprint(config, workload, timing, CUSTOMARY_BYTES * parameters, store.write_rate),
        saving=compare_saving(times, store, timing, size, compute.cost),
        local_bytes_per_host=2 * local_bytes(config, machine, size) / machine.hosts if times.local else 0,
        inputs=inputs.chosen,
    )


def _compute(
    config: Config, parameters: int, workload: Workload, machine: Machine, timing: Timing, times: SaveTimes
) -> Compute:
    deadline, flops_6nd = config.cluster.deadline, 6.0 * active_parameter_count(config.model) * workload.tokens
    device_flops = workload.flops / machine.devices / timing.training_seconds
    within = deadline and training_time_within(deadline, config, workload, times)
    return Compute(
        tokens_per_parameter=workload.tokens / parameters,
        flops_6nd=flops_6nd,
        flops=workload.flops,
        device_flops=device_flops,
        mfu=machine.peak_flops and device_flops / machine.peak_flops,
        tokens_per_second=workload.tokens / timing.training_seconds,
        device_flops_for_deadline=deadline and flops_6nd / machine.devices / deadline,
        mfu_for_deadline=within
        and machine.peak_flops
        and workload.flops / machine.devices / within / machine.peak_flops,
        days=timing.wall_seconds / DAY,
        days_range=timing.wall_seconds_range and tuple(seconds / DAY for seconds in timing.wall_seconds_range),
        cost=machine.hourly_cost * timing.wall_seconds / 3600,
        customary_state_bytes=_CUSTOMARY_STATE_BYTES * parameters,
    )
