"""Finds the spikes of a run's loss, and the sources and documents that their steps read."""

import functools
import shlex
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from longstride.data.base.errors import InputError, LongstrideError, import_extra
from longstride.data.config import SourceConfig
from longstride.data.corpus.opening import open_source
from longstride.data.corpus.source import Source
from longstride.data.sampling.identity import SourceIdentity, check_unchanged
from longstride.data.sampling.recipe import Recipe
from longstride.tools.report.history import History
from longstride.tools.report.markup import table, tag
from longstride.trainer.config.changes import flatten
from longstride.trainer.config.loader import validate
from longstride.trainer.evaluation.results import shown

MOST_SPIKES = 10
_BLOCK, _DEVIATIONS, _LEAST_RISE = 20, 8, 0.05
_MOST_NAMED = 5


class Spike(NamedTuple):
    at: int
    """The index of the spike's first step among the run's records."""
    steps: int
    peak: float
    usual: float


def find_spikes(losses: np.ndarray) -> list[Spike]:
    """Returns the highest spikes in step order. Each block of steps is compared with the block before it."""
    heights = np.where(np.isnan(losses), np.inf, losses)
    blocks = heights[: len(losses) // _BLOCK * _BLOCK].reshape(-1, _BLOCK)
    with np.errstate(invalid="ignore"):
        usual = np.median(blocks, axis=1)
        spread = np.median(np.abs(blocks - usual[:, None]), axis=1)
    limit = usual + np.maximum(_DEVIATIONS * spread, _LEAST_RISE * usual)
    limits = np.concatenate([[np.inf], limit]).repeat(_BLOCK)[: len(losses)]
    edges = np.flatnonzero(np.diff(heights > limits, prepend=False, append=False)).reshape(-1, 2).tolist()
    found = [Spike(at, end - at, heights[at:end].max(), usual[at // _BLOCK - 1]) for at, end in edges]
    return sorted(sorted(found, key=lambda spike: spike.usual - spike.peak)[:MOST_SPIKES])


def spikes(place: int, run: History) -> Iterator[Element]:
    if not (found := find_spikes(run.metrics["loss"])):
        return
    opened = functools.cache(functools.partial(_open, run))
    rows = []
    for spike in found:
        step = int(run.metrics["step"][spike.at])
        lasting = f", for {spike.steps:,} steps" if spike.steps > 1 else ""
        command = shlex.join(["longstride", "data", "trace", str(run.folder), "--step", str(step)])
        rows.append(
            (
                tag("span", f"{step:,}{lasting}", id=f"spike-{place}-{spike.at}"),
                f"{spike.usual:.3f} → {spike.peak:.3f}" if np.isfinite(spike.peak) else "not finite",
                tag("div", *_sources(run, spike.at, step)),
                tag("div", *_worst_row(run, spike.at, step, opened), tag("code", command)),
            )
        )
    yield table(("Step", "Loss", "Sources, by rise in loss", "The row that added most"), rows, text_columns=4)


def _sources(run: History, at: int, step: int) -> Iterator[Element]:
    rows = Counter(run.recipe.phase_at(step).sources(step) if run.recipe else ())
    rises = dict.fromkeys(rows, (0.0, ""))
    for name, (places, losses) in run.source_losses.items():
        if (now := int(np.searchsorted(places, at))) and at in places[now : now + 1]:
            usual = float(np.median(losses[max(now - _BLOCK, 0) : now]))
            rises[name] = losses[now] - usual, f": {usual:.3f} → {losses[now]:.3f}"
    for name in sorted(rises, key=lambda name: -rises[name][0])[:_MOST_NAMED]:
        yield tag("div", f"{name}{rises[name][1]} ({rows[name]:,} of {rows.total():,} rows)")


def _worst_row(run: History, at: int, step: int, opened: Callable[[str], Source]) -> Iterator[Element]:
    row, recipe = run.metrics["worst_row"][at], run.recipe
    if recipe is None or not 0 <= row < recipe.shape(step)[0]:
        return
    [read] = recipe.rows(step, [int(row)])
    loss = shown(run.metrics["worst_row_loss"][at], ".3f")
    yield tag("div", f"Row {int(row)}, loss {loss}: {read.source}, from token {read.start:,}")
    try:
        lines = _documents(recipe, opened(read.source), step, int(row))
    except (LongstrideError, OSError) as error:
        lines = [f"Its documents are not known here. {error}"]
    yield tag("ul", *(tag("li", line) for line in lines))


def _documents(recipe: Recipe, source: Source, step: int, row: int) -> list[str]:
    """Names the documents in one row of a step, the longest first."""
    import_extra("pyarrow", "prepare")
    from longstride.data.prepare.trace import trace_step

    check_unchanged(recipe.stocks, {source.name: SourceIdentity.of(source)})
    [traced] = trace_step(recipe, {source.name: source}, step, row)["rows"]
    if traced["documents"] is None:
        return [f"{traced['shard']} from token {traced['offset']:,}, which has no provenance"]
    read = (found for found in traced["documents"] if not found["excluded"])
    documents = sorted(read, key=lambda found: found["positions"][0] - found["positions"][1])
    lines = [f"{found['id']} ({found['url'] or found['file']})" for found in documents[:_MOST_NAMED]]
    return lines + [f"and {len(documents) - len(lines):,} more"] * (len(documents) > len(lines))


def _open(run: History, name: str) -> Source:
    """Opens a source only if it is local, and without its tokenizer, so that a report never waits for the network."""
    prefix = f"data.sources.{name}."
    keys = {key.removeprefix(prefix): value for key, value in flatten(run.config) if key.startswith(prefix)}
    if "://" in str(keys.get("path")) or "::" in str(keys.get("path")):
        raise InputError("The source is remote.")
    return open_source(name, validate(SourceConfig, keys | {"tokenizer": None}, f"The source {name}"), patience=0)
