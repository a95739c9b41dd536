"""`longstride status`: prints the state of one or more runs as tables, JSON or Prometheus metrics."""

import os
import statistics
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from longstride.data.base.errors import InputError
from longstride.data.base.units import format_bytes, format_count, format_seconds
from longstride.tools.console import JsonOption, RunArgument, app, print_json, print_table


@app.command()
def status(
    run: RunArgument,
    more: Annotated[list[str] | None, typer.Argument(metavar="[RUN]...", help="More runs, one line each.")] = None,
    as_json: JsonOption = False,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh the display until Ctrl-C.")] = False,
    every: Annotated[float, typer.Option(min=0.1, max=86400, metavar="SECONDS", help="Interval of --watch.")] = 5,
    prometheus: Annotated[bool, typer.Option("--prometheus", help="Print metrics in Prometheus' format.")] = False,
) -> None:
    """Show a run's progress, its newest checkpoints, and where its time went."""
    from longstride.tools.launch.prometheus import as_text
    from longstride.tools.launch.status import read_status, read_statuses

    if prometheus and (as_json or watch):
        raise InputError("--prometheus prints one text, so it goes with neither --json nor --watch.")
    named = (Path(name).expanduser() for name in (run, *(more or ())))
    folders = list({os.path.abspath(folder): folder for folder in named}.values())
    while True:
        reports = read_statuses(folders) if more or watch else [read_status(folders[0], time.time())]
        if prometheus:
            print(as_text(reports), end="")
        elif as_json:
            print_json({"runs": reports} if more else reports[0])
        else:
            if watch:
                print("\x1b[H\x1b[2J" if sys.stdout.isatty() else "\n", time.strftime("%Y-%m-%d %H:%M:%S"), sep="")
            if more or "error" in reports[0]:
                _print_lines(reports)
            else:
                _print_whole(reports[0])
        if not watch:
            break
        sys.stdout.flush()
        time.sleep(every)
    if not prometheus and (errors := [report["error"] for report in reports if "error" in report]):
        raise InputError("\n".join(errors))


def _print_lines(reports: list[dict[str, Any]]) -> None:
    columns = ("state", "step", "loss", "tokens/s", "MFU", "last verified", "goodput", "training left", "events")
    rows = []
    for report in reports:
        cells = {"state": "unreadable", "events": report["error"]} if "error" in report else dict(_summary(report))
        rows.append([report["run"], *(cells.get(name, "-") for name in columns)])
    print_table(("run", *columns), rows)


def _print_whole(report: dict[str, Any]) -> None:
    from longstride.trainer.metrics.goodput import CATEGORIES

    print_table(("", ""), _summary(report), title=report["run"])
    ledger = report["ledger"]
    if wall := ledger["wall_seconds"]:
        times = [*((label, ledger["seconds"][name]) for name, label in CATEGORIES.items()), ("wall time", wall)]
        print()
        print_table(("", "time", "share"), [(what, format_seconds(t), f"{t / wall:.1%}") for what, t in times])
    if restarts := ledger["restarts"]:
        means = {phase: statistics.mean(restart[phase] for restart in restarts) for phase in restarts[0]}
        rows = [
            (phase.replace("_", " "), format_seconds(t), format_seconds(restarts[-1][phase]))
            for phase, t in means.items()
        ]
        print()
        print_table(("restart", f"mean of {len(restarts):,}", "last"), rows)


def _summary(report: dict[str, Any]) -> list[tuple[str, str]]:
    from longstride.tools.sweep.promised import describe_distance

    def shown(key: str, form: Any) -> str:
        return "-" if report[key] is None else str(form(report[key]))

    def checkpoint(found: dict[str, Any]) -> str:
        return f"step {found['step']:,}, {format_seconds(found['age_seconds'])} ago"

    ledger = report["ledger"]
    detail = f"in phase {report['phase']}" if report["phase"] else f"{format_seconds(report['silent_seconds'])} ago"
    stage = f", in a stage that began after step {report['stage_start']:,}" if report["stage_start"] else ""
    return [
        ("state", f"{report['state']} ({detail})"),
        ("step", f"{report['step']:,} of {shown('total_steps', '{:,}'.format)}{stage}"),
        ("tokens", f"{shown('tokens', format_count)} of {shown('total_tokens', format_count)}"),
        ("loss", shown("loss", "{:.4f}".format)),
        *([("forecast", describe_distance(report["forecast"], report["total_steps"]))] if report["forecast"] else []),
        ("tokens/s", shown("tokens_per_second", format_count)),
        ("MFU", shown("mfu", "{:.1%}".format)),
        *([("device memory", f"{format_bytes(peak)} at most")] if (peak := report["device_memory_bytes"]) else []),
        *([("busiest expert", f"{load:.2f} times the mean load")] if (load := report["expert_load_max"]) else []),
        *([("last local", checkpoint(report["last_local"]))] if report["last_local"] else []),
        ("last verified", shown("last_verified", checkpoint)),
        ("last archived", shown("last_archived", checkpoint)),
        ("training left", shown("remaining_seconds", format_seconds)),
        (
            "expected finish",
            shown("expected_finish", lambda at: time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(at))),
        ),
        ("goodput", f"{report['goodput']:.1%}"),
        ("failures", f"{ledger['failures']:,}, with {ledger['recomputed_steps']:,} steps to do again"),
        ("last failure", shown("last_failure", lambda event: event.get("cause"))),
        ("events", ", ".join(f"{count:,} {name}" for name, count in report["alerts"].items() if count) or "-"),
        *(("straggler", f"{host}: {cause}") for host, cause in report["stragglers"].items()),
    ]
