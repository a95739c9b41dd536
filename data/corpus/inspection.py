"""Describes a source: its counts, the lengths of its documents, their separator, and a few of them."""

import logging
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np

from longstride.data.base.errors import InputError
from longstride.data.corpus.catalog import Catalog
from longstride.data.corpus.reader import SourceReader
from longstride.data.corpus.source import Source
from longstride.data.corpus.tokenizer import Tokenizer

log = logging.getLogger(__name__)

SURVEY_TOKENS = 2**27
"""Without `--verify`, document lengths are measured on about this many tokens."""
_DOCUMENTS_LOOKED_AT = 32
_SAMPLE_TOKENS = 48


@dataclass
class _Survey:
    lengths: Counter[int] = field(default_factory=Counter)
    first_documents: list[tuple[int, int]] = field(default_factory=list)
    tokens: int = 0
    """The number of tokens up to the end of the last document that was measured."""
    whole: bool = True


def describe(reader: SourceReader, *, samples: int, whole: bool) -> dict[str, Any]:
    """`documents` is None if it would take a scan of more than SURVEY_TOKENS, and `whole` is not set."""
    source, tokenizer = reader.source, available_tokenizer(reader.source)
    survey = _survey(reader, source.tokens if whole else SURVEY_TOKENS, max(samples, _DOCUMENTS_LOOKED_AT))
    counted = survey.lengths.total() if survey.whole and source.boundaries else None
    texts = [
        reader.read(start, min(end - start, _SAMPLE_TOKENS)).tolist()
        for start, end in (survey.first_documents or [(0, source.tokens)])[:samples]
    ]
    return summary(source) | {
        "documents": source.documents if source.boundaries == "index" else counted,
        "lengths": _statistics(survey) if survey.lengths else None,
        "separator": _convention(reader, survey.first_documents),
        "samples": [{"tokens": ids, "text": tokenizer.decode(ids) if tokenizer else None} for ids in texts],
    }


def summary(source: Source) -> dict[str, Any]:
    """The facts about a source that need no further reads."""
    return {
        "format": source.format,
        "dtype": source.dtype,
        "shards": len(source.shards),
        "bytes": sum(shard.size for shard in source.shards),
        "tokens": source.tokens,
        "documents": source.documents,
        "boundaries": source.boundaries,
        "loss_masks": sum(shard.mask is not None for shard in source.shards),
        "tokenizer": source.tokenizer.name if source.tokenizer else None,
        "vocab_size": source.tokenizer.vocab_size if source.tokenizer else None,
    }


def available_tokenizer(source: Source | Catalog) -> Tokenizer | None:
    """Loads the tokenizer, or warns and returns None, since ids can be shown without their text."""
    try:
        return source.load_tokenizer()
    except InputError as error:
        log.warning("Tokens are shown without their text. %s", error)
        return None


def _survey(reader: SourceReader, limit: int, kept: int) -> _Survey:
    survey = _Survey()
    for read, ends in reader.document_ends():
        starts = np.append(survey.tokens, ends)
        lengths = np.diff(starts)
        survey.lengths.update(dict(zip(*(a.tolist() for a in np.unique(lengths, return_counts=True)), strict=True)))
        chosen = np.flatnonzero(lengths)[: kept - len(survey.first_documents)]
        survey.first_documents += zip(starts[chosen].tolist(), ends[chosen].tolist(), strict=True)
        survey.tokens = int(starts[-1])
        if limit <= read < reader.source.tokens:
            survey.whole = False
            break
    return survey


def _statistics(survey: _Survey) -> dict[str, Any]:
    lengths = sorted(survey.lengths)
    totals = list(accumulate(survey.lengths[length] for length in lengths))
    shares = {"median": 0.5, "p90": 0.9, "p99": 0.99}
    return {
        "measured": totals[-1],
        "min": lengths[0],
        "mean": survey.tokens / totals[-1],
        **{name: lengths[bisect_left(totals, share * totals[-1])] for name, share in shares.items()},
        "max": lengths[-1],
    }


def _convention(reader: SourceReader, documents: list[tuple[int, int]]) -> dict[str, int | None]:
    """The declared separator, or else the ids that the first documents all start or end with."""
    found: dict[str, int | None] = {"eos_id": None, "bos_id": None}
    if reader.source.boundaries == "separator" and (separator := reader.source.separator):
        return found | {f"{separator.kind}_id": separator.id}
    for key, places in (("eos_id", [end - 1 for _, end in documents]), ("bos_id", [start for start, _ in documents])):
        ids = {int(reader.read(place, 1)[0]) for place in places}
        found[key] = ids.pop() if len(ids) == 1 and len(places) > 1 else None
    return found
