"""Describes what a run trains on: its steps and tokens, and the size of its corpus, which need not exist yet.

A source's size is its `stock`, else that of its shards on this machine, else one epoch of what the run draws.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from longstride.data.base.errors import InputError, LongstrideError, MissingPathError
from longstride.data.base.schema import is_url
from longstride.data.config import SourceConfig
from longstride.data.corpus import sample
from longstride.data.corpus.opening import open_source
from longstride.data.corpus.source import Source
from longstride.data.formats.megatron import dtype_for
from longstride.data.sampling.identity import SourceIdentity
from longstride.data.sampling.recipe import recipe_from_stocks
from longstride.tools.planner.inputs import Inputs
from longstride.trainer.config import Config
from longstride.trainer.costs.size import flops_per_token

_ENDLESS = 2**62


@dataclass(frozen=True)
class Workload:
    steps: int
    tokens: int
    flops: float
    shapes: list[tuple[int, int]]
    """Each (batch size, seq_len) that occurs."""
    steps_by_shape: list[int]
    corpus_tokens: int
    corpus_bytes: int
    bytes_read: int


def local_sources(config: Config, inputs: Inputs) -> dict[str, Source]:
    """The sources that state no stock and are on this machine. A plan contacts no remote store."""
    found = {}
    for name, source in config.data.sources.items():
        if source.stock is None and (source.path.startswith(sample.SCHEME) or not is_url(source.path)):
            try:
                found[name] = open_source(name, source.model_copy(update={"tokenizer": None}))
            except MissingPathError:
                continue  # Its row among the inputs says that its size is a guess.
            except (LongstrideError, OSError) as error:
                inputs.warnings.append(f"Source {name} was not measured. {error}")
    return found


def describe_workload(config: Config, opened: Mapping[str, Source], inputs: Inputs) -> Workload:
    data = config.data
    if not data.sources:
        data = data.model_copy(update={"sources": {"NAME": SourceConfig(path="corpus")}})
        inputs.warnings.append("data.sources is empty, so this config cannot train yet.")
    known = {
        name: source.stock or (opened[name].tokens if name in opened else None) for name, source in data.sources.items()
    }
    stocks = {name: SourceIdentity(tokens or _ENDLESS) for name, tokens in known.items()}
    recipe = recipe_from_stocks(data, stocks, seed=config.run.seed, batch_size=config.train.batch_size)
    steps = recipe.steps_in(config.train.length)
    try:
        recipe.check_epochs(steps)
    except InputError as error:
        inputs.warnings.append(str(error).splitlines()[0])

    corpus_tokens = corpus_bytes = bytes_read = 0
    for name, drawn in recipe.drawn(steps).items():
        stock, width = _size(config, name, data.sources[name], opened.get(name), drawn.tokens, inputs)
        corpus_tokens += stock
        corpus_bytes += stock * width
        bytes_read += drawn.tokens * width
    stretches = [(phase.settings, last - phase.first_step + 1) for phase, last in recipe.stretches(steps)]
    flops = sum(
        count * settings.batch_size * settings.seq_len * flops_per_token(config.model, settings.seq_len)
        for settings, count in stretches
    )
    shapes = sorted({(settings.batch_size, settings.seq_len) for settings, _ in stretches})
    counts = [sum(n for each, n in stretches if (each.batch_size, each.seq_len) == shape) for shape in shapes]
    sizes = corpus_tokens, corpus_bytes, bytes_read
    return Workload(steps, recipe.tokens_after(steps), float(flops), shapes, counts, *sizes)


def _size(
    config: Config, name: str, source: SourceConfig, opened: Source | None, drawn: int, inputs: Inputs
) -> tuple[int, int]:
    """A source's tokens, and the bytes of each. A stated stock wins, since the shards may be only a sample so far."""
    dtype = opened.dtype if opened else source.dtype or dtype_for(config.model.vocab_size)
    width = np.dtype(dtype).itemsize
    stock = inputs.choose(
        f"Source {name}, {width} bytes a token",
        "tokens",
        measured=(opened.tokens, source.path) if opened and source.stock is None else None,
        stated=(source.stock, f"data.sources.{name}.stock"),
        default=(drawn, "one epoch"),
    )
    return stock, width
