"""`longstride report`, which draws runs or a sweep as an HTML page."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from longstride.tools.console import JsonOption, app, print_json, printable


class Axis(StrEnum):
    STEP = "step"
    TOKENS = "tokens"


@app.command()
def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Up to 30 run folders, or one sweep's folder.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="By default RUN/report.html, or report.html for several runs.")
    ] = None,
    by: Annotated[Axis, typer.Option(help="What the charts' horizontal axis counts.")] = Axis.TOKENS,
    as_json: JsonOption = False,
) -> None:
    """Write one self-contained HTML page with losses, loss spikes, the data mixture, failures and goodput.

    It is safe while a job is running. An earlier report is replaced, but no other file is.
    """
    from longstride.tools.report.history import read_histories
    from longstride.tools.report.learning import not_comparable
    from longstride.tools.report.page import headline, render, write_page
    from longstride.tools.sweep.trials import is_sweep, read_sweep

    report: dict[str, Any]
    if len(runs) == 1 and is_sweep(folder := Path(runs[0]).expanduser()):
        from longstride.tools.report.sweep import render_sweep

        results = read_sweep(folder)
        path = write_page(out or folder, render_sweep(folder, results))
        report = {"runs": [result.to_json(folder.absolute()) for result in results]}
    else:
        histories, drawn = read_histories(runs)
        path = write_page(out or Path(runs[0] if len(histories) == 1 else "."), render(drawn, by.value))
        report = {"runs": [headline(history) for history in histories], "not_comparable": not_comparable(histories)}
    if as_json:
        print_json({"path": str(path.absolute())} | report)
    else:
        print(printable(f"Wrote {path}"))
