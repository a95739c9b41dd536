"""`longstride sweep`, which trains a run for each point of a grid."""

import contextlib
import logging
from pathlib import Path
from typing import Annotated

import typer

from longstride.data.base.errors import Exit, InputError
from longstride.tools.console import (
    ConfigArgument,
    JsonOption,
    OverridesArgument,
    app,
    print_json,
    print_table,
    printable,
)
from longstride.tools.launch.dispatch import interruptible
from longstride.tools.launch.options import LaunchOptions, with_launch_options

log = logging.getLogger(__name__)


@app.command()
@with_launch_options
def sweep(
    config: ConfigArgument,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The sweep's folder. Each trial is a run folder in it.")],
    overrides: OverridesArgument = None,
    over: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B,C", help="A key and its values. May be repeated, for a grid.")
    ] = None,
    variants: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A YAML file of named sets of keys that change together.")
    ] = None,
    mixtures: Annotated[
        int | None, typer.Option(min=1, max=2000, metavar="N", help="Try this many random data mixtures.")
    ] = None,
    parallel: Annotated[int, typer.Option(min=1, max=2000, metavar="N", help="How many trials run at once.")] = 1,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the trials and their FLOPs, and stop.")] = False,
    as_json: JsonOption = False,
    *,
    options: LaunchOptions,
) -> None:
    """Train one run, called a trial, for each combination of settings. Repeat the command to resume or extend it.

    A sweep has up to 2,000 trials, each with its output in `DIR/NAME.log`. Parallel trials divide this machine's GPUs,
    or the --hosts, equally. Under a scheduler each trial is a job; with --kubernetes, run the sweep where the volume is
    mounted at the same path. After Ctrl-C, trials on this machine save and stop, and a scheduler's jobs go on.
    In --over, a comma within brackets or quotes belongs to its value.
    """
    from longstride.data.base.lock import try_lock
    from longstride.tools.sweep import grid, running, trials
    from longstride.tools.sweep.planning import Planner
    from longstride.trainer.parallel.cpu_only import stay_on_cpu

    folder, lanes = out.expanduser().resolve(), running.open_lanes(options, parallel)
    stay_on_cpu()  # An extension may start JAX here. The lanes have their environment already.
    planner = Planner(config, overrides or (), folder)
    axes = [*([grid.read_variants(variants)] if variants else []), *map(grid.parse_over, over or ())]
    if mixtures:
        from longstride.tools.sweep.mixtures import draw_mixtures

        unmixed = (planner.job(choice, check=False) for choice in grid.combine([*axes, [grid.Choice("", {})]]))
        longest = max(unmixed, key=lambda job: job.trial.tokens)
        axes.append(draw_mixtures(longest.config, longest.trial, mixtures))
    choices, codes = grid.combine(axes), {}
    recorded = trials.begun_trials(folder)
    ended = {trial.name for trial in recorded if trials.read_result(folder, trial).state != "unfinished"}
    jobs = planner.plan(choices, recorded, ended)
    to_do = [job for job in jobs if job.trial.name not in ended]
    flops, unshared = sum(job.own_flops for job in to_do), sum(job.trial.flops for job in to_do)
    shared = f", where {unshared:.3g} would be needed without shared trunks" if flops < unshared else ""
    log.info(f"{len(to_do)} of {len(jobs)} trials are left to run: {flops:.3g} FLOP{shared}.")
    if not dry_run:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock = try_lock(folder / ".sweep")
        except OSError as error:
            raise InputError(f"--out: {folder} cannot be used: {error.strerror}.") from error
        if lock is None:
            raise InputError(f"Another sweep is running in {folder}. Stop it, or choose another --out.")
        with lock, interruptible(), contextlib.suppress(KeyboardInterrupt):
            listed = (*trials.begun_trials(folder), *(job.trial for job in to_do))
            trials.write_trials(folder, {trial.name: trial for trial in listed}.values())
            codes = running.run_jobs(to_do, lanes, folder)
    results = [trials.read_result(folder, job.trial) for job in jobs]
    reasons = trials.not_comparable(results)
    best = None if reasons else trials.best_of(results)
    if as_json:
        runs = [result.to_json(folder) for result in results]
        print_json(
            {"runs": runs, "best": best and best.to_json(folder), "flops_to_run": flops, "not_comparable": reasons}
        )
    else:
        print_table(trials.COLUMNS, (result.cells() for result in results))
        lines = [f"The best is {best.trial.name}, with {best.loss:.4f}."] if best else []
        print(printable("\n".join([*lines, *(f"Not comparable: {reason}." for reason in reasons)])))
    left = [codes.get(result.trial.name, Exit.PREEMPTED) for result in results if result.state == "unfinished"]
    if left and not dry_run:
        log.warning(f"{len(left)} trials are unfinished. The same command goes on with them.")
        raise typer.Exit(running.exit_code(left))
