"""Identifies a source by its content, to tell a corpus that has moved from one that has changed."""

import functools
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from longstride.data.base.errors import InputError
from longstride.data.corpus.source import LossRule, Source
from longstride.data.corpus.spans import Spans, from_text, joined
from longstride.data.corpus.tokenizer import canonical_identity

REMOTE = "remote:"


@dataclass(frozen=True)
class SourceFiles:
    """A source's location and files when a job last opened it. This does not affect the batches."""

    root: str
    """A folder, or `REMOTE` and a hash of a URL."""
    stamps: tuple[str, ...]
    checksums: tuple[str, ...]
    """For each shard, the checksums of its tokens, index and mask, joined by slashes. Empty if unknown."""


@dataclass(frozen=True)
class Exclusions:
    """The documents of a source that a run leaves out."""

    since: tuple[tuple[int, str], ...]
    """Pairs of a first step and the encoded spans that are excluded from that step on."""
    listed: str = ""
    """A hash of the list that was last looked up. The next two count and quote its entries that name nothing."""
    unmatched: int = 0
    examples: tuple[str, ...] = ()

    @functools.cached_property
    def sets(self) -> list[tuple[int, Spans]]:
        return [(step, from_text(text)) for step, text in self.since]

    @property
    def spans(self) -> Spans:
        return joined(spans for _, spans in self.sets)

    def first_step(self, token: int) -> int | None:
        """The step from which the document that holds this token is excluded, or None."""
        for step, spans in self.sets:
            if (after := bisect_right(spans, token, key=lambda span: span[0])) and token < spans[after - 1, 1]:
                return step
        return None


@dataclass(frozen=True)
class ShardIdentity:
    tokens: int
    sample: str
    name: str = field(compare=False)
    documents: int | None = field(compare=False)
    sha256: str | None = field(compare=False)

    def change_to(self, other: "ShardIdentity") -> str | None:
        """Describes how `other` differs, or returns None. A field that only one side records is not compared."""
        if self.tokens != other.tokens:
            return f"had {self.tokens:,} tokens and now has {other.tokens:,}"
        if self.sample != other.sample or (self.sha256 and other.sha256 and self.sha256 != other.sha256):
            return "now holds other tokens"
        if self.documents and other.documents and self.documents != other.documents:
            return f"had {self.documents:,} documents and now has {other.documents:,}"
        return None


@dataclass(frozen=True)
class SourceIdentity:
    tokens: int
    shards: tuple[ShardIdentity, ...] = ()
    boundaries: str = "none"
    tokenizer: str | None = field(default=None, compare=False)
    """The tokenizer's identity, if known. A recipe stores that of the run's tokenizer, which may have more tokens."""
    bos_id: int | None = field(default=None, compare=False)
    loss: LossRule | None = None
    in_text: tuple[int, ...] | None = field(default=None, compare=False)
    files: SourceFiles | None = field(default=None, compare=False)
    excluded: Exclusions | None = field(default=None, compare=False)

    @classmethod
    def of(cls, source: Source) -> Self:
        marks = tuple(ShardIdentity(s.tokens, s.original[0], s.name, s.documents, s.original[1]) for s in source.shards)
        tokenizer = source.tokenizer.identity if source.tokenizer else None
        return cls(
            source.tokens, marks, source.boundary_rule, tokenizer, source.bos_id, source.loss_rule, source.in_text
        )

    def files_fit(self) -> bool:
        """Whether `files`, which may come from a damaged recipe, has one well-formed entry for each shard."""
        return self.files is None or (
            len(self.files.stamps) == len(self.files.checksums) == len(self.shards)
            and all(not checksums or checksums.count("/") == 2 for checksums in self.files.checksums)
        )

    def windows(self, seq_len: int) -> int:
        return (self.tokens - 1) // seq_len

    def change_to(self, other: "SourceIdentity") -> str | None:
        if len(self.shards) != len(other.shards):
            old, new = ({shard.name for shard in stock.shards} for stock in (self, other))
            example = f"{min(new - old)} is new" if new - old else f"{min(old - new)} is gone"
            return f"it had {len(self.shards):,} shards and now has {len(other.shards):,} ({example})"
        for before, after in zip(self.shards, other.shards, strict=True):
            if change := before.change_to(after):
                return f"{after.name} {change}"
        return None


def check_unchanged(read: Mapping[str, SourceIdentity], found: Mapping[str, SourceIdentity]) -> None:
    """Refuse to go on if what a run has read so far is not what is there now."""
    for name, stock in read.items():
        if change := stock.change_to(found.get(name, stock)):
            raise InputError(
                f"Source {name} is not the corpus that this run has been reading: {change}.\nPut the old one back, or "
                "give the new one another name among data.sources and pass --accept-changes."
            )


def check_tokenizer_kept(read: Mapping[str, SourceIdentity], found: Mapping[str, SourceIdentity]) -> None:
    used = {canonical_identity(stock.tokenizer) for stock in read.values() if stock.tokenizer}
    for name, stock in found.items():
        if used and stock.tokenizer and canonical_identity(stock.tokenizer) not in used:
            raise InputError(
                f"Source {name} was written with another tokenizer than this run has been trained with.\n"
                "Only a new stage may add tokens. After that a source with them must stay listed, if only at weight 0."
            )
