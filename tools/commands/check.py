"""`longstride check`, which tests a config's model, data and checkpoints before a run."""

from pathlib import Path
from typing import Annotated, Any

import typer

from longstride.data.base.errors import Exit
from longstride.tools.console import ConfigArgument, JsonOption, OverridesArgument, app, print_json, print_table
from longstride.tools.launch.dispatch import HandBackOption, gather_report, interruptible
from longstride.tools.launch.options import LaunchOptions, with_launch_options

_RESULTS = {True: "passed", False: "FAILED", None: "does not apply"}


@app.command()
@with_launch_options
def check(
    config: ConfigArgument,
    overrides: OverridesArgument = None,
    fit_steps: Annotated[int, typer.Option(min=1, metavar="N", help="The step limit of the `fit` check.")] = 1000,
    scratch: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Where to write three temporary checkpoints. By default the system's temporary folder, or "
            "with several processes the folder above run.dir.",
        ),
    ] = None,
    as_json: JsonOption = False,
    report_file: HandBackOption = None,
    *,
    options: LaunchOptions,
) -> None:
    """Test the model, the data and resuming before a run. Exits 1 if a check fails. The run folder is not touched.

    With launch options, all checks but `resume` must end within `launch.deadlines.start`.
    """
    from longstride.tools.checks.config import beside_the_run, for_checking
    from longstride.trainer.distributed.peers import Peers
    from longstride.trainer.run.vocabulary import load_run_config

    loaded = for_checking(load_run_config(config, overrides or ()))

    def work(peers: Peers) -> dict[str, Any]:
        from longstride.tools.checks.suite import run_checks

        # The launching process removes the report's folder, even if the ranks are killed.
        return run_checks(loaded, peers, fit_steps=fit_steps, scratch=report_file.parent if report_file else scratch)

    with interruptible():
        command = ["check", f"--fit-steps={fit_steps}"]
        report = gather_report(work, loaded, options, command, report_file, scratch or beside_the_run(loaded))
    if report is None:
        return
    if as_json:
        print_json(report)
    else:
        rows = [(name, _RESULTS[check["passed"]], check["detail"]) for name, check in report["checks"].items()]
        print_table(("Check", "Result", "Detail"), rows)
    raise typer.Exit(Exit.DONE if report["passed"] else Exit.FAILED)
