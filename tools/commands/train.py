"""`longstride train`: starts or resumes a run in this process."""

import logging
import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from longstride.tools.console import ConfigArgument, OverridesArgument, app, printable

if TYPE_CHECKING:
    from longstride.trainer.config import Config
    from longstride.trainer.run.outcome import Outcome

log = logging.getLogger(__name__)

StopAtOption = Annotated[
    int | None,
    typer.Option(
        min=1,
        metavar="STEP",
        help="Save and exit 0 after this step. The learning-rate schedule still follows train.length.",
    ),
]
RewindOption = Annotated[
    int | None,
    typer.Option(
        min=0,
        metavar="STEP",
        help="Go back to this step's checkpoint, or to 0, and abandon the later steps. If the run has already done so "
        "with this config, it resumes, unless it has since diverged or been started without the flag.",
    ),
]
FromOption = Annotated[
    str | None,
    typer.Option(
        "--from",
        metavar="CKPT",
        help="Start a new run from this checkpoint's weights, optimizer state and data position.",
    ),
]
NewStageOption = Annotated[
    bool,
    typer.Option("--new-stage", help="With --from: count the length, warm-up, schedule and data phases from there."),
]
AcceptChangesOption = Annotated[
    bool, typer.Option("--accept-changes", help="Resume although the config has changed in ways that alter the run.")
]


@app.command()
def train(
    config: ConfigArgument,
    overrides: OverridesArgument = None,
    stop_at: StopAtOption = None,
    rewind: RewindOption = None,
    branch_from: FromOption = None,
    new_stage: NewStageOption = False,
    accept_changes: AcceptChangesOption = False,
) -> None:
    """Start a run, or resume it from its newest verified checkpoint."""
    from longstride.tools.hf.architecture import why_not_exportable
    from longstride.trainer.config.loader import load_config
    from longstride.trainer.distributed.rank_info import find_rank_info
    from longstride.trainer.parallel.setup import prepare_process
    from longstride.trainer.run.outcome import Start
    from longstride.trainer.train import train as run_training

    loaded = load_config(config, overrides or ())
    prepare_process(loaded)
    if find_rank_info(os.environ).rank == 0 and (reason := why_not_exportable(loaded.model)):
        log.warning(f"This model could not be exported to Hugging Face's format. {reason}")
    start = Start(
        stop_at=stop_at, rewind=rewind, branch_from=branch_from, new_stage=new_stage, accept_changes=accept_changes
    )
    outcome = run_training(loaded, start)
    if outcome.is_leader and outcome.step is not None:
        print(printable(_farewell(loaded, outcome)))
    raise typer.Exit(outcome.exit_code)


def _farewell(config: "Config", outcome: "Outcome") -> str:
    nearby = os.path.relpath(config.run.dir)
    folder = config.run.dir if nearby.startswith("..") else nearby
    if outcome.stopped_by:
        return (
            f"Stopped with step {outcome.step} saved and verified in {folder}, by the callback {outcome.stopped_by}\n"
            "To go on, change that callback's options or remove it from extensions.callbacks."
        )
    if outcome.ending != "done":
        return f"Stopped with step {outcome.step} saved and verified in {folder}. Run the command again to go on."
    program = (
        "longstride" if shutil.which("longstride") else os.path.relpath(Path(sys.executable).parent / "longstride")
    )
    commands = [
        ("status", folder),
        ("report", folder),
        ("checkpoint", "verify", folder),
        ("drill", f"{folder}/config.yaml"),
    ]
    lines = [f"Done: step {outcome.step} is saved and verified in {folder}.", *_baseline(config), "Try next:"]
    return "\n".join([*lines, *(f"  {shlex.join((program, *command))}" for command in commands)])


def _baseline(config: "Config") -> list[str]:
    """If the run trained on the sample corpus, a line that gives a unigram model's loss for comparison."""
    from longstride.data.corpus import sample

    paths = [source.path for source in config.data.sources.values()]
    if not all(path.startswith(sample.SCHEME) for path in paths):
        return []
    return [
        f"Knowing only how often each byte occurs in this text gives a loss of {sample.unigram_entropy(*paths):.2f}."
    ]
