"""`longstride plan`: prints a run's plan, or with `--suggest` the fastest layouts for its cluster."""

from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from longstride.data.base.errors import InputError
from longstride.data.base.units import format_bytes
from longstride.tools.console import (
    ConfigArgument,
    JsonOption,
    OverridesArgument,
    app,
    print_json,
    print_table,
    printable,
)

if TYPE_CHECKING:
    from longstride.tools.compile.timeline import StepTime
    from longstride.trainer.config import Config

_SUGGESTIONS = 8


@app.command()
def plan(
    source: ConfigArgument,
    overrides: OverridesArgument = None,
    measured: Annotated[
        Path | None,
        typer.Option(metavar="RUN", help="Take measured figures from this run folder, not from the config's own."),
    ] = None,
    ignore_measured: Annotated[bool, typer.Option("--ignore-measured", help="Use no measurements.")] = False,
    compiled: Annotated[
        bool, typer.Option("--compile", help="Estimate the speed from the compiled step. Needs the extra `compile`.")
    ] = False,
    suggest: Annotated[
        bool, typer.Option("--suggest", help="Rank the meshes and microbatches that fit, and print their overrides.")
    ] = False,
    confirm: Annotated[
        int, typer.Option(min=0, metavar="N", help="Compile the best N suggestions, if `compile` is installed.")
    ] = 3,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Plot lost time against the save interval (.png, .svg or .pdf).")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Work out a run's compute, memory, storage, save interval and cost. Needs no devices and no corpus.

    Warnings do not change the exit code. No remote store is contacted. --suggest lists only layouts that can shrink
    to `launch.min_replicas`.
    """
    from longstride.tools.planner.inputs import Inputs
    from longstride.tools.planner.measured import read_measurements
    from longstride.tools.planner.plan import make_plan
    from longstride.tools.planner.problems import problems
    from longstride.tools.planner.tables import plan_tables
    from longstride.tools.planner.workload import describe_workload, local_sources
    from longstride.trainer.parallel.fit import replica_problem
    from longstride.trainer.run.vocabulary import load_run_config

    if measured and ignore_measured:
        raise InputError("Give --measured or --ignore-measured, not both.")
    config, inputs = load_run_config(source, overrides or (), remote=False), Inputs()
    measurements = {} if ignore_measured else read_measurements(measured or Path(config.run.dir))
    if measured and not measurements:
        raise InputError(
            f"{measured} holds no measurements. Give the folder of a run that has trained, or of `doctor`."
        )
    workload = describe_workload(config, local_sources(config, inputs), inputs)
    if suggest:
        _suggest(config, workload.shapes, confirm, as_json)
        return
    result = make_plan(config, workload, measurements, inputs, _compiled(config) if compiled else None)
    if problem := replica_problem(config, result.machine.axes, workload.shapes):
        raise InputError(problem)
    warnings = inputs.warnings + problems(config, result)
    if plot:
        from longstride.tools.planner.plot import write_plot

        write_plot(result.saving, plot)
    if as_json:
        print_json(result.to_json() | {"warnings": warnings})
        return
    for table in plan_tables(config, result):
        print_table(table.columns, table.rows, table.title)
        print()
    print(printable("\n".join(f"warning: {warning}" for warning in warnings)) or "Everything fits.")


def _compiled(config: "Config") -> "StepTime":
    from longstride.tools.compile.target import describe_target, load_gpu_compiler

    target = describe_target(config)
    load_gpu_compiler(config)
    from longstride.tools.compile.program import compile_program

    return compile_program(config, target).estimate


def _suggest(config: "Config", shapes: list[tuple[int, int]], confirm: int, as_json: bool) -> None:
    from longstride.tools.compile.target import describe_target, has_gpu_compiler, load_gpu_compiler
    from longstride.tools.planner import layouts

    target, warnings = describe_target(config), []
    found = layouts.suggest(config, target, shapes, max(_SUGGESTIONS, confirm))
    if confirm and not has_gpu_compiler():
        warnings.append("None was compiled. For that, install the extra `compile`.")
    elif confirm:
        load_gpu_compiler(config)
        rest = iter(found)
        compiled = islice(filter(None, (layouts.confirm(config, target, layout) for layout in rest)), confirm)
        if not (found := [*sorted(compiled, key=lambda layout: layout.step_seconds), *rest]):
            raise InputError("The compiler finds that none of the best layouts fits. Try more cluster.hosts.")
    if as_json:
        print_json({"overrides": found[0].overrides, "layouts": list(map(asdict, found)), "warnings": warnings})
        return
    rows = [
        (
            " ".join(each.overrides[:-1]).replace("mesh.", "").replace("train.", ""),
            "{:.3g} s ({:.3g} to {:.3g})".format(each.step_seconds, *each.step_seconds_range),
            *(f"{each.mfu:.1%}", format_bytes(each.memory), f"{each.recomputed:.1%}"),
            "compiler" if each.compiled else "sketch",
        )
        for each in found
    ]
    title = f"Estimates for {target.devices:,} x {target.gpu.name}"
    print_table(("Layout", "Step", "MFU", "Memory", "Recomputed", "By"), rows, title)
    print(*(f"warning: {warning}" for warning in warnings), f"The best: {' '.join(found[0].overrides)}", sep="\n")
