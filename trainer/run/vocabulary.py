"""Checks that weights and corpus share a tokenizer, and fills in an unset `model.vocab_size`. Imports no JAX."""

import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path

from longstride.data.base.errors import InputError, LongstrideError
from longstride.data.base.schema import is_url
from longstride.data.corpus.catalog import Catalog, open_source
from longstride.data.corpus.sample import SCHEME
from longstride.trainer.checkpoint.format.stored import StoredStep
from longstride.trainer.checkpoint.locate import locate
from longstride.trainer.config import Config
from longstride.trainer.config.loader import load_config
from longstride.trainer.evaluation.stored_tokenizer import has_more_tokens, stored_record
from longstride.trainer.run.folder import last_config
from longstride.trainer.run.lengths import with_fixed_lengths

log = logging.getLogger(__name__)


def load_run_config(
    source: str | Path, overrides: Sequence[str] = (), branch_from: str | None = None, *, remote: bool = True
) -> Config:
    """Loads the config and completes it as `train` would. If the corpus is out of reach, it only warns."""
    config = load_config(source, overrides)
    try:
        return with_vocab_size(config, find_vocab_size(config, branch_from, remote=remote))
    except LongstrideError as error:
        log.warning("model.vocab_size is not set, and is taken to be %d. %s", config.model.vocab_size, error)
        return with_fixed_lengths(config)


def find_vocab_size(config: Config, branch_from: str | None = None, *, remote: bool = True) -> int:
    """Takes the size from the first that has one: the config, the run, the initial weights, or the corpus."""
    if "vocab_size" in config.model.model_fields_set:
        return config.model.vocab_size
    if earlier := last_config(Path(config.run.dir)):
        return earlier.model.vocab_size
    parent = branch_from or config.model.init_from
    places = [parent or "", *(source.path for source in config.data.sources.values())]
    if not remote and (url := next((place for place in places if is_url(place) and not place.startswith(SCHEME)), "")):
        raise InputError(f"{url} is in a remote store, which this command does not contact.")
    if parent:
        with contextlib.suppress(InputError):  # An archived run needs no parent. Others get the error later.
            return int(locate(parent).item("config")["model"]["vocab_size"])
    records = (open_source(name, source).tokenizer for name, source in config.data.sources.items())
    sizes = [record and record.vocab_size for record in records]
    return max((size or config.model.vocab_size for size in sizes), default=config.model.vocab_size)


def with_vocab_size(config: Config, vocab_size: int) -> Config:
    """Sets `model.vocab_size`, and resolves the lengths that depend on the model's size."""
    model = config.model.model_copy(update={"vocab_size": vocab_size})
    return with_fixed_lengths(config.model_copy(update={"model": model}))


def check_same_tokenizer(weights: StoredStep, catalog: Catalog, accept_changes: bool) -> None:
    if weights.optional_item("origin").get("adds_bos"):
        for name in (name for name, source in catalog.sources.items() if source.bos_id is None):
            log.warning("The initial weights know texts that start with BOS, and those of source %s do not.", name)
    known, used = stored_record(weights), catalog.tokenizer
    if not known or not used or known.matches(used) or has_more_tokens(weights, catalog):
        return
    problem = f"The initial weights know the tokenizer {known.name}, but the corpus is in {used.name}."
    if not accept_changes:
        raise InputError(
            f"{problem} Prepare the corpus with the model's tokenizer or, if those are two names for one, give it as "
            "the source's `tokenizer`. A larger one is taken if it keeps all their ids. "
            "To teach the weights another tokenizer on purpose, pass --accept-changes."
        )
    log.warning("%s", problem)
