"""The report on a prepared corpus: as data, and as text to read."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from longstride.data.corpus.provenance import SPLITS
from longstride.data.prepare.records import BAD_REASONS
from longstride.data.prepare.tables import Row
from longstride.data.prepare.tally import LISTED, Tally

VERSION = 1
PARAPHRASES = "Only shared wording is found: a paraphrase or a translation of a benchmark gets through."
_LOSS_KEYS = ("characters", "lost_characters", "documents", "unknown_tokens")
Report = dict[str, Any]


def build_report(tally: Tally, ignored: Sequence[str], takedown: Sequence[str]) -> Report:
    outcomes, tokens = Counter[str](), Counter[str]()
    for kind, documents in tally.documents.items():
        outcomes[kind[0]] += documents
        tokens[kind[0]] += tally.tokens[kind]
    kept = sum(outcomes[split] for split in SPLITS)
    unmatched = [entry for entry in takedown if entry not in tally.taken_down]
    return {
        "version": VERSION,
        "read": outcomes.total(),
        "kept": kept,
        "dropped": outcomes.total() - kept,
        **{split: outcomes[split] for split in SPLITS},
        "tokens": {split: tokens[split] for split in SPLITS},
        "padding": {"tokens": tally.padding, "share": tally.padding / max(tally.padding + tokens["train"], 1)},
        "dropped_by_reason": {reason: count for reason, count in sorted(outcomes.items()) if reason not in SPLITS},
        "by_source": _break_down(tally, 1),
        "by_language": _break_down(tally, 2),
        "skipped": {"count": sum(outcomes[reason] for reason in BAD_REASONS), "first": tally.skipped},
        "ignored_files": {"count": len(ignored), "first": list(ignored[:LISTED])},
        "unmatched_takedowns": {"count": len(unmatched), "first": unmatched[:LISTED]},
        "tokenizer_loss": {key: tally.tokenizer_loss[key] for key in _LOSS_KEYS},
        "samples": tally.samples,
    }


def _break_down(tally: Tally, by: int) -> dict[str, Any]:
    groups: dict[str, Any] = {}
    for kind, documents in sorted(tally.documents.items()):
        group = groups.setdefault(kind[by], {"train": 0, "validation": 0, "tokens": 0, "dropped": {}})
        counts = group if kind[0] in SPLITS else group["dropped"]
        counts[kind[0]] = counts.get(kind[0], 0) + documents
        group["tokens"] += tally.tokens[kind]
    return groups


def warnings_of(report: Report) -> Iterator[str]:
    """Yields the warnings that the command prints, so that a user sees them without opening the report."""
    if count := report["skipped"]["count"]:
        yield f"Bad records skipped: {count:,}. The folder `dropped` lists them all."
        for row in report["skipped"]["first"][:10]:
            yield f"{row['file']}, line {row['line']}: {row['detail']}"
    for key, what in (
        ("ignored_files", "Files passed over as hidden, not included, not data or of no known format"),
        ("unmatched_takedowns", "Take-down entries that name no document"),
    ):
        if count := report[key]["count"]:
            yield f"{what}: {count:,} ({', '.join(report[key]['first'][:3])}{', ...' * (count > 3)})."
    if (loss := report.get("tokenizer_loss")) and loss["lost_characters"]:
        yield (
            "The tokenizer loses or changes {lost_characters:,} of {characters:,} characters ({share:.2%}), in "
            "{documents:,} documents, and gives its unknown token {unknown_tokens:,} times."
        ).format(**loss, share=loss["lost_characters"] / loss["characters"])
    if report["validation"] and report["settings"]["dedup"]["near"] == "off":
        yield "With dedup.near=off, near copies may lie on both sides of the split."


def summary_lines(report: Report, most: int) -> Iterator[str]:
    """The counts, with the `most` largest sources and languages."""
    yield f"Read {report['read']:,} documents: kept {report['kept']:,}, dropped {report['dropped']:,}."
    for split in SPLITS:
        if report[split]:
            yield f"  {split}: {report[split]:,} documents, {report['tokens'][split]:,} tokens"
    if row_length := report["settings"]["shards"].get("row_length"):
        yield "  padding to rows of {:,}: {tokens:,} tokens, {share:.2%} of train".format(
            row_length, **report["padding"]
        )
    if report["dropped"]:
        yield f"  dropped: {_reasons(report['dropped_by_reason'])}"
    if (clusters := report["clusters"]) and clusters["count"]:
        yield "Clusters of kept copies: {count:,}, with {documents:,} documents; the largest has {largest:,}.".format(
            **clusters
        )
    if contamination := report["contamination"]:
        fate = "dropped" if contamination["action"] == "drop" else "marked but not dropped"
        yield f"Documents that overlap a benchmark, {fate}: {_reasons(contamination['documents']) or 'none'}."
        yield f"  {contamination['note']}"
    for title in ("source", "language"):
        groups = sorted(report[f"by_{title}"].items(), key=lambda group: -group[1]["tokens"])
        yield f"By {title}:"
        for name, group in groups[:most]:
            dropped = f"; dropped: {_reasons(group['dropped'])}" if group["dropped"] else ""
            kept = "{train:,} train, {validation:,} validation, {tokens:,} tokens".format(**group)
            yield f"  {name}: {kept}{dropped}"
        if len(groups) > most:
            yield f"  and {len(groups) - most:,} more, in report.json"


def report_text(report: Report) -> str:
    lines = [*summary_lines(report, LISTED), *warnings_of(report)]
    for outcome in sorted(report["samples"], key=lambda outcome: (outcome not in SPLITS, outcome)):
        lines += ["", f"==== Samples: {outcome} ===="]
        lines += (line for sample in report["samples"][outcome] for line in _sample_lines(sample))
    # A document's control characters must not reach the terminal of whoever reads this.
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in "\n".join(lines)) + "\n"


def _sample_lines(sample: Row) -> Iterator[str]:
    notes = "".join(f"; {sample[name]}" for name in ("benchmark", "detail") if sample[name])
    yield f"\n-- {sample['id']} ({sample['file']}, line {sample['line']}){notes}"
    yield textwrap.indent("(withheld)" if sample["text"] is None else sample["text"], "    ")


def _reasons(counts: dict[str, int]) -> str:
    return ", ".join(
        f"{name} {count:,}" for name, count in sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    )
