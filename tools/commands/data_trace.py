"""`longstride data trace`: from a step to its documents, and from a document to its steps."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from longstride.data.base.errors import InputError, import_extra
from longstride.tools.console import JsonOption, OverridesArgument, data_app, print_json, print_table, printable

if TYPE_CHECKING:
    from longstride.trainer.run.recipe import RunData

_READS_SHOWN = 50
_FACTS = ("id", "url", "source", "collected", "language", "license", "sha256", "cluster", "processing_version")


@data_app.command()
def trace(
    run: Annotated[str, typer.Argument(metavar="RUN|CONFIG", help="A run folder, or the config of a run to come.")],
    overrides: OverridesArgument = None,
    step: Annotated[int | None, typer.Option(min=1, help="Show the documents that this step reads.")] = None,
    row: Annotated[int | None, typer.Option(min=0, help="Only this row of the step, from 0.")] = None,
    document: Annotated[
        str | None,
        typer.Option("--document", metavar="ID|URL|SHA256", help="Show the steps that read this document."),
    ] = None,
    until: Annotated[int | None, typer.Option(min=1, metavar="STEP", help="Search only up to this step.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Find which documents a step reads, or which steps read a document, without replaying the run.

    A document's steps include those of its exact copies, and steps still to come. A SHA-256 may be cut to 12 digits. A
    source that has left the config is traced in its last local folder, which needs only its manifest and provenance.
    """
    if (step is None) == (document is None) or (row if step is None else until) is not None:
        raise InputError("Give either --step N [--row R] or --document ID [--until STEP].")
    import_extra("pyarrow", "prepare")
    from longstride.data.prepare.trace import lost_source, trace_document, trace_step

    catalog, recipe, last_step = _open(run, overrides or [])
    if step is not None:
        if step > last_step:
            raise InputError(f"The run ends at step {last_step:,}. To look past it, add train.length='{step} steps'.")
        (print_json if as_json else _print_step)(trace_step(recipe, catalog.sources, step, row))
    elif document is not None:
        report = trace_document(recipe, catalog.sources, document, until or last_step)
        (print_json if as_json else _print_document)(report)
        if report["lost"]:
            raise lost_source(report["lost"][0])


def _open(run: str, overrides: list[str]) -> "RunData":
    """Opens a config, or a run folder with its recorded recipe. Refuses a corpus that has changed since."""
    from longstride.data.corpus.catalog import open_catalog
    from longstride.data.sampling.identity import SourceIdentity, check_unchanged
    from longstride.trainer.config.foreign import saved_config
    from longstride.trainer.run.folder import CONFIG_FILE
    from longstride.trainer.run.recipe import RunData, open_run_data, read_recipe
    from longstride.trainer.run.vocabulary import load_run_config

    recorded = read_recipe(Path(run))
    if recorded is None:
        return open_run_data(load_run_config(run, overrides))
    config, (_, recipe) = saved_config(Path(run) / CONFIG_FILE, overrides, reads="data"), recorded
    catalog = open_catalog(config.data, config.model.vocab_size)
    check_unchanged(recipe.stocks, {name: SourceIdentity.of(source) for name, source in catalog.sources.items()})
    return RunData(catalog, recipe, recipe.last_step(config.train.length))


def _print_step(report: dict[str, Any]) -> None:
    lines = []
    for row in report["rows"]:
        start = [row["row"], row["source"]]
        if row["documents"] is None:
            lines.append([*start, "", f"no provenance: {row['shard']} from token {row['offset']:,}", "", "", ""])
        for document in row["documents"] or ():
            first, stop = document["positions"]
            origin = f"{document['file']}:{document['line']}"
            name = document["id"] + " (excluded)" * document["excluded"]
            facts = [name, origin, document["license"] or "", document["sha256"][:16]]
            lines.append([*start, f"{first}-{stop - 1}", *facts])
    print_table(["row", "source", "tokens", "document", "from", "licence", "sha256"], lines, f"Step {report['step']:,}")


def _print_document(report: dict[str, Any]) -> None:
    for document in report["left_out"]:
        fate = "held out for validation" if document["reason"] == "validation" else f"dropped: {document['reason']}"
        print(printable(f"{document['id']} ({document['file']}:{document['line']}) was {fate}."))
    for document in report["documents"]:
        reads = [f"step {read['step']} row {read['row']}" for read in document["reads"]]
        more = f" and {len(reads) - _READS_SHOWN:,} more (see --json)" if len(reads) > _READS_SHOWN else ""
        lines = [(name, document[name]) for name in _FACTS if document[name]]
        lines += [
            ("from", f"{document['file']}:{document['line']}"),
            ("stored", f"{document['shard']}, {document['tokens']:,} tokens from {document['offset']:,}"),
            ("read by", ", ".join(reads[:_READS_SHOWN]) + more or "no step"),
        ]
        lines += [("excluded", f"from step {document['excluded_from']} on")] * bool(document["excluded_from"])
        lines += [("text", "redacted")] * document["redacted"]
        print_table(["", ""], lines, f"In the source {document['data_source']}")
    bound = "at least " if report["lost"] or report["untraceable"] else ""
    print(f"Its text is read by {bound}{len(report['steps']):,} of the steps 1 to {report['last_step']:,}.")
    if report["untraceable"]:
        print(printable(f"Not searched, for lack of provenance: {', '.join(report['untraceable'])}."))
