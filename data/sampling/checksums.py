"""Records a source's checksums when a run first reads it, and detects a shard that was edited between two jobs.

A shard with its recorded time or ETag is not read. Any other is hashed, which tells an edit from a copy. If it has no
checksum or is over the limits below, it needs `--accept-changes`, unless the whole source was copied to a new path.
"""

import functools
import hashlib
import logging
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

from longstride.data.base.errors import InputError
from longstride.data.base.files import Files
from longstride.data.base.schema import is_url
from longstride.data.corpus.reader import SourceReader
from longstride.data.corpus.source import Source
from longstride.data.corpus.verification import file_sha256, manifest_records
from longstride.data.sampling.identity import REMOTE, SourceFiles, SourceIdentity

log = logging.getLogger(__name__)

FIRST_HASH_BYTES = 8 * 2**30
"""The most that one start reads, to hash local shards that have no manifest."""
REHASH_BYTES = 64 * 2**30
"""The most that one start reads of shards whose time has changed."""
_THREADS = 8
_PARTS = ("tokens", "document boundaries", "loss mask")


def with_files(
    stocks: Mapping[str, SourceIdentity],
    sources: Mapping[str, Source],
    read: Mapping[str, SourceIdentity],
    *,
    accept_changes: bool,
) -> dict[str, SourceIdentity]:
    """Returns `stocks` with their files' checksums. Raises if a source that the run has `read` was edited."""
    recorded, first_room, rehash_room = dict(stocks), FIRST_HASH_BYTES, REHASH_BYTES
    with closing(Files()) as files, ThreadPoolExecutor(_THREADS) as pool:
        for name, source in sorted(sources.items(), key=lambda item: item[1].tokens):
            reader, before = SourceReader(source, files), read[name].files if name in read else None
            now = SourceFiles(_root(source), tuple(shard.stamp for shard in source.shards), ())
            checksums = list(before.checksums) if before else _from_manifests(reader)
            numbers = range(len(source.shards))
            changed = [n for n in numbers if name in read and (not before or before.stamps[n] != now.stamps[n])]
            compared = _fitting(source, [n for n in changed if checksums[n]], rehash_room)
            if before and (unknown := sorted(set(changed) - set(compared))):
                is_copy = before.root != now.root and len(changed) == len(numbers)
                are_redacted = all(source.shards[n].redaction for n in unknown)
                _cannot_compare(source, unknown, accepted=accept_changes or is_copy or are_redacted)
            new = [] if is_url(source.root) else _fitting(source, [n for n in numbers if not checksums[n]], first_room)
            for n, found in zip(
                compared + new, pool.map(functools.partial(_hash, reader), compared + new), strict=True
            ):
                _compare(source, n, checksums[n] or found, found, accept_changes)
                checksums[n] = found
            first_room, rehash_room = first_room - _size(source, new), rehash_room - _size(source, compared)
            recorded[name] = replace(stocks[name], files=replace(now, checksums=tuple(checksums)))
    return recorded


def _root(source: Source) -> str:
    """A URL may hold a secret, so only its hash is recorded."""
    return REMOTE + hashlib.sha256(source.root.encode()).hexdigest()[:16] if is_url(source.root) else source.root


def _size(source: Source, numbers: Collection[int]) -> int:
    return sum(source.shards[number].size for number in numbers)


def _fitting(source: Source, numbers: list[int], room: int) -> list[int]:
    return numbers if _size(source, numbers) <= room else []


def _joined(*digests: str | None) -> str:
    return "/".join((digest or "")[:16] for digest in digests)


def _from_manifests(reader: SourceReader) -> list[str]:
    records = manifest_records(reader)
    return [
        _joined(shard.original[1], record.index_sha256, record.mask_sha256)
        if (record := records.get(shard.name)) and record.sha256 == shard.sha256
        else ""
        for shard in reader.source.shards
    ]


def _hash(reader: SourceReader, number: int) -> str:
    shard, store = reader.source.shards[number], reader.store
    tokens = file_sha256(store, shard.name, shard.offset, shard.tokens * reader.dtype.itemsize)
    if shard.redaction and tokens == shard.redaction.checksum:
        tokens = shard.redaction.original_checksum
    index = file_sha256(store, reader.index(number).name) if shard.documents else None
    return _joined(tokens, index, file_sha256(store, shard.mask.name) if shard.mask else None)


def _compare(source: Source, number: int, expected: str, found: str, accept_changes: bool) -> None:
    """Raises if a checksum differs. An index or a mask that was added or removed is left to the recipe's checks."""
    for part, old, new in zip(_PARTS, expected.split("/"), found.split("/"), strict=True):
        if not old or not new or old == new:
            continue
        problem = (
            f"Source {source.name} is not the corpus that this run has been reading: the {part} of "
            f"{source.location(source.shards[number])} changed."
        )
        if part == "tokens":
            raise InputError(
                f"{problem}\nPut the old file back, or give the source another name and pass --accept-changes."
            )
        if not accept_changes:
            raise InputError(f"{problem}\nPut the old file back, or pass --accept-changes to go on with the new one.")
        log.warning("%s", problem)


def _cannot_compare(source: Source, numbers: list[int], *, accepted: bool) -> None:
    problem = (
        f"Source {source.name}: {len(numbers):,} of its shards, such as {source.location(source.shards[numbers[0]])}, "
        "have another time or ETag than when this run last read them, and cannot be compared whole: they have no "
        f"checksum, or there are over {REHASH_BYTES >> 30} GiB of them. Their counts and sampled tokens are as before."
    )
    if not accepted:
        raise InputError(
            f"{problem}\nIf they were only touched or copied, pass --accept-changes. "
            "`longstride data inspect PATH --verify` checks a corpus that has a manifest."
        )
    log.warning("%s", problem)
