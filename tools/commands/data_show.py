"""`longstride data show`: one batch, position by position."""

import contextlib
import json
import logging
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from longstride.data.base.errors import InputError
from longstride.tools.console import ConfigArgument, JsonOption, OverridesArgument, data_app, printable

if TYPE_CHECKING:
    from longstride.data.corpus.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_ROWS_SHOWN = 8
_SHOWN_WHOLE = 64
_BOUNDARIES_SHOWN = 8
_TEXT_SHOWN = 400
_LINE = "{:>8}  {:>8}  {:<18}  {:>8}  {:>8}  {:>8}  {}"


@data_app.command()
def show(
    config: ConfigArgument,
    overrides: OverridesArgument = None,
    step: Annotated[int, typer.Option(min=1, max=2**53, help="The step whose batch to show, from 1.")] = 1,
    row: Annotated[list[int] | None, typer.Option(min=0, help="Only this row, from 0. May be repeated.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Show every row and every position.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show a step's batch: tokens, text, labels, positions, documents and masks. Needs no devices."""
    from longstride.data.corpus.inspection import available_tokenizer
    from longstride.data.sampling.reports import row_reports
    from longstride.data.sampling.step_reader import StepReader
    from longstride.trainer.run.recipe import open_run_data
    from longstride.trainer.run.vocabulary import load_run_config

    loaded = load_run_config(config, overrides or ())
    catalog, recipe, last_step = open_run_data(loaded)
    batch_size, seq_len = recipe.shape(step)
    if row and max(row) >= batch_size:
        raise InputError(f"--row {max(row)}: step {step:,} has rows 0 to {batch_size - 1}.")
    if step > last_step:
        log.warning("The run ends at step %d. This is what step %d of a longer one would read.", last_step, step)
    numbers = row or range(batch_size if as_json or everything else min(batch_size, _ROWS_SHOWN))
    tokenizer = available_tokenizer(catalog)
    with contextlib.closing(
        StepReader(recipe, catalog, loaded.data, loaded.model.vocab_size, lambda _: numbers)
    ) as steps:
        rows = row_reports(steps, step, tokenizer)
    if as_json:
        _print_json({"step": step, "batch_size": batch_size, "seq_len": seq_len}, rows)
        return
    print(f"Step {step:,}: {batch_size:,} rows of {seq_len:,} tokens, {recipe.phase_at(step).settings.packing} packing")
    for report in rows:
        _print_row(report, tokenizer, everything)
    if not everything and (len(numbers) < batch_size or seq_len > _SHOWN_WHOLE):
        print("\n--row N picks a row; --all shows every position.")


def _print_json(heading: dict[str, int], rows: Iterable[dict[str, Any]]) -> None:
    """Prints row by row, since a whole batch as Python lists could take gigabytes."""
    from pydantic_core import to_json

    def encode(value: object) -> str:
        """pydantic writes numbers four times as fast, but refuses a file name that is not UTF-8."""
        return to_json(value).decode() if isinstance(value, list) else json.dumps(value)

    print(json.dumps(heading).removesuffix("}"), end=', "rows": [')
    for number, report in enumerate(rows):
        fields = ", ".join(f'"{name}": {encode(value)}' for name, value in report.items())
        print(f"{', ' if number else ''}{{{fields}}}", end="")
    print("]}")


def _print_row(row: dict[str, Any], tokenizer: "Tokenizer | None", everything: bool) -> None:
    origin = f"{row['source']}, epoch {row['epoch']}, from token {row['offset']:,} of {row['shard']}"
    print(printable(f"\nRow {row['row']}: {origin}; {sum(row['loss_mask']):,} labels are scored"))
    if (text := row["text"]) is not None:
        print(repr(text) if everything or len(text) <= _TEXT_SHOWN else f"{text[:_TEXT_SHOWN]!r} ...")
    print(_LINE.format("column", "token", "text", "label", "position", "document", "scored"))
    previous = -1
    for column in range(len(row["tokens"])) if everything else _telling_columns(row):
        if column > previous + 1:
            print(f"{'...':>8}")
        token, label, position, segment, scored = (
            row[name][column] for name in ("tokens", "labels", "positions", "segment_ids", "loss_mask")
        )
        spelt = repr(tokenizer.decode([token])) if tokenizer else ""
        print(_LINE.format(column, token, spelt, label, position, segment, "yes" if scored else "no"))
        previous = column


def _telling_columns(row: dict[str, Any]) -> Sequence[int]:
    """The two ends of a row, and the surroundings of its first few boundaries and ends of masked stretches."""
    length, segments, scored = len(row["tokens"]), row["segment_ids"], row["loss_mask"]
    if length <= _SHOWN_WHOLE:
        return range(length)
    boundaries = [
        column
        for column in range(1, length)
        if segments[column] != segments[column - 1]
        or not row["positions"][column]
        or scored[column - 1 : column + 1] == [False, True]
        or scored[column - 1 : column + 2] == [True, False, False]
    ]
    centres = (2, *boundaries[:_BOUNDARIES_SHOWN], length)
    return sorted({column for centre in centres for column in range(max(centre - 3, 0), min(centre + 3, length))})
