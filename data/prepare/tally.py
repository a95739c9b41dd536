"""Counts and samples of what became of the documents. The total does not depend on how the corpus was divided."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longstride.data.prepare.records import BAD_REASONS
from longstride.data.prepare.tables import Row

SAMPLES = 5
SAMPLE_CHARS = 600
LISTED = 100
UNKNOWN = "unknown"
_SHOWN = ("id", "source", "language", "file", "line", "sha256", "detail", "benchmark", "text")

Kind = tuple[str, str, str]
"""An outcome, a source and a language."""


@dataclass
class Tally:
    documents: Counter[Kind] = field(default_factory=Counter)
    tokens: Counter[Kind] = field(default_factory=Counter)
    benchmarks: Counter[str] = field(default_factory=Counter)
    samples: dict[str, list[Row]] = field(default_factory=dict)
    """For each outcome, and for `contaminated`, the documents with the lowest hashes, which are a random sample."""
    skipped: list[Row] = field(default_factory=list)
    """The first bad records."""
    taken_down: set[str] = field(default_factory=set)
    """The entries of the take-down list that named a document."""
    tokenizer_loss: Counter[str] = field(default_factory=Counter)
    padding: int = 0

    def add(self, documents: Any, tokens: NDArray[np.int64]) -> None:
        """`documents` have their outcome as `reason`."""
        names = ("reason", "source", "language", "sha256", "benchmark")
        drawn: dict[str, list[tuple[str, int]]] = {}
        rows = zip(*(documents[name].to_pylist() for name in names), tokens.tolist(), strict=True)
        for index, (outcome, source, language, sha256, benchmark, length) in enumerate(rows):
            kind = (outcome, source, language or UNKNOWN)
            self.documents[kind] += 1
            self.tokens[kind] += length
            if outcome in BAD_REASONS:
                if len(self.skipped) < LISTED:
                    self.skipped += documents.select(["file", "line", "reason", "detail"]).slice(index, 1).to_pylist()
                continue
            drawn.setdefault(outcome, []).append((sha256, index))
            if outcome == "takedown":
                self.taken_down.update((documents["detail"][index].as_py() or "").split("\n"))
            elif benchmark:
                self.benchmarks[benchmark] += 1
                if outcome != "contaminated":
                    drawn.setdefault("contaminated", []).append((sha256, index))
        for outcome, found in drawn.items():
            self._offer(outcome, [_sample(documents, index, outcome) for _, index in sorted(found)[:SAMPLES]])

    def merge(self, other: dict[str, Any]) -> None:
        """Add the `to_json` of the next part."""
        for *kind, documents, tokens in other["counts"]:
            self.documents[tuple(kind)] += documents
            self.tokens[tuple(kind)] += tokens
        self.benchmarks.update(other["benchmarks"])
        self.tokenizer_loss.update(other.get("tokenizer_loss"))
        self.padding += other.get("padding", 0)
        self.skipped = (self.skipped + other["skipped"])[:LISTED]
        self.taken_down.update(other["taken_down"])
        for outcome, samples in other["samples"].items():
            self._offer(outcome, samples)

    def to_json(self) -> dict[str, Any]:
        return {
            "counts": [(*kind, documents, self.tokens[kind]) for kind, documents in self.documents.items()],
            "benchmarks": self.benchmarks,
            "tokenizer_loss": self.tokenizer_loss,
            "padding": self.padding,
            "samples": self.samples,
            "skipped": self.skipped,
            "taken_down": sorted(self.taken_down),
        }

    def _offer(self, outcome: str, samples: list[Row]) -> None:
        self.samples[outcome] = sorted(self.samples.get(outcome, []) + samples, key=lambda row: row["sha256"])[:SAMPLES]


def _sample(documents: Any, index: int, outcome: str) -> Row:
    row: Row = documents.select(_SHOWN).slice(index, 1).to_pylist()[0]
    return row | {"text": None if outcome == "takedown" else row["text"][:SAMPLE_CHARS]}
