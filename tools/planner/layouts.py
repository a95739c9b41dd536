"""Ranks a run's possible layouts (mesh and microbatches) on a cluster, by the estimated time of a step."""

import contextlib
import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass

from longstride.data.base.errors import InputError
from longstride.tools.compile.rates import Rates
from longstride.tools.compile.target import Target
from longstride.tools.compile.timeline import StepTime
from longstride.tools.planner.step_sketch import StepSketch, sublayer_parts
from longstride.trainer.config import Config
from longstride.trainer.config.loader import with_overrides
from longstride.trainer.costs.memory import StepMemory
from longstride.trainer.model.slots import axis_problems, unusable_axes
from longstride.trainer.parallel.axes import Sizes, batch_parts
from longstride.trainer.parallel.fit import (
    config_shapes,
    fit_problems,
    fitting_meshes,
    largest_shape,
    overrides,
    replica_problem,
)
from longstride.trainer.parallel.setup import GPU_MEMORY_FRACTION


@dataclass(frozen=True)
class Suggestion:
    overrides: list[str]
    step_seconds: float
    step_seconds_range: tuple[float, float]
    mfu: float
    memory: float
    recomputed: float
    compiled: bool = False
    """Whether the figures come from the compiled step, and not from the sketch."""


def step_time(config: Config, target: Target, mesh: Sizes, shape: tuple[int, int]) -> StepTime:
    """Estimate a step on this mesh, with the config's microbatches and without the compiler."""
    step = StepMemory(config, mesh, shape, target.gpu.generation)
    sketch = StepSketch(config, sublayer_parts(config.model, shape[1]), step, step.remat(_usable(target)))
    return StepTime.of(config, target, shape, sketch.play)


def suggest(config: Config, target: Target, shapes: list[tuple[int, int]], count: int) -> list[Suggestion]:
    """The fastest layouts that fit in memory at the largest of `shapes`, each with its mesh's best microbatches."""
    config, usable = with_overrides(config, ["model.remat=auto", "train.microbatches=1"]), _usable(target)
    shape, rates = largest_shape(shapes), Rates(config, target)
    now = {axis: 1 if size == "auto" else size for axis, size in config.mesh}
    first, parts = StepMemory(config, now, shape, target.gpu.generation), sublayer_parts(config.model, shape[1])

    def with_microbatches(microbatches: int) -> Config:
        return config.model_copy(update={"train": config.train.model_copy(update={"microbatches": microbatches})})

    def tries(mesh: Sizes) -> Iterator[tuple[float, float, float, int, Sizes]]:
        rows = math.gcd(*(rows for rows, _ in shapes)) // batch_parts(mesh)
        for turns in (turns for turns in range(1, rows + 1) if rows % turns == 0):
            candidate = with_microbatches(microbatches := turns * mesh["pipeline"])
            step = first.on(mesh, microbatches)
            memory = step.estimate(remat := step.remat(usable), usable)
            if memory.state + memory.gradients + memory.gathered_weights > usable:
                return
            if memory.fits and not replica_problem(candidate, mesh, shapes):
                seconds = StepSketch(config, parts, step, remat).play(rates).now
                yield seconds, memory.total, step.recomputed(remat), microbatches, mesh
                if not step.recomputed(remat):  # Smaller microbatches would gain nothing.
                    return

    def layout(_: float, memory: float, recomputed: float, microbatches: int, mesh: Sizes) -> Suggestion:
        time = step_time(with_microbatches(microbatches), target, mesh, shape)
        changes = [*overrides(mesh, now), f"train.microbatches={microbatches}", "model.remat=auto"]
        return Suggestion(changes, time.step_seconds, time.step_seconds_range, time.mfu, memory, recomputed)

    unusable = unusable_axes(config.model)
    meshes = [mesh for mesh in fitting_meshes(config, target.devices, shapes) if all(mesh[a] == 1 for a in unusable)]
    best = (min(tries(mesh), key=lambda each: each[:2], default=None) for mesh in meshes)
    if not (found := heapq.nsmallest(count, filter(None, best), key=lambda each: each[:2])):
        cause = "fits in memory" if meshes else "divides the model and the batch"
        cause += ", and can shrink to launch.min_replicas" * bool(meshes and config.launch.min_replicas)
        raise InputError(f"No mesh of {target.devices:,} x {target.gpu.name} {cause}. Try another cluster.hosts.")
    return [layout(*each) for each in found]


def refuse_misfit(config: Config, target: Target) -> None:
    """If the config's mesh does not divide the cluster, the model or the batch, say which layout would."""
    shapes = config_shapes(config)
    try:
        sizes = config.mesh.sizes(target.devices)
        problems = fit_problems(config, sizes, shapes) + axis_problems(config.model, sizes)
    except InputError as error:
        problems = [str(error)]
    if problems:
        with contextlib.suppress(InputError):
            problems.append(
                f"The fastest layout that fits: {' '.join(suggest(config, target, shapes, 1)[0].overrides)}"
            )
        raise InputError("\n".join(problems))


def confirm(config: Config, target: Target, layout: Suggestion) -> Suggestion | None:
    """The layout with figures from XLA's GPU compiler, which must be loaded. None if the step does not fit."""
    from longstride.tools.compile.program import compile_program

    program = compile_program(with_overrides(config, layout.overrides), target)
    time = program.estimate.step_seconds, program.estimate.step_seconds_range, program.estimate.mfu
    return Suggestion(layout.overrides, *time, program.total_bytes, program.recomputed, True) if program.fits else None


def _usable(target: Target) -> float:
    return GPU_MEMORY_FRACTION * target.memory
