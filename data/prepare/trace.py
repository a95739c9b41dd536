"""Finds the documents that a step read, and the steps that read a document. Both are computed from the recipe."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longstride.data.base.errors import InputError
from longstride.data.corpus.provenance import (
    HIDDEN,
    SPLITS,
    hidden_name,
    left_out_tables,
    open_provenance,
    open_table,
    shards_with_provenance,
)
from longstride.data.corpus.source import Source
from longstride.data.prepare.retired import retired_source
from longstride.data.prepare.tables import Row
from longstride.data.sampling.recipe import Recipe

_HASH = re.compile(r"(?:sha256:)?([0-9a-f]{12,64})", re.I)


def trace_step(recipe: Recipe, sources: Mapping[str, Source], step: int, row: int | None = None) -> dict[str, Any]:
    """Each row of a step, or one, with its documents. `positions` count the seq_len + 1 tokens that a row reads."""
    batch_size, seq_len = recipe.shape(step)
    if row is not None and not 0 <= row < batch_size:
        raise InputError(f"Step {step:,} has rows 0 to {batch_size - 1}, and no row {row}.")
    numbers = range(batch_size) if row is None else [row]
    sources, rows = _with_retired(recipe, sources, recipe.phase_at(step).windows), []
    for number, read in zip(numbers, recipe.rows(step, numbers), strict=True):
        if read.source not in sources:
            raise lost_source(read.source)
        source = sources[read.source]
        shard, offset = source.locate(read.start)
        place = {"source": read.source, "epoch": read.epoch, "shard": source.shards[shard].name, "offset": offset}
        documents = _documents_between(source, read.start, read.start + seq_len + 1)
        for document in documents or ():
            out = _excluded_from(recipe, read.source, read.start + document["positions"][0])
            document["excluded"] = out is not None and out <= step
        rows.append({"row": number, **place, "documents": documents})
    return {"step": step, "rows": rows}


def trace_document(recipe: Recipe, sources: Mapping[str, Source], name: str, last_step: int) -> dict[str, Any]:
    """The steps that read a document's text, under whichever id. `name` is an id, a URL, or a SHA-256 or its start.

    The answer is incomplete if `lost` names a source.
    """
    read = recipe.stocks_read(last_step)
    sources = _with_retired(recipe, sources, read)
    lost = [key for key in read if key not in sources]
    left_out = list(_left_out(sources.values(), name))
    found = _find_everywhere(sources, name, {row["sha256"] for row in left_out})
    if found:  # The same text may also be there under another id.
        found = _find_everywhere(sources, name, {row["sha256"] for _, _, row in found})
    untraceable = [key for key, source in sources.items() if shards_with_provenance(source) < len(source.shards)]
    if not found and not left_out:
        if lost:
            raise lost_source(lost[0])
        without = f" These sources have no provenance: {', '.join(untraceable)}." if untraceable else ""
        raise InputError(f"No document has the id, URL or SHA-256 {name[:200]!r}.{without}")
    documents: list[Row] = []
    for source, shard, row in found:
        first = source.starts[shard] + row["offset"]
        out = _excluded_from(recipe, source.name, first)
        reads = recipe.readers(source.name, first, first + row["tokens"], min(out - 1, last_step) if out else last_step)
        place: Row = {"data_source": source.name, "shard": source.shards[shard].name, "excluded_from": out}
        place["redacted"] = row["id"].startswith(HIDDEN)
        row |= {key: name for key in ("id", "url") if row[key] == hidden_name(name)}
        documents.append(row | place | {"reads": [{"step": step, "row": number} for step, number in reads]})
    steps = sorted({read["step"] for document in documents for read in document["reads"]})
    return {
        "last_step": last_step,
        "steps": steps,
        "documents": documents,
        "left_out": left_out,
        "untraceable": untraceable,
        "lost": lost,
    }


def lost_source(name: str) -> InputError:
    return InputError(
        f"The run has read the source {name}, which its config no longer names, and which is not in a local folder "
        f"where the run last saw it. Its documents cannot be traced until you add data.sources.{name}.path=PATH."
    )


def _with_retired(recipe: Recipe, sources: Mapping[str, Source], names: Iterable[str]) -> dict[str, Source]:
    retired = {name: retired_source(name, recipe.stocks[name]) for name in names if name not in sources}
    return {name: source for name, source in retired.items() if source} | dict(sources)


def _documents_between(source: Source, first: int, stop: int) -> list[Row] | None:
    """Returns the documents in a range of tokens, or None if a shard in that range has no provenance."""
    documents = []
    for shard in range(source.locate(first)[0], source.locate(stop - 1)[0] + 1):
        low, high = first - source.starts[shard], stop - source.starts[shard]
        with open_provenance(source, shard) as table:
            if table is None:
                return None
            for row in _overlapping(table, low, high):
                positions = [max(row["offset"], low) - low, min(row["offset"] + row["tokens"], high) - low]
                documents.append(row | {"shard": source.shards[shard].name, "positions": positions})
    return documents


def _overlapping(table: Any, low: int, high: int) -> Iterator[Row]:
    """Reads only the row groups that can hold tokens `low` to `high` of the shard."""
    starts = [table.metadata.row_group(group).column(0).statistics.min for group in range(table.num_row_groups)]
    for group in range(max(int(np.searchsorted(starts, low, side="right")) - 1, 0), int(np.searchsorted(starts, high))):
        rows = table.read_row_group(group)
        offsets, lengths = rows["offset"].to_numpy(), rows["tokens"].to_numpy()
        yield from rows.filter((offsets < high) & (offsets + lengths > low)).to_pylist()


def _find_everywhere(sources: Mapping[str, Source], name: str, hashes: set[str]) -> list[tuple[Source, int, Row]]:
    found = []
    for source in sources.values():
        for shard in range(len(source.shards)):
            with open_provenance(source, shard) as table:
                found += [(source, shard, row) for row in _matching(table, name, hashes)] if table else []
    return found


def _matching(table: Any, name: str, hashes: set[str]) -> Iterator[Row]:
    as_hash, known = _HASH.fullmatch(name), pa.array(list(filter(None, hashes)), pa.string())
    names = pa.array([name, hidden_name(name)], pa.string())
    for group in range(table.num_row_groups):
        keys = table.read_row_group(group, ["id", "url", "sha256"])
        tests = [pc.is_in(keys["id"], names), pc.is_in(keys["url"], names), pc.is_in(keys["sha256"], known)]
        if as_hash:
            tests.append(pc.starts_with(keys["sha256"], as_hash[1].lower()))
        matches = np.any([test.fill_null(False).to_numpy() for test in tests], axis=0)
        if matches.any():
            yield from table.read_row_group(group).filter(matches).to_pylist()


def _left_out(sources: Iterable[Source], name: str) -> Iterator[Row]:
    tables = {table: source.name for source in sources for table in left_out_tables(source)}
    for table, source in tables.items():
        with open_table(*table) as opened:
            yield from ({"reason": SPLITS[1], "data_source": source} | row for row in _matching(opened, name, set()))


def _excluded_from(recipe: Recipe, source: str, token: int) -> int | None:
    return excluded.first_step(token) if (stock := recipe.stocks.get(source)) and (excluded := stock.excluded) else None
