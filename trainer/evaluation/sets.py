"""Opens the validation sets, and refuses those that are not held out. Imports no JAX."""

import logging
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

from longstride.data.base.errors import InputError
from longstride.data.corpus.catalog import Catalog, check_boundaries, check_tokenizers, open_source
from longstride.data.corpus.larger_tokenizer import extends
from longstride.data.corpus.source import Source
from longstride.data.corpus.tokenizer import Tokenizer, TokenizerRecord
from longstride.data.packing import Packing
from longstride.data.sampling.identity import ShardIdentity, SourceIdentity
from longstride.trainer.config import Config

log = logging.getLogger(__name__)


class TrainedOn(NamedTuple):
    """What evaluation must know of the training data. A checkpoint has all of it, so the corpus may be gone."""

    stocks: Mapping[str, SourceIdentity]
    tokenizer: TokenizerRecord | None
    load_tokenizer: Callable[[], Tokenizer | None]

    @classmethod
    def of(cls, catalog: Catalog) -> Self:
        stocks = {name: SourceIdentity.of(source) for name, source in catalog.sources.items()}
        return cls(stocks, catalog.tokenizer, catalog.load_tokenizer)


def open_sets(config: Config, trained_on: TrainedOn) -> Catalog:
    vocab_size = config.model.vocab_size
    sets = {name: open_source(name, source, vocab_size) for name, source in config.eval.sets.items()}
    check_tokenizers(list(sets.values()), vocab_size)
    for source in sets.values():
        if source.tokens < 2:
            raise InputError(f"Validation set {source.name} has a single token, and so no target.")
        if Packing.of(config.data).needs_boundaries:
            check_boundaries(source)
        own, known = source.tokenizer, trained_on.tokenizer
        if own and known and not (own.matches(known) or extends(trained_on.load_tokenizer(), own)):
            raise InputError(
                f"Validation set {source.name} was written with the tokenizer {own.name}, but the "
                f"model's is {known.name}, so the same id means different things in them."
            )
        check_held_out(source, trained_on.stocks)
    return Catalog(sets)


def check_sets_held_out(config: Config, stocks: Mapping[str, SourceIdentity]) -> None:
    """Checks the sets against sources that the weights were trained on, which the config may no longer name."""
    for name, source in config.eval.sets.items() if stocks and config.eval.enabled else ():
        check_held_out(open_source(name, source.model_copy(update={"tokenizer": None})), stocks)


def check_held_out(source: Source, stocks: Mapping[str, SourceIdentity]) -> None:
    """Refuses a set that shares a shard with training. Content is compared, so links and renamed copies count."""
    trained: dict[ShardIdentity, list[tuple[str, ShardIdentity]]] = {}
    for name, stock in stocks.items():
        for mark in stock.shards:
            trained.setdefault(mark, []).append((name, mark))
    for shard, mark in zip(source.shards, SourceIdentity.of(source).shards, strict=True):
        for name, twin in trained.get(mark, ()):
            if not (mark.sha256 and twin.sha256) or mark.sha256 == twin.sha256:
                raise InputError(
                    f"Validation set {source.name} is not held out: {source.location(shard)} holds the same tokens "
                    f"as the shard {twin.name} of training source {name}.\n"
                    "Evaluate on shards that no source reads, such as the validation folder that `data prepare` writes."
                )


def byte_lengths(sets: Catalog, trained_on: TrainedOn) -> list[int] | None:
    """The bytes of text that each id stands for, if the tokenizer is at hand."""
    try:
        tokenizer = sets.load_tokenizer() or trained_on.load_tokenizer()
    except InputError as error:
        log.warning(f"Evaluation will give no bits per byte, since the tokenizer cannot be loaded. {error}")
        return None
    if tokenizer is None:
        log.info("Evaluation will give no bits per byte. For those, name the tokenizer in eval.sets.NAME.tokenizer.")
        return None
    return [int(length) for length in tokenizer.byte_lengths()]
