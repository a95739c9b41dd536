"""From a step to the documents that it read, and back. Both are arithmetic on the recipe: nothing is replayed."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from longstride.data.base.errors import InputError
from longstride.data.base.storage import Folder
from longstride.data.corpus.source import Source
from longstride.data.formats.shard import Shard
from longstride.data.prepare.job import DROPPED_FOLDER, SPLITS
from longstride.data.prepare.retired import retired_source
from longstride.data.prepare.tables import PROVENANCE_SUFFIX, Row, check_version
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
        rows.append(
            {"row": number, **place, "documents": _documents_between(source, read.start, read.start + seq_len + 1)}
        )
    return {"step": step, "rows": rows}


def trace_document(recipe: Recipe, sources: Mapping[str, Source], name: str, last_step: int) -> dict[str, Any]:
    """The steps that read a document's text, under whichever id. `name` is an id, a URL, or a SHA-256 or its start.

    The answer is incomplete if `lost` names a source.
    """
    read = recipe.stocks_read(last_step)
    sources = _with_retired(recipe, sources, read)
    lost = [key for key in read if key not in sources]
    left_out = [row for table in _left_out_tables(sources) for row in _left_out(*table, name)]
    found = _find_everywhere(sources, name, {row["sha256"] for row in left_out})
    if found:  # The same text may also be there under another id.
        found = _find_everywhere(sources, name, {row["sha256"] for _, _, row in found})
    untraceable = [key for key, source in sources.items() if not _has_provenance(source)]
    if not found and not left_out:
        if lost:
            raise lost_source(lost[0])
        without = f" These sources have no provenance: {', '.join(untraceable)}." if untraceable else ""
        raise InputError(f"No document has the id, URL or SHA-256 {name[:200]!r}.{without}")
    documents: list[Row] = []
    for source, shard, row in found:
        first = source.starts[shard] + row["offset"]
        reads = recipe.readers(source.name, first, first + row["tokens"], last_step)
        place = {"data_source": source.name, "shard": source.shards[shard].name}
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
    """None if a shard that holds these tokens has no provenance."""
    documents = []
    for shard in range(source.locate(first)[0], source.locate(stop - 1)[0] + 1):
        low, high = first - source.starts[shard], stop - source.starts[shard]
        with _provenance(source, shard) as table:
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
            with _provenance(source, shard) as table:
                found += [(source, shard, row) for row in _matching(table, name, hashes)] if table else []
    return found


def _matching(table: Any, name: str, hashes: set[str]) -> Iterator[Row]:
    as_hash, known = _HASH.fullmatch(name), pa.array(list(filter(None, hashes)), pa.string())
    for group in range(table.num_row_groups):
        keys = table.read_row_group(group, ["id", "url", "sha256"])
        tests = [pc.equal(keys["id"], name), pc.equal(keys["url"], name), pc.is_in(keys["sha256"], known)]
        if as_hash:
            tests.append(pc.starts_with(keys["sha256"], as_hash[1].lower()))
        matches = np.any([test.fill_null(False).to_numpy() for test in tests], axis=0)
        if matches.any():
            yield from table.read_row_group(group).filter(matches).to_pylist()


def _left_out_tables(sources: Mapping[str, Source]) -> Sequence[tuple[str, Source]]:
    """The lists of dropped and held-out documents of the corpora whose `train` folders these sources are."""
    tables: dict[str, Source] = {}
    for source in sources.values():
        corpus, split = posixpath.split(source.root.rstrip("/"))
        for folder in (DROPPED_FOLDER, SPLITS[1]) if split == SPLITS[0] else ():
            names = Folder(f"{corpus}/{folder}", source.storage_options).names()
            tables |= {f"{corpus}/{folder}/{name}": source for name in names if name.endswith(".parquet")}
    return sorted(tables.items())


def _left_out(location: str, source: Source, name: str) -> list[Row]:
    with _open_table(location, source) as table:
        return [{"reason": SPLITS[1], "data_source": source.name} | row for row in _matching(table, name, set())]


def _has_provenance(source: Source) -> bool:
    folder = Folder(source.root, source.storage_options)
    return all(folder.has(_provenance_name(shard)) for shard in source.shards)


def _provenance_name(shard: Shard) -> str:
    return posixpath.splitext(shard.name)[0] + PROVENANCE_SUFFIX


@contextmanager
def _provenance(source: Source, number: int) -> Iterator[Any]:
    shard = source.shards[number]
    location = posixpath.join(source.root, _provenance_name(shard))
    with _open_table(location, source) as table:
        if table is not None and table.metadata.num_rows != shard.documents:
            raise InputError(
                f"{location} describes {table.metadata.num_rows:,} documents, but its shard has {shard.documents}."
            )
        yield table


@contextmanager
def _open_table(location: str, source: Source) -> Iterator[Any]:
    """None if there is no such file."""
    parent, name = posixpath.split(location)
    folder = Folder(parent, source.storage_options)
    if not folder.has(name):
        yield None
        return
    try:
        with folder.open(name) as file:
            table = pq.ParquetFile(file)
            check_version(table, location)
            yield table
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{location} cannot be read: {error}") from error
