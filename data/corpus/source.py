"""A source that has been opened and checked. It holds all that another process needs to read it without a listing."""

import functools
import hashlib
import itertools
from bisect import bisect_right
from dataclasses import dataclass, field
from typing import Literal

from longstride.data.corpus.chat import Chat
from longstride.data.corpus.spans import Spans, from_text, joined
from longstride.data.corpus.tokenizer import Tokenizer, TokenizerRecord
from longstride.data.formats.shard import Shard


@dataclass(frozen=True)
class Separator:
    kind: Literal["eos", "bos"]
    id: int

    def __str__(self) -> str:
        return f"{self.kind}_id {self.id}"


@dataclass(frozen=True)
class LossRule:
    """How a source's loss differs from the default, which scores every token but the first of each document."""

    stop_id: int | None
    """The BOS, if it is the only separator. Predicting it is scored, so that the model learns to stop."""
    masks: str | None
    """A hash of samples from the source's loss masks."""
    first_step: int = field(default=1, compare=False)
    """The first step at which the rule applies. It is above 1 if the run began without the rule."""

    def __str__(self) -> str:
        scored = f"the separator {self.stop_id} scored" * (self.stop_id is not None)
        return " and ".join(filter(None, (scored, self.masks and f"the loss masks ({self.masks}) applied")))


@dataclass(frozen=True)
class Source:
    """A dataset, read as one sequence of tokens: its shards laid end to end. Empty shards are left out."""

    name: str
    root: str
    storage_options: dict[str, str | bool]
    format: str
    dtype: str
    shards: tuple[Shard, ...]
    boundaries: Literal["index", "separator"] | None
    separator: Separator | None
    indexed_by_separator: bool
    """The manifest records that the separator marks the same boundaries as the index, so the index is not read."""
    tokenizer: TokenizerRecord | None
    builtin: str | None = None
    """The source's `builtin:` name, if it is a sample corpus. Each host builds its own copy."""
    bos_id: int | None = None
    """The id that its documents start with, if there is one."""
    eos_id: int | None = None
    ends_at_bos: bool = False
    """Only the next document's BOS shows that a document has ended."""
    in_text: tuple[int, ...] | None = None
    """The BOS or EOS ids that also occur inside documents, for example to mark a chat's turns."""
    row_length: int | None = None
    """The row length, if the source was packed by best fit. An EOS that follows an EOS is then padding."""
    chat: Chat | None = None
    doubts: tuple[str, ...] = ()
    """Warnings that the source may be misconfigured. A run adds such a source only with `--accept-changes`."""
    listed: int = field(default=0, compare=False)
    """When the files were listed, in nanoseconds since the epoch. It is set if they may be read much later."""

    @functools.cached_property
    def loss_rule(self) -> LossRule | None:
        samples = " ".join(shard.mask.sample for shard in self.shards if shard.mask)
        masks = hashlib.sha256(samples.encode()).hexdigest()[:16] if samples else None
        return LossRule(self.bos_id if self.ends_at_bos else None, masks) if masks or self.ends_at_bos else None

    @functools.cached_property
    def starts(self) -> list[int]:
        """The first token of each shard, and then the end of the last."""
        return [0, *itertools.accumulate(shard.tokens for shard in self.shards)]

    @functools.cached_property
    def redacted(self) -> Spans:
        shards = zip(self.shards, self.starts, strict=False)
        return joined(first + from_text(shard.redaction.spans) for shard, first in shards if shard.redaction)

    @property
    def tokens(self) -> int:
        return self.starts[-1]

    @property
    def documents(self) -> int | None:
        counts = [shard.documents for shard in self.shards]
        return None if None in counts else sum(filter(None, counts))

    @property
    def boundary_rule(self) -> str:
        return str(self.separator) if self.boundaries == "separator" else self.boundaries or "none"

    @functools.cached_property
    def stamp(self) -> str:
        """A hash that changes when any of the source's files is rewritten, or is interpreted differently."""
        described = (self.dtype, self.boundary_rule, [(s.tokens, s.sample, s.sha256, s.stamp) for s in self.shards])
        return hashlib.sha256(
            repr((*described, self.eos_id, self.loss_rule) if self.loss_rule else described).encode()
        ).hexdigest()

    def location(self, shard: Shard) -> str:
        return f"{self.root.removesuffix('/')}/{shard.name}"

    def locate(self, token: int) -> tuple[int, int]:
        """The number of the shard that holds a token, and the token's offset in it."""
        number = bisect_right(self.starts, token) - 1
        return number, token - self.starts[number]

    def load_tokenizer(self) -> Tokenizer | None:
        """Loads the tokenizer that the corpus holds or the config declares, or returns None."""
        return self.tokenizer.load(self.storage_options) if self.tokenizer and self.tokenizer.location else None
