"""`longstride data plan`: what a run will read."""

import logging
from typing import Any

from longstride.data.base.units import format_count
from longstride.tools.commands.train import AcceptChangesOption, FromOption, NewStageOption
from longstride.tools.console import (
    ConfigArgument,
    JsonOption,
    OverridesArgument,
    data_app,
    print_json,
    print_table,
    printable,
)

log = logging.getLogger(__name__)

_COLUMNS = ("source", "size", "target share", "actual share", "tokens drawn", "epochs")
_PHASES_SHOWN = 16
_MANY_STEPS = 0.05


@data_app.command()
def plan(
    config: ConfigArgument,
    overrides: OverridesArgument = None,
    branch_from: FromOption = None,
    new_stage: NewStageOption = False,
    accept_changes: AcceptChangesOption = False,
    as_json: JsonOption = False,
) -> None:
    """Show what a run will read: each source's share, tokens and epochs in each phase, and the learning rate.

    It also shows skipped data, excluded documents and text that is read twice in an epoch. It warns if a sample of rows
    suggests that 5% of steps or more will exceed model.max_documents. A kind of row that is too rare for the sample
    is missed. If the run has begun, its history counts.
    """
    from longstride.data.sampling.reports import plan_report
    from longstride.data.sampling.segments import segment_report
    from longstride.trainer.run.outcome import Start
    from longstride.trainer.run.recipe import open_run_data
    from longstride.trainer.run.schedule import TrainingSchedule
    from longstride.trainer.run.vocabulary import load_run_config

    settings = load_run_config(config, overrides or (), branch_from)
    start = Start(branch_from=branch_from, new_stage=new_stage, accept_changes=accept_changes)
    catalog, recipe, last_step = open_run_data(settings, start)
    segments = None
    if settings.model.attention in ("auto", "cudnn"):
        segments = segment_report(recipe, catalog, settings.data, last_step, settings.model.max_documents)
    rates = TrainingSchedule(settings, recipe).sample_rates()
    extras = {"stage_start": recipe.stage_start, "learning_rate": rates, "max_documents": segments}
    (print_json if as_json else _print)(plan_report(recipe, last_step) | extras)
    if segments and segments["share_of_steps"] >= _MANY_STEPS:
        log.warning(
            f"About {segments['share_of_steps']:.0%} of steps will have a row with more documents than "
            f"model.max_documents ({segments['cap']:,}), by a sample of {segments['rows_sampled']:,} rows. On a GPU, "
            f"such a step takes a second, slower program. Set model.max_documents={segments['enough']}."
        )
    recipe.check_epochs(last_step)


def _print(report: dict[str, Any]) -> None:
    start = report["stage_start"]
    phases = [phase for phase in report["phases"] if phase["last_step"] > start]
    if start:
        print(f"The stage is steps {start + 1:,} to {report['steps']:,}.\n")
    for phase in phases[:_PHASES_SHOWN]:
        steps = f"Steps {phase['first_step']:,} to {phase['last_step']:,}"
        shape = f"{phase['batch_size']:,} rows of {phase['seq_len']:,}"
        _print_sources(f"{steps}: {shape}, {format_count(phase['tokens'])} tokens", phase["sources"])
    if len(phases) > _PHASES_SHOWN:
        print(f"{len(phases) - _PHASES_SHOWN:,} more phases follow; --json lists them all.\n")
    for skip in report["skips"]:
        print(f"The data of steps {skip['first']:,} to {skip['last']:,} is skipped. The run's epochs count it.\n")
    for name, since in ((name, each) for name, found in report["excluded"].items() for each in found["since"]):
        what = "{documents:,} documents, with {tokens:,} tokens, are left out from step {first_step:,} on.\n"
        print(printable(f"Of {name}, {what.format(**since)}"))
    if len(report["phases"]) > 1 or report["skips"] or len(report["sources"]) > len(phases[0]["sources"]):
        _print_sources(
            f"Whole run: {report['steps']:,} steps, {format_count(report['tokens'])} tokens", report["sources"]
        )
    rates = [(f"{at['step']:,}", format_count(at["tokens"]), f"{at['lr']:.3g}") for at in report["learning_rate"]]
    print_table(("step", "tokens", "learning rate"), rates, title="Learning rate")
    if found := report["max_documents"]:
        print(f"Most documents in a row, among {found['rows_sampled']:,} sampled: {found['most_in_a_row']:,}")


def _print_sources(title: str, sources: dict[str, Any]) -> None:
    rows = [
        (
            name,
            format_count(source["stock"]),
            f"{100 * source['share_asked']:.4g}%",
            f"{100 * source['share']:.4g}%",
            format_count(source["tokens_drawn"]),
            f"{source['epochs']:.4g}",
        )
        for name, source in sources.items()
    ]
    print_table(_COLUMNS, rows, title=title)
    for name, source in sources.items():
        if share := source["read_again"]:
            print(
                printable(
                    f"{100 * share:.3g}% of the text of {name} is read twice within an epoch, and as much is never "
                    "read in that epoch, since its order changes partway."
                )
            )
    print()
