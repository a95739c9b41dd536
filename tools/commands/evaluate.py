"""`longstride eval`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from longstride.tools.console import (
    CheckpointArgument,
    Commands,
    JsonOption,
    OverridesArgument,
    print_json,
    print_table,
    printable,
)

SetsOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=PATH", help="Evaluate on this in place of the run's sets. May be repeated."),
]
AgainstOption = Annotated[
    Path | None,
    typer.Option(metavar="RESULT", help="Say whether the result compares with this: a run, or the output of --json."),
]


def register(commands: Commands) -> None:
    commands.root.command("eval")(evaluate)


def evaluate(
    checkpoint: CheckpointArgument,
    overrides: OverridesArgument = None,
    sets: SetsOption = None,
    against: AgainstOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure a checkpoint's loss, perplexity and bits per byte on each validation set. Writes nothing."""
    from longstride.trainer.checkpoint.locate import locate
    from longstride.trainer.cluster.join import joined
    from longstride.trainer.devices.setup import prepare_process
    from longstride.trainer.evaluation.request import evaluation_config, reference_result
    from longstride.trainer.evaluation.results import differences

    stored = locate(checkpoint)
    config, reference = evaluation_config(stored, sets or (), overrides or ()), reference_result(stored, against)
    prepare_process(config)
    with joined(config) as peers:
        from longstride.trainer.evaluation.checkpoint import evaluate_checkpoint

        record = evaluate_checkpoint(stored, config, peers)
    record |= {"checkpoint": stored.location, "not_comparable": differences(reference, record) if reference else []}
    if peers.is_leader and as_json:
        print_json(record)
    elif peers.is_leader:
        _print(record, str(against or "the run's own results"))


def _print(record: dict[str, Any], reference: str) -> None:
    from longstride.trainer.evaluation.results import FIGURES, shown_figures

    rows = [(name, *shown_figures(result)) for name, result in (*record["sets"].items(), ("overall", record))]
    print_table(("Set", *FIGURES), rows, title=f"{record['checkpoint']}, step {record['step']:,}")
    for reason in record["not_comparable"]:
        print(printable(f"Not comparable with {reference}: {reason}."))
