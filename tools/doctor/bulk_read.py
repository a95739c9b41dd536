"""Measures how fast all hosts together read the corpus."""

import threading
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from longstride.data.base.files import Files, ShardStore
from longstride.data.base.units import format_bytes, format_seconds
from longstride.data.config import DataConfig
from longstride.data.corpus.catalog import Catalog
from longstride.tools.doctor import page_cache
from longstride.tools.doctor.findings import Finding, verdict, who
from longstride.tools.doctor.survey import Record, survey
from longstride.tools.planner.figures import format_rate
from longstride.trainer.distributed.peers import Peers

_SMALLEST_READ = 4 << 10
_LARGEST_READ = 16 << 20
_SLOW_SHARE = 0.5


class Extent(NamedTuple):
    store: ShardStore
    name: str
    start: int
    stop: int


def check_bulk_read(peers: Peers, config: DataConfig, catalog: Catalog, target: float, seconds: float) -> Finding:
    """Each rank reads its own part of the token files, so no byte is read twice, for at most about `seconds`."""
    files = Files(max_open=config.max_open_files, patience=min(config.patience, seconds))
    try:
        mine: list[Extent] = []
        peers.together(
            "opening the corpus", lambda: mine.extend(part_of(_extents(catalog, files), peers.rank, peers.size))
        )
        on_disk = [extent.store.location(extent.name) for extent in mine if extent.store.folder.is_local]
        peers.together("emptying the page cache", lambda: page_cache.forget(on_disk))
        measure = partial(_read_for, mine, files, config.connections, seconds)
        finding = survey(peers, "reading the corpus", measure, partial(judge_bulk_read, target))
        peers.together("emptying the page cache", lambda: page_cache.forget(on_disk))
        return finding
    finally:
        files.close()


def judge_bulk_read(target: float, records: list[Record]) -> Finding:
    total, seconds = sum(record["bytes"] for record in records), max(record["seconds"] for record in records)
    rate, failures = total / seconds, []
    if rate < target:
        failures.append("The store reads too slowly" + ("." if total else ": it answered no request in that time."))
    slow = [
        f"{who(record)} read only {format_rate(record['bytes'] / record['seconds'])}."
        for record in records
        if record["bytes"] / record["seconds"] < _SLOW_SHARE * rate / len(records)
    ]
    return verdict(
        "bulk read",
        f"{format_bytes(total)} in {format_seconds(seconds)}: {format_rate(rate)}, "
        f"for a target of {format_rate(target)}.",
        failures=failures,
        warnings=slow,
        read_rate=rate or None,
        target_rate=target,
        ranks=records,
    )


def part_of(extents: Sequence[Extent], index: int, parts: int) -> list[Extent]:
    """One rank's equal share of the bytes, with the extents laid end to end."""
    total = sum(extent.stop - extent.start for extent in extents)
    first, stop, found = total * index // parts, total * (index + 1) // parts, []
    for extent in extents:
        size = extent.stop - extent.start
        if max(first, 0) < min(stop, size):
            found.append(extent._replace(start=extent.start + max(first, 0), stop=extent.start + min(stop, size)))
        first, stop = first - size, stop - size
    return found


def _extents(catalog: Catalog, files: Files) -> list[Extent]:
    stores = {name: files.store(source.root, source.storage_options) for name, source in catalog.sources.items()}
    return [
        Extent(stores[name], shard.name, 0, shard.size)
        for name, source in catalog.sources.items()
        for shard in source.shards
    ]


def _read_for(extents: list[Extent], files: Files, connections: int, seconds: float) -> Record:
    """Read until the time is up. A request that is still open after twice that time is abandoned."""
    started, errors = time.monotonic(), list[Exception]()

    def read(part: list[Extent]) -> None:
        try:
            for extent, start, size in _requests(part, started + seconds, seconds / 20):
                extent.store.read(extent.name, start, size)
        except Exception as error:
            errors.append(error)

    parts = [part_of(extents, index, connections) for index in range(connections)]
    threads = [threading.Thread(target=read, args=[part], name="bulk-read", daemon=True) for part in parts]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(started + 2 * seconds - time.monotonic(), 0))
    if errors:
        raise errors[0]
    return {"bytes": files.bytes_fetched, "seconds": time.monotonic() - started}


def _requests(extents: list[Extent], until: float, quick: float) -> Iterator[tuple[Extent, int, int]]:
    """Requests grow while answers come quickly: a fast store needs large ones, and a slow one must finish in time."""
    size = _SMALLEST_READ
    for extent in extents:
        start = extent.start
        while start < extent.stop and (asked := time.monotonic()) < until:
            length = min(size, extent.stop - start)
            yield extent, start, length
            start += length
            if time.monotonic() - asked < quick:
                size = min(4 * size, _LARGEST_READ)
