"""`longstride eval`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from longstride.tools.console import (
    CheckpointArgument,
    JsonOption,
    OverridesArgument,
    app,
    print_json,
    print_table,
    printable,
)
from longstride.tools.launch.dispatch import HandBackOption, ResolvedConfigOption, gather_report
from longstride.tools.launch.options import LaunchOptions, with_launch_options

SetsOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=PATH", help="Evaluate on this in place of the run's sets. May be repeated."),
]
TasksOption = Annotated[
    list[str] | None,
    typer.Option("--task", metavar="NAME=PATH", help="Score this file or folder in place of the run's sets and tasks."),
]
AgainstOption = Annotated[
    Path | None,
    typer.Option(metavar="RESULT", help="Say whether the result compares with this: a run, or the output of --json."),
]


@app.command("eval")
@with_launch_options
def evaluate(
    checkpoint: CheckpointArgument,
    overrides: OverridesArgument = None,
    sets: SetsOption = None,
    tasks: TasksOption = None,
    against: AgainstOption = None,
    as_json: JsonOption = False,
    resolved: ResolvedConfigOption = None,
    report_file: HandBackOption = None,
    *,
    options: LaunchOptions,
) -> None:
    """Measure a checkpoint's loss on each validation set and its accuracy on each task. The run is only read."""
    from longstride.trainer.checkpoint.locate import locate
    from longstride.trainer.config.loader import load_config
    from longstride.trainer.distributed.peers import Peers
    from longstride.trainer.evaluation.request import evaluation_config, reference_result
    from longstride.trainer.evaluation.results import differences

    stored = locate(checkpoint)
    config = load_config(resolved) if resolved else evaluation_config(stored, sets or (), overrides or (), tasks or ())
    reference = reference_result(stored, against)

    def work(peers: Peers) -> dict[str, Any]:
        from longstride.trainer.evaluation.checkpoint import evaluate_checkpoint

        return evaluate_checkpoint(stored, config, peers)

    if (record := gather_report(work, config, options, ["eval", checkpoint, "--resolved-config"], report_file)) is None:
        return
    record["not_comparable"] = differences(reference, record) if reference else []
    if as_json:
        print_json(record)
    else:
        _print(record, str(against or "the run's own results"))


def _print(record: dict[str, Any], reference: str) -> None:
    from longstride.trainer.evaluation.results import FIGURES, TASK_FIGURES, shown_figures, tasks_of

    rows = [(name, *shown_figures(result)) for name, result in (*record["sets"].items(), ("overall", record))]
    title = f"{record['checkpoint']}, step {record['step']:,}"
    if record["sets"]:
        print_table(("Set", *FIGURES), rows, title=title)
    if tasks := [(name, *shown_figures(task, TASK_FIGURES)) for name, task in tasks_of(record).items()]:
        print_table(("Task", *TASK_FIGURES), tasks, title=None if record["sets"] else title)
    for reason in record["not_comparable"]:
        print(printable(f"Not comparable with {reference}: {reason}."))
