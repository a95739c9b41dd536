"""`longstride check`."""

from pathlib import Path
from typing import Annotated

import typer

from longstride.data.errors import Exit
from longstride.tools.console import Commands, ConfigArgument, JsonOption, OverridesArgument, print_json, print_table

_RESULTS = {True: "passed", False: "FAILED", None: "does not apply"}


def register(commands: Commands) -> None:
    commands.root.command()(check)


def check(
    config: ConfigArgument,
    overrides: OverridesArgument = None,
    fit_steps: Annotated[int, typer.Option(min=1, metavar="N", help="The most steps for fitting one batch.")] = 1000,
    scratch: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where three checkpoints may lie while the checks run.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Test the model, the data and resuming, before a run. Exits 1 if a check fails. The run folder is not touched."""
    from longstride.tools.checks.config import for_checking
    from longstride.trainer.cluster.join import joined
    from longstride.trainer.config_loader import load_config
    from longstride.trainer.devices.setup import prepare_process

    loaded = for_checking(load_config(config, overrides or ()))
    prepare_process(loaded)
    with joined(loaded) as peers:
        from longstride.tools.checks.suite import run_checks

        verdicts = run_checks(loaded, peers, fit_steps=fit_steps, scratch=scratch)
    passed = all(verdict.passed is not False for verdict in verdicts.values())
    if peers.is_leader and as_json:
        print_json({"passed": passed, "checks": {name: verdict._asdict() for name, verdict in verdicts.items()}})
    elif peers.is_leader:
        print_table(
            ("Check", "Result", "Detail"), [(name, _RESULTS[v.passed], v.detail) for name, v in verdicts.items()]
        )
    raise typer.Exit(Exit.DONE if passed else Exit.FAILED)
