"""Decides which documents a run excludes, and from which step. An exclusion is permanent for the run."""

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from longstride.data.config import DataConfig
from longstride.data.corpus.catalog import Catalog
from longstride.data.corpus.spans import SpanFinder, joined, to_text, without
from longstride.data.corpus.takedown import entries_in, find_documents, read_list
from longstride.data.sampling.identity import Exclusions, SourceIdentity

log = logging.getLogger(__name__)
_EXAMPLES = 20


def find_exclusions(
    config: DataConfig, catalog: Catalog, earlier: Mapping[str, SourceIdentity]
) -> dict[str, Exclusions]:
    """Returns the documents to exclude: those listed, those redacted, and those excluded at the `earlier` start.

    A list that has not changed since that start is not looked up again.
    """
    found = {}
    for name, source in catalog.sources.items():
        path, redacted = config.sources[name].exclude, source.redacted
        has_earlier = any(stock.excluded for stock in earlier.values())
        known = _of_same_tokens(SourceIdentity.of(source), earlier).values() if has_earlier else []
        if not (path or known or len(redacted)):
            continue
        content, parts = read_list(path) if path else b"", [redacted, *(each.spans for each in known)]
        listed = hashlib.sha256(source.boundary_rule.encode() + content).hexdigest()[:32]
        if (record := next((each for each in known if each.listed == listed), None)) is None:
            [spans], unmatched, _ = find_documents([source], entries_in(content, str(path)), str(path))
            if gone := len(without(joined(parts), joined([spans, redacted]))):
                log.warning(f"Source {name}: {gone:,} documents are no longer listed under exclude, and stay out.")
            record = Exclusions((), listed, len(unmatched), tuple(entry[:200] for entry in unmatched[:_EXAMPLES]))
            parts.append(spans)
        if record.unmatched:
            examples = ", ".join(record.examples[:3]) + ", ..." * (record.unmatched > 3)
            log.warning(f"Entries of {path} that name no document of source {name}: {record.unmatched:,} ({examples}).")
        found[name] = replace(record, since=((1, to_text(spans)),) if len(spans := joined(parts)) else ())
    return found


def continued(name: str, stock: SourceIdentity, saved: Mapping[str, SourceIdentity], step: int) -> SourceIdentity:
    """Returns the source with the exclusions that the run has `saved`. New exclusions begin after `step`."""
    known, wanted = _of_same_tokens(stock, saved), stock.excluded or Exclusions(())
    if not (known or stock.excluded):
        return stock
    past = known.pop(name, Exclusions(()))
    new = without(joined(each.spans for each in (wanted, *known.values())), past.spans)
    if len(new):
        log.info(f"From step {step + 1:,} on, source {name} leaves out {len(new):,} more of its documents.")
    return replace(stock, excluded=replace(wanted, since=past.since + ((step + 1, to_text(new)),) * bool(len(new))))


def excluded_spans(stocks: Mapping[str, SourceIdentity]) -> SpanFinder:
    return SpanFinder({name: stock.excluded.sets for name, stock in stocks.items() if stock.excluded})


def exclusion_report(excluded: Exclusions) -> dict[str, Any]:
    since = [
        {"first_step": step, "documents": len(spans), "tokens": int((spans[:, 1] - spans[:, 0]).sum())}
        for step, spans in excluded.sets
    ]
    totals = {key: sum(each[key] for each in since) for key in ("documents", "tokens")}
    return totals | {"since": since, "unmatched": {"count": excluded.unmatched, "first": list(excluded.examples)}}


def _of_same_tokens(stock: SourceIdentity, others: Mapping[str, SourceIdentity]) -> dict[str, Exclusions]:
    """Finds the exclusions of every source with the same tokens, so that renaming a source does not undo them."""
    return {name: other.excluded for name, other in others.items() if other.excluded and not other.change_to(stock)}
