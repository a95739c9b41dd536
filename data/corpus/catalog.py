"""The catalog: a run's sources, which one process opens, checks against each other and the model, and shares."""

import logging
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from pydantic import TypeAdapter

from longstride.data.base.errors import InputError
from longstride.data.base.files import FIRST_PATIENCE, Files
from longstride.data.config import DataConfig
from longstride.data.corpus.larger_tokenizer import extends
from longstride.data.corpus.opening import open_source
from longstride.data.corpus.reader import SourceReader
from longstride.data.corpus.source import Source
from longstride.data.corpus.tokenizer import Tokenizer, TokenizerRecord
from longstride.data.formats.shard import SAMPLE_TOKENS
from longstride.data.packing import Packing

__all__ = ["Catalog", "Source", "check_boundaries", "check_tokenizers", "open_catalog", "open_source"]

log = logging.getLogger(__name__)

SEPARATOR_SEARCH = 2**22
"""How many tokens are searched for a source's first separator."""


@dataclass(frozen=True)
class Catalog:
    sources: dict[str, Source]

    @property
    def tokenizer(self) -> TokenizerRecord | None:
        """The record of the largest tokenizer among the sources. The other sources have it too, or one that it
        extends."""
        records = [source.tokenizer for source in self.sources.values() if source.tokenizer]
        largest = max(records, key=lambda record: record.vocab_size or 0, default=None)
        same = (record for record in records if largest and record.matches(largest))
        return max(same, key=lambda record: record.location is not None, default=None)

    def load_tokenizer(self) -> Tokenizer | None:
        record = self.tokenizer
        holders = (s for s in self.sources.values() if record and s.tokenizer and s.tokenizer.matches(record))
        return next(filter(None, (source.load_tokenizer() for source in holders)), None)

    def to_json(self) -> dict[str, Any]:
        return dict(TypeAdapter(Catalog).dump_python(self, mode="json"))

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        return TypeAdapter(cls).validate_python(values)


def open_catalog(config: DataConfig, vocab_size: int | None) -> Catalog:
    """Lists and checks every source's shards. Raises if one is damaged, or does not fit `vocab_size` or the others."""
    if not config.sources:
        raise InputError("data.sources is empty. Name one, like: data: {sources: {web: {path: corpus/web}}}")
    patience = min(config.patience, FIRST_PATIENCE)
    sources = {
        name: open_source(name, source, vocab_size, patience=patience) for name, source in config.sources.items()
    }
    check_tokenizers(list(sources.values()), vocab_size)
    for doubt, names in list(_signs_of_another_tokenizer(list(sources.values()), vocab_size)):
        log.warning("%s", doubt)
        sources |= {name: replace(sources[name], doubts=(*sources[name].doubts, doubt)) for name in names}
    opened = {source.bos_id is not None: source.name for source in sources.values() if source.boundaries}
    if len(opened) > 1:
        log.warning("The documents of source %s start with a BOS, and those of %s do not.", opened[True], opened[False])
    lengths = {config.seq_len, *(phase.seq_len for phase in config.phases if phase.seq_len)}
    for name, source in sources.items():
        if (row := source.row_length) and any(count % row for count in (*lengths, *source.starts)):
            log.warning(
                f"Source {name} is packed into rows of {row:,} tokens, but a sequence length or a shard's size is no "
                "multiple of that. Documents will be split all the same."
            )
    if Packing.of(config).needs_boundaries:
        sources = {name: check_boundaries(source) for name, source in sources.items()}
    return Catalog(sources)


