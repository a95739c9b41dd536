"""`longstride eval`, which measures a checkpoint on validation sets and tasks."""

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

_FEWEST_DOCUMENTS = 20
SetsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="NAME=PATH",
        help="A validation set, which is read whole unless you give eval.max_tokens. Replaces the run's sets and "
        "tasks. May be repeated.",
    ),
]
TasksOption = Annotated[
    list[str] | None,
    typer.Option(
        "--task",
        metavar="NAME=PATH",
        help="A task's file or folder. Replaces the run's sets and tasks. May be repeated.",
    ),
]
AgainstOption = Annotated[
    str | None,
    typer.Option(
        metavar="CKPT",
        help="Also evaluate this checkpoint, and print the difference in loss with its standard error. Given a saved "
        "output of eval --json instead, only report whether the two results are comparable.",
    ),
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
    """Measure a checkpoint's loss on each validation set and its accuracy on each task. The run is only read.

    The model, packing, sets and tasks come from the checkpoint, and overrides may change them. It runs on any devices,
    and needs no training corpus. With launch options, the evaluation must end within `launch.deadlines.start`.
    """
    from longstride.trainer.checkpoint.locate import locate
    from longstride.trainer.config.loader import load_config
    from longstride.trainer.distributed.peers import Peers
    from longstride.trainer.evaluation.request import evaluation_config, find_rival, own_result
    from longstride.trainer.evaluation.results import differences

    stored = locate(checkpoint)
    config = load_config(resolved) if resolved else evaluation_config(stored, sets or (), overrides or (), tasks or ())
    reference, rival = find_rival(against) if against else (own_result(stored), None)
    other = None if isinstance(rival, str) else rival

    def work(peers: Peers) -> dict[str, Any]:
        from longstride.trainer.evaluation.checkpoint import evaluate_checkpoint

        return evaluate_checkpoint(stored, config, peers, other)

    command = ["eval", checkpoint, *([f"--against={against}"] if other else []), "--resolved-config"]
    if (record := gather_report(work, config, options, command, report_file)) is None:
        return
    record["not_comparable"] = differences(reference, record) if reference else []
    if isinstance(rival, str):
        record["not_paired"] = rival
    if as_json:
        print_json(record)
    else:
        _print(record, str(against or "the run's own results"))


def _difference(found: dict[str, Any]) -> tuple[str, ...]:
    from longstride.trainer.evaluation.results import shown

    gap, error = found["difference"], found["standard_error"]
    is_clear = gap is not None and error is not None and abs(gap) > 2 * error
    verdict = "too few documents" if found["documents"] < _FEWEST_DOCUMENTS else "within noise"
    verdict = ("better" if gap < 0 else "worse") if is_clear and verdict == "within noise" else verdict
    return shown(gap, "+.5f"), shown(error, ".5f"), f"{found['documents']:,}", verdict


def _print(record: dict[str, Any], reference: str) -> None:
    from longstride.trainer.evaluation.results import FIGURES, TASK_FIGURES, shown_figures, tasks_of

    rows = [(name, *shown_figures(result)) for name, result in (*record["sets"].items(), ("overall", record))]
    title = f"{record['checkpoint']}, step {record['step']:,}"
    if record["sets"]:
        print_table(("Set", *FIGURES), rows, title=title)
    if tasks := [(name, *shown_figures(task, TASK_FIGURES)) for name, task in tasks_of(record).items()]:
        print_table(("Task", *TASK_FIGURES), tasks, title=None if record["sets"] else title)
    if paired := record.get("paired"):
        rows = [(name, *_difference(each)) for name, each in (*paired["sets"].items(), ("overall", paired))]
        columns = ("Set", "Difference", "Standard error", "Documents", "Verdict")
        print_table(columns, rows, title=f"\nThis loss minus that of {paired['against']}")
    if "not_paired" in record:
        print(printable(f"No paired difference. {record['not_paired']}"))
    for reason in record["not_comparable"]:
        print(printable(f"Not comparable with {reference}: {reason}."))
