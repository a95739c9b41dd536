"""Finds memory, storage and deadline problems in a plan."""

from collections.abc import Iterator

from longstride.data.base.units import format_bytes, format_seconds
from longstride.tools.planner.figures import format_dollars, format_rate, format_share
from longstride.tools.planner.plan import Plan
from longstride.tools.planner.remedies import Remedies
from longstride.tools.planner.timing import DAY
from longstride.tools.planner.waste import MAX_SLOWDOWN
from longstride.trainer.config import Config
from longstride.trainer.model.slots import axis_problems
from longstride.trainer.parallel.fit import fit_problems

_BEST_PUBLISHED_MFU = 0.56
_WASTE_WORTH_MENDING = 0.02


def problems(config: Config, plan: Plan) -> list[str]:
    mesh = plan.machine.axes
    misfits = [*fit_problems(config, mesh, plan.workload.shapes), *axis_problems(config.model, mesh), *_memory(plan)]
    remedies = Remedies(config, plan)
    return [
        *misfits,
        *remedies.better_layout(fits=not misfits),
        *_time(config, plan, remedies),
        *_space(config, plan),
        *_rates(config, plan),
        *_saves(config, plan),
    ]


def _memory(plan: Plan) -> Iterator[str]:
    memory = plan.memory
    if memory.available is not None and not memory.fits:
        remedy = (
            "Shard the state over more devices, with mesh.fsdp or mesh.tensor."
            if memory.total - memory.activations > memory.available
            else "Raise train.microbatches, or keep less with model.remat=auto."
        )
        yield (
            f"A step needs about {format_bytes(memory.total)} on each device, but "
            f"{format_bytes(memory.available)} can be used. {remedy}"
        )


def _time(config: Config, plan: Plan, remedies: Remedies) -> Iterator[str]:
    deadline, timing, mfu = config.cluster.deadline, plan.timing, plan.compute.mfu
    slowest = max(timing.wall_seconds_range or [timing.wall_seconds])
    if deadline and timing.wall_seconds > deadline:
        yield (
            f"The run takes {format_seconds(timing.wall_seconds)}, so it misses cluster.deadline "
            f"({format_seconds(deadline)}). {remedies.for_the_deadline()}"
        )
    elif deadline and slowest > deadline:
        yield (
            f"At the slow end of the estimate the run takes {format_seconds(slowest)}, which is past cluster.deadline "
            f"({format_seconds(deadline)})."
        )
    if mfu and config.cluster.mfu and not timing.wall_seconds_range and mfu > _BEST_PUBLISHED_MFU:
        yield f"This speed is an MFU of {format_share(mfu)}. Large runs seldom pass {_BEST_PUBLISHED_MFU:.0%}."


def _space(config: Config, plan: Plan) -> Iterator[str]:
    storage, ours = config.cluster.storage, plan.ours
    if storage.size is not None and ours.workspace > storage.size:
        yield (
            f"The corpus and checkpoints need {format_bytes(ours.workspace)}, "
            f"but cluster.storage.size is {format_bytes(storage.size)}."
        )
    if storage.archive_size is not None and ours.archive > storage.archive_size:
        yield (
            f"The archive needs {format_bytes(ours.archive)}, but cluster.storage.archive_size is "
            f"{format_bytes(storage.archive_size)}. Set checkpoint.archive.keep, or archive less often."
        )
    if config.checkpoint.archive.path is None and plan.timing.wall_seconds > DAY:
        yield "checkpoint.archive.path is not set, so the run is lost if its run folder is."


def _rates(config: Config, plan: Plan) -> Iterator[str]:
    for verb, rate, target in (
        ("reads", plan.store.read_rate, plan.reading.target_rate),
        ("writes", plan.store.write_rate, plan.ours.target_rate),
    ):
        if rate < target:
            yield f"The store {verb} {format_rate(rate)}, below its target of {format_rate(target)}."
    if (usable := plan.saving.times.usable) > config.checkpoint.deadline:
        yield (
            f"A checkpoint is usable after {format_seconds(usable)}, "
            f"which is past checkpoint.deadline ({format_seconds(config.checkpoint.deadline)})."
        )


def _saves(config: Config, plan: Plan) -> Iterator[str]:
    configured, best, times = plan.saving.configured, plan.saving.asynchronous, plan.saving.times
    if times.asynchronous().slowdown(configured.interval) >= MAX_SLOWDOWN:
        yield (
            f"With a failure every {format_seconds(times.mtbf)}, a save is almost never reached, so the run would not "
            f"end. The figures take it as {MAX_SLOWDOWN:.0f} times slower than without failures."
        )
    if plan.timing.saves > 1 and configured.interval < times.usable:
        yield (
            f"A save is due every {format_seconds(configured.interval)} but takes {format_seconds(times.usable)}, "
            "so training will wait for it."
        )
    if configured.waste - best.waste > _WASTE_WORTH_MENDING and plan.timing.training_seconds > best.interval:
        yield (
            f"checkpoint.every ({config.checkpoint.every}) wastes {format_share(configured.waste)} of the time. A save "
            f"every {format_seconds(best.interval)} would waste {format_share(best.waste)}, and save "
            f"{format_dollars(configured.cost - best.cost)}. `checkpoint.every: auto` finds that interval."
        )
