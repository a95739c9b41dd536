"""`longstride data inspect`: describes and checks shards."""

from pathlib import PurePosixPath
from typing import Annotated, Any

import typer

from longstride.data.base.errors import CheckFailedError, InputError
from longstride.data.base.units import format_bytes
from longstride.tools.console import JsonOption, data_app, print_json, print_table

_PROBLEMS_SHOWN = 20


@data_app.command()
def inspect(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A folder, file, glob, Megatron prefix or URL.")],
    dtype: Annotated[str | None, typer.Option(help="The token type, like uint16, if the files lack it.")] = None,
    eos_id: Annotated[int | None, typer.Option(help="The id that ends a document.")] = None,
    bos_id: Annotated[int | None, typer.Option(help="The id that starts a document.")] = None,
    boundaries: Annotated[str, typer.Option(help="auto, or separator to ignore the index.")] = "auto",
    tokenizer: Annotated[str | None, typer.Option(help="A tokenizer for decoding, if the corpus has none.")] = None,
    vocab_size: Annotated[int | None, typer.Option(min=1, help="Check that token ids are below this.")] = None,
    samples: Annotated[int, typer.Option(min=0, max=1000, help="How many documents to show.")] = 3,
    verify: Annotated[bool, typer.Option("--verify", help="Check every checksum, id and index entry.")] = False,
    storage_option: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="An fsspec option, like endpoint_url=URL.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Describe and check token shards: format, counts, document lengths, separator and samples.

    Without --verify, lengths come from the first 2^27 tokens. Damage that only --verify finds exits 1. A source that a
    run would refuse at start-up exits 2.
    """
    from longstride.data.base.files import Files
    from longstride.data.config import SourceConfig
    from longstride.data.corpus.catalog import check_boundaries, check_tokenizers, open_source
    from longstride.data.corpus.inspection import describe, summary
    from longstride.data.corpus.reader import SourceReader
    from longstride.data.corpus.verification import verify_source
    from longstride.trainer.config.loader import validate

    values = {"dtype": dtype, "eos_id": eos_id, "bos_id": bos_id, "boundaries": boundaries, "tokenizer": tokenizer}
    options = dict(map(_key_and_value, storage_option or ()))
    config = validate(SourceConfig, values | {"path": path, "storage_options": options}, "data inspect")
    source = open_source(PurePosixPath(path).name or path, config, vocab_size)
    check_tokenizers([source], vocab_size)
    if source.boundaries:
        check_boundaries(source)
    reader = SourceReader(source, Files())
    verdict = verify_source(reader, vocab_size) if verify else None
    problems = verdict.problems if verdict else []
    report = summary(source) if problems else describe(reader, samples=samples, whole=verify)
    if verdict:
        report |= {"verified": not problems, **verdict._asdict()}
    (print_json if as_json else _print)({"path": path, **report})
    if problems:
        heading = f"{len(problems):,} of {len(source.shards):,} shards are damaged:"
        raise CheckFailedError("\n".join([heading, *problems[:_PROBLEMS_SHOWN]]))


def _key_and_value(option: str) -> tuple[str, str]:
    key, equals, value = option.partition("=")
    if not equals:
        raise InputError("--storage-option takes KEY=VALUE, like endpoint_url=https://storage.example.")
    return key, value


def _print(report: dict[str, Any]) -> None:
    rows = [
        ("format", f"{report['format']}, {report['dtype']}"),
        ("shards", f"{report['shards']:,}, {format_bytes(report['bytes'])}"),
        ("tokens", f"{report['tokens']:,}"),
        ("documents", _documents(report)),
        ("tokenizer", report["tokenizer"] or "not recorded"),
    ]
    if report["loss_masks"]:
        rows.append(("loss masks", f"for {report['loss_masks']:,} of {report['shards']:,} shards"))
    if lengths := report.get("lengths"):
        figures = ", ".join(f"{name} {value:,.0f}" for name, value in lengths.items() if name != "measured")
        part = "" if lengths["measured"] == report["documents"] else f" (of the first {lengths['measured']:,})"
        rows.append(("lengths", figures + part))
    if report["boundaries"] and (separator := report.get("separator")):
        verbs = {"bos_id": "start", "eos_id": "end"}
        found = [f"{verb} with {separator[key]}" for key, verb in verbs.items() if separator[key] is not None]
        rows.append(("separator", f"documents {' and '.join(found)}" if found else "none that the documents share"))
    if report.get("verified"):
        checksums = f"{report['checksummed']:,} of {report['shards']:,} shards have checksums"
        matched = ", and match" * bool(report["checksummed"])
        rows.append(("verified", f"all read; {checksums}{matched}; the largest id is {report['largest_id']:,}"))
    for number, sample in enumerate(report.get("samples", ()), 1):
        shown = " ".join(map(str, sample["tokens"][:16])) + " ..." if sample["text"] is None else repr(sample["text"])
        rows.append((f"sample {number}", shown))
    print_table(("", ""), rows, title=report["path"])


def _documents(report: dict[str, Any]) -> str:
    if report["boundaries"] is None:
        return "unknown: there is no index. Give --eos-id, or --bos-id if the separator comes first"
    if report["documents"] is None:
        return "not counted, since that means reading every token; --verify counts them"
    return f"{report['documents']:,}, by the {report['boundaries']}"
