"""What all commands share: the Typer apps that they register with, common arguments, and output."""

import functools
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer

ConfigArgument = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file, or the name of a shipped config.")]
OverridesArgument = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Config overrides, like optimizer.lr=1e-3.")
]
CheckpointArgument = Annotated[
    str,
    typer.Argument(metavar="CKPT", help="A run folder (its newest verified step), RUN@STEP, or a step's path or URL."),
]
RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="A run folder.")]
JsonOption = Annotated[
    bool, typer.Option("--json", help="Print one JSON object and nothing else on stdout. The manual lists its fields.")
]

_group = functools.partial(
    typer.Typer, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
app = _group(help="Pretrain language models with JAX, with exact recovery from failures.")
app.add_typer(data_app := _group(help="Prepare, inspect and trace training data."), name="data")
app.add_typer(checkpoint_app := _group(help="List, verify, pin and average checkpoints."), name="checkpoint")


def print_json(report: dict[str, Any]) -> None:
    from longstride.trainer.metrics.events import encode_record

    sys.stdout.write(encode_record(report).decode())


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    """Prints a table. No cell is read as Rich markup, and none is cut off when the output is a pipe."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, show_header=any(columns))
    for column in columns:
        table.add_column(Text(column), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 200)
    if title:
        console.print(Text(printable(title), style="bold"))
    with console.capture() as drawn:
        console.print(table)
    print(*(line.rstrip() for line in drawn.get().splitlines()), sep="\n")


def printable(text: str) -> str:
    """Escapes control characters, so that a user's text cannot control the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)
