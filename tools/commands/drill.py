"""`longstride drill`: runs the drill of `tools/drill.py`, and prints its table."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from longstride.data.base.errors import Exit
from longstride.data.base.units import format_seconds
from longstride.tools.console import ConfigArgument, JsonOption, OverridesArgument, app, print_json, print_table
from longstride.tools.launch.options import LaunchOptions, with_launch_options

if TYPE_CHECKING:
    from longstride.tools.drill import Report


@app.command()
@with_launch_options
def drill(
    config: ConfigArgument,
    overrides: OverridesArgument = None,
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="Steps before the checkpoint, and after it.")] = 5,
    rtol: Annotated[
        float | None,
        typer.Option(min=0, help="Relative tolerance: by default 0, or 0.01 on GPUs without xla.deterministic."),
    ] = None,
    atol: Annotated[
        float | None, typer.Option(min=0, help="Absolute tolerance: by default 0, or 0.001 likewise.")
    ] = None,
    scratch: Annotated[Path | None, typer.Option(metavar="DIR", help="Work in DIR, not beside run.dir.")] = None,
    keep: Annotated[bool, typer.Option("--keep", help="Keep the drill's runs, logs and archive.")] = False,
    as_json: JsonOption = False,
    *,
    options: LaunchOptions,
) -> None:
    """Kill a scratch run, restore it from each tier, and check it against an unbroken one.

    Exits 1 if they differ. The drill needs room for four checkpoints beside run.dir and two in the archive, and never
    opens your own run. One CPU compares the checkpoints, so use a smaller model on a very large cluster.
    Batches must always be identical. The default tolerances for GPUs have never been tried on one.
    """
    from longstride.tools import drill as drills
    from longstride.tools.launch.backends.handover import take_over
    from longstride.tools.launch.backends.kubernetes.submit import run_once
    from longstride.tools.launch.cluster import open_cluster
    from longstride.trainer.run.vocabulary import load_run_config

    if options.kubernetes:
        values = {"--steps": steps, "--rtol": rtol, "--atol": atol, "--scratch": scratch}
        flags = [f"{flag}={value}" for flag, value in values.items() if value is not None]
        flags += ["--keep"] * keep + ["--json"] * as_json
        raise typer.Exit(run_once("drill", config, overrides or (), flags, options))
    options, overrides = take_over(options, overrides or ())
    settings = load_run_config(config, overrides)
    tolerance = None if rtol is None and atol is None else drills.Tolerance(rtol or 0.0, atol or 0.0)
    with open_cluster(options) as cluster:
        report = drills.drill(settings, cluster, steps=steps, tolerance=tolerance, scratch_in=scratch, keep=keep)
    if as_json:
        print_json(report.to_json())
    else:
        _print(report)
    raise typer.Exit(Exit.DONE if report.passed else Exit.FAILED)


def _print(report: "Report") -> None:
    def seconds(value: float | None) -> str:
        return "-" if value is None else format_seconds(value)

    recoveries = report.recoveries
    cells = [{c.name: c.detail if c.passed else f"FAILED: {c.detail}" for c in found.checks} for found in recoveries]
    rows = [
        ["restore", *(seconds(recovery.restore_seconds) for recovery in recoveries)],
        ["start to first step", *(seconds(recovery.first_step_seconds) for recovery in recoveries)],
        *([name, *(column.get(name, "-") for column in cells)] for name in {n: 0 for column in cells for n in column}),
    ]
    heads = [f"from {found.tier}" + (f", with {found.spare}" if found.spare else "") for found in recoveries]
    print_table(["", *heads], rows)
    rtol, atol = report.tolerance.rtol, report.tolerance.atol
    standard = f"to within rtol {rtol:g} and atol {atol:g}" if rtol or atol else "bit for bit"
    result, fate = "passed" if report.passed else "FAILED", "was killed" if report.killed else "stopped"
    print(
        f"\nThe drill {result}. The job {fate}, was restored at step {report.restored_step}, "
        f"trained to step {report.last_step}, and was compared with the control {standard}."
    )