def check_tokenizers(sources: list[Source], vocab_size: int | None) -> None:
    known: dict[TokenizerRecord, Source] = {}
    for source in sources:
        _check_range(source, vocab_size)
        if (tokenizer := source.tokenizer) is None:
            continue
        for other, holder in known.items():
            larger, smaller = (
                (source, other) if (tokenizer.vocab_size or 0) > (other.vocab_size or 0) else (holder, tokenizer)
            )
            if not (tokenizer.matches(other) or (smaller.identity and extends(larger.load_tokenizer(), smaller))):
                certain = tokenizer.identity and other.identity
                advice = "" if certain else " If those are two names for one, give it as each source's `tokenizer`."
                raise InputError(
                    f"Sources {holder.name} and {source.name} were written with different tokenizers, {other.name} and "
                    f"{tokenizer.name}, so the same id means different things in them.{advice}"
                )
        known.setdefault(tokenizer, source)


def check_boundaries(source: Source) -> Source:
    """Refuses a source with no document boundaries, or adds a doubt if a large one has none near its start."""
    if source.boundaries is None:
        raise InputError(
            f"Source {source.name} has no document boundaries: its {source.format} shards have no index of documents. "
            "Give it eos_id, or bos_id if the separator comes first; or set data.packing: stream."
        )
    if source.boundaries == "separator" and not _separator_occurs(source):
        problem = f"Source {source.name}: {source.separator} does not occur in its"
        if source.tokens <= SEPARATOR_SEARCH:
            raise InputError(f"{problem} tokens, so it has no document boundaries. Is that the right id?")
        log.warning("%s", doubt := f"{problem} first {SEPARATOR_SEARCH:,} tokens. Is that the right id?")
        return replace(source, doubts=(*source.doubts, doubt))
    return source


def _signs_of_another_tokenizer(sources: list[Source], vocab_size: int | None) -> Iterator[tuple[str, list[str]]]:
    """Yields warnings, each with the sources that it concerns, for shards that do not record their tokenizer."""
    advice = "To have this checked, declare `tokenizer` for each source."
    ended = {s.name: s.separator.id for s in sources if s.separator and s.separator.kind == "eos"}
    if len(set(ended.values())) > 1 and not all(source.tokenizer for source in sources if source.name in ended):
        examples = {eos_id: name for name, eos_id in ended.items()}
        listed = ", ".join(f"{name} with {eos_id}" for eos_id, name in examples.items())
        yield f"Sources end their documents differently: {listed}. Do they share a tokenizer? {advice}", list(ended)
    for source in sources:
        is_sized = source.tokenizer and source.tokenizer.vocab_size
        if not is_sized and vocab_size is not None and vocab_size > int(np.iinfo(source.dtype).max) + 1:
            yield (
                f"Source {source.name} holds {source.dtype} tokens, too narrow for model.vocab_size ({vocab_size}). If "
                f"its tokenizer is the model's, its larger ids were cut short when it was written. {advice}",
                [source.name] if np.dtype(source.dtype).itemsize > 1 else [],  # Bytes are not truncated ids.
            )


def _separator_occurs(source: Source) -> bool:
    start, limit = 0, min(source.tokens, SEPARATOR_SEARCH)
    with closing(Files()) as files:
        reader = SourceReader(source, files)
        while source.separator and start < limit:
            count = min(max(start, SAMPLE_TOKENS), limit - start)
            if source.separator.id in reader.read(start, count):
                return True
            start += count
    return False


def _check_range(source: Source, vocab_size: int | None) -> None:
    room, tokenizer = int(np.iinfo(source.dtype).max) + 1, source.tokenizer
    needs = [(f"its {source.separator}", source.separator.id + 1)] if source.separator else []
    if tokenizer and tokenizer.vocab_size:
        size = tokenizer.vocab_size
        if size > min(room, vocab_size or room) and (loaded := source.load_tokenizer()):
            size = loaded.needed_vocab_size
        needs.append((f"its tokenizer, {tokenizer.name},", size))
    for what, needed in needs:
        problem = f"Source {source.name}: {what} needs a vocabulary of {needed:,}"
        if needed > room:
            raise InputError(f"{problem}, which its {source.dtype} tokens cannot hold. Is the width right?")
        if vocab_size is not None and needed > vocab_size:
            raise InputError(f"{problem}, but model.vocab_size is {vocab_size:,}.")
