"""`longstride launch`: runs the supervisor here, or submits a Slurm or Kubernetes job that runs it."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from longstride.data.base.errors import InputError
from longstride.tools.commands.train import AcceptChangesOption, FromOption, NewStageOption, RewindOption, StopAtOption
from longstride.tools.console import ConfigArgument, OverridesArgument, app
from longstride.tools.launch.options import LaunchOptions, with_launch_options


@app.command()
@with_launch_options
def launch(
    config: ConfigArgument,
    overrides: OverridesArgument = None,
    stop_at: StopAtOption = None,
    rewind: RewindOption = None,
    branch_from: FromOption = None,
    new_stage: NewStageOption = False,
    accept_changes: AcceptChangesOption = False,
    only_print: Annotated[bool, typer.Option("--print", help="Show the script or manifests; submit nothing.")] = False,
    *,
    options: LaunchOptions,
) -> None:
    """Train on several processes, and keep the run alive: on this machine, over ssh, Slurm or Kubernetes.

    It takes train's overrides and flags. --rewind takes effect once, however often the job restarts or is requeued.
    """
    from longstride.tools.launch.backends.handover import hand_over, take_over
    from longstride.tools.launch.backends.kubernetes import submit as kubernetes
    from longstride.tools.launch.backends.slurm import commands as slurm
    from longstride.tools.launch.cluster import open_cluster, read_variables
    from longstride.tools.launch.logs import LOGS, make_logs
    from longstride.tools.launch.supervisor import Supervisor
    from longstride.trainer.run.alerts import Alerts
    from longstride.trainer.run.outcome import Start
    from longstride.trainer.run.vocabulary import load_run_config

    if only_print and not (options.slurm or options.kubernetes):
        raise InputError("--print applies only with --slurm or --kubernetes.")
    options, overrides = take_over(options, overrides or ())
    flags = Start(stop_at=stop_at, branch_from=branch_from, new_stage=new_stage, accept_changes=accept_changes).flags
    all_flags = [*flags, *([] if rewind is None else [f"--rewind={rewind}"])]
    if options.kubernetes:
        kubernetes.launch(config, overrides, all_flags, options, only_print)
        return
    settings = load_run_config(config, overrides, branch_from)
    if not options.slurm:
        with Alerts(settings), open_cluster(options) as cluster:
            raise typer.Exit(Supervisor(cluster, settings, flags, rewind).run())

    read_variables(options)  # A mistake in --env should not wait in the queue.
    shown = hand_over(options, overrides)
    arguments = [*all_flags, "--", config, *shown.overrides]
    run_dir = Path(settings.run.dir)
    script = slurm.batch_script(shown.options, arguments, run_dir / LOGS, settings.launch.warning)
    if only_print:
        print(script, end="")
        if shown.variables:
            names = ", ".join(shown.variables)
            print(f"Values that may be secrets are left out. To submit this yourself, export {names}.", file=sys.stderr)
    else:
        job = slurm.submit(script, make_logs(run_dir), shown.variables, options)
        print(f"Submitted Slurm job {job}. Its log will be {run_dir / LOGS}/slurm-{job}.log")
