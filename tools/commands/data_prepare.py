"""`longstride data prepare`: from text files to a corpus."""

import glob
import json
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from longstride.data.base.errors import InputError, import_extra
from longstride.tools.console import JsonOption, data_app, print_json, printable

if TYPE_CHECKING:
    from longstride.data.prepare.config import PrepareConfig

_OVERRIDE = re.compile(r"[\w.-]+=.*", re.S)
_GROUPS_SHOWN = 10


@data_app.command()
def prepare(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT... [KEY=VALUE]...",
            help="JSON, CSV, Parquet, Arrow, WARC, text or HTML: files, folders, globs or URLs. Then any settings.",
        ),
    ],
    out: Annotated[str, typer.Option(metavar="DIR", help="The folder to write the corpus and its report to.")],
    tokenizer: Annotated[
        str | None, typer.Option(metavar="T", help="`bytes`, a tokenizer's file or folder, or a Hugging Face name.")
    ] = None,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="A YAML file of settings.")] = None,
    text_field: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="The field to read, by default text. Repeat it to join several."),
    ] = None,
    bos: Annotated[bool, typer.Option("--bos", help="Start each document with BOS.")] = False,
    validation: Annotated[str | None, typer.Option(metavar="FRACTION", help="Share of documents to hold out.")] = None,
    split_by: Annotated[str | None, typer.Option(metavar="cluster|source|time", help="The unit to hold out.")] = None,
    benchmark: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="Report documents that overlap this benchmark. May be repeated."),
    ] = None,
    skip_bad: Annotated[bool, typer.Option("--skip-bad", help="Count and list bad records, and go on.")] = False,
    row_length: Annotated[
        str | None,
        typer.Option(metavar="N", help="Pack by best fit, so that rows of N tokens split no document that fits."),
    ] = None,
    workers: Annotated[str | None, typer.Option(metavar="N", help="Parallel tasks; by default one per core.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Start again, and replace the corpus in DIR.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Turn text, conversations or token ids into shards, with provenance, deduplication and a validation split.

    Run the same command again to resume, but leave out --overwrite. Resuming needs the same versions of datatrove,
    Trafilatura and ftfy. No file of yours is ever deleted. docs/reference/prepare-settings.md lists the settings.
    """
    overrides = [argument for argument in arguments if _is_override(argument)]
    inputs = [argument for argument in arguments if argument not in overrides]
    if not inputs:
        raise InputError("Name at least one file or folder to read.")
    flags = {
        "tokenizer.name": tokenizer,
        "tokenizer.add_bos": bos,
        "fields.text": text_field[0] if text_field and len(text_field) == 1 else text_field or None,
        "validation.fraction": validation,
        "validation.by": split_by,
        "contamination.benchmarks": benchmark,
        "input.skip_bad": skip_bad,
        "shards.row_length": row_length,
        "executor.workers": workers,
    }
    settings = _load_settings(
        config, {key: value for key, value in flags.items() if value not in (None, False)}, overrides
    )
    for library in ("datatrove", "pyarrow", "orjson", "regex", "xxhash", "xopen", "w3lib", "warcio"):
        import_extra(library, "prepare")
    from longstride.data.prepare import pipeline
    from longstride.data.prepare.report import summary_lines

    report = pipeline.prepare(inputs, out, settings, overwrite=overwrite)
    if as_json:
        print_json(report)
        return
    print(printable("\n".join(summary_lines(report, _GROUPS_SHOWN))))
    print(printable(f"The corpus is in {out}. Samples of kept and dropped documents: {Path(out) / 'report.txt'}"))


def _is_override(argument: str) -> bool:
    """Whether an argument is KEY=VALUE. An existing path is not, even one like `year=2024/*.parquet`."""
    return (
        bool(_OVERRIDE.fullmatch(argument))
        and not os.path.lexists(argument)
        and not any(glob.iglob(argument, recursive=True))
    )


def _load_settings(file: Path | None, flags: dict[str, Any], overrides: list[str]) -> "PrepareConfig":
    """Flags win over the file, and overrides over both."""
    from longstride.data.prepare.config import PrepareConfig
    from longstride.trainer.config.loader import apply_overrides, validate
    from longstride.trainer.config.yaml_text import read_yaml

    values = (read_yaml(file) if file else None) or {}
    if not isinstance(values, dict):
        raise InputError(f"{file} holds no keys. Settings are in sections such as `filters:` and `dedup:`.")
    quoted = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in flags.items()]
    values = apply_overrides(values, [*quoted, *overrides])
    if not values.get("tokenizer"):
        raise InputError("Name a tokenizer with --tokenizer: `bytes`, a tokenizer.json, or a Hugging Face name.")
    return validate(PrepareConfig, values, str(file or "settings"))
