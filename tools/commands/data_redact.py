"""`longstride data redact`: a corpus without the text of some documents."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from longstride.data.base.errors import import_extra
from longstride.tools.console import JsonOption, data_app, print_json, printable

log = logging.getLogger(__name__)


@data_app.command()
def redact(
    corpus: Annotated[str, typer.Argument(metavar="CORPUS", help="The --out of `data prepare`, or a source's path.")],
    documents: Annotated[
        Path, typer.Option(metavar="FILE", help="The documents to blank, listed as for a source's exclude.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder, best on the same file system.")],
    dtype: Annotated[str | None, typer.Option(help="The source's dtype, if the config gives one.")] = None,
    eos_id: Annotated[int | None, typer.Option(help="The source's eos_id, if the config gives one.")] = None,
    bos_id: Annotated[int | None, typer.Option(help="The source's bos_id, if the config gives one.")] = None,
    boundaries: Annotated[str, typer.Option(help="The source's boundaries, as in the config.")] = "auto",
    as_json: JsonOption = False,
) -> None:
    """Write a copy of a corpus with some documents blanked. A run accepts the copy as the same source.

    The corpus must be on a file system, and is not changed. Unchanged shards become hard links. If no entry matches, or
    a shard to be rewritten fails its checksum, nothing is written and the command exits 2.

    Files that are no part of the corpus are left out, since they may hold the text. Evaluation passes over redacted
    documents.
    """
    import_extra("pyarrow", "prepare")
    from longstride.data.config import SourceConfig
    from longstride.data.prepare import redaction
    from longstride.trainer.config.loader import validate

    values = {"path": corpus, "dtype": dtype, "eos_id": eos_id, "bos_id": bos_id, "boundaries": boundaries}
    config = validate(SourceConfig, values, "data redact")
    report = redaction.redact(config, str(documents.expanduser()), out.expanduser().absolute())
    if count := report["unmatched"]["count"]:
        examples = ", ".join(report["unmatched"]["first"][:3]) + ", ..." * (count > 3)
        log.warning(f"Entries that name no document: {count:,} ({examples}).")
    if as_json:
        print_json(report)
        return
    shards = ", ".join(f"{count:,} {how}" for how, count in report["shards"].items() if count)
    above = Path(config.path).parent
    print(f"Blanked {report['documents']:,} documents, with {report['tokens']:,} tokens. Shards: {shards}.")
    old = above if (above / "report.json").exists() else corpus  # A split's samples are in the report above it.
    print(printable(f"Change the run's paths to the copy in {out}. The text is gone once you have deleted {old}."))
