"""`data inspect --verify`: reads a whole source, and checks its checksums, its token ids and its index."""

import hashlib
import posixpath
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from longstride.data.base.errors import InputError
from longstride.data.base.files import ShardStore
from longstride.data.corpus.ids import check_ids
from longstride.data.corpus.manifest import ShardRecord, parse_manifest, shard_records
from longstride.data.corpus.reader import SourceReader
from longstride.data.formats.listing import MANIFEST_FILE

_CHUNK_BYTES = 2**24
_THREADS = 8


class Verification(NamedTuple):
    problems: list[str]
    checksummed: int
    """The number of shards that have a checksum in a manifest."""
    largest_id: int


def verify_source(reader: SourceReader, vocab_size: int | None) -> Verification:
    source, records = reader.source, manifest_records(reader)
    limit = vocab_size or (source.tokenizer.vocab_size if source.tokenizer else None) or 2**31

    def verify(number: int) -> tuple[int, str | None]:
        try:
            return _verify_shard(reader, number, records.get(source.shards[number].name), limit), None
        except InputError as error:
            return 0, str(error).partition("\n")[0]

    with ThreadPoolExecutor(_THREADS) as pool:
        largest, problems = zip(*pool.map(verify, range(len(source.shards))), strict=True)
    return Verification(
        list(filter(None, problems)), sum(shard.name in records for shard in source.shards), max(largest)
    )


def manifest_records(reader: SourceReader) -> dict[str, ShardRecord]:
    store, manifests = reader.store, {}
    for folder in {posixpath.dirname(shard.name) for shard in reader.source.shards}:
        content = store.read_all(posixpath.join(folder, MANIFEST_FILE))
        if content and (manifest := parse_manifest(content, store.location(folder))):
            manifests[folder] = manifest
    return shard_records(manifests)


def _verify_shard(reader: SourceReader, number: int, record: ShardRecord | None, vocab_size: int) -> int:
    shard, digest, largest = reader.source.shards[number], hashlib.sha256(), 0
    location, chunk = reader.source.location(shard), _CHUNK_BYTES // reader.dtype.itemsize
    for offset in range(0, shard.tokens, chunk):
        ids = reader.read_shard(number, offset, min(chunk, shard.tokens - offset))
        check_ids(ids, vocab_size, location, offset)
        reader.read_mask(number, offset, len(ids))
        largest = max(largest, int(np.max(ids)))
        digest.update(ids.data)
    if record:
        index = reader.index(number).name
        _compare(location, digest.hexdigest(), record.sha256)
        _compare(reader.store.location(index), file_sha256(reader.store, index), record.index_sha256)
    if record and record.mask_sha256 and (mask := shard.mask):
        _compare(reader.store.location(mask.name), file_sha256(reader.store, mask.name), record.mask_sha256)
    if shard.documents is not None:
        deque(reader.index(number).ends(), maxlen=0)  # Reading it through checks it.
    return largest


def file_sha256(store: ShardStore, name: str, start: int = 0, size: int | None = None) -> str:
    """The SHA-256 of the whole file, or of `size` bytes from `start`."""
    if size is None:
        size = entry.size if (entry := store.entry(name)) else 0
    digest = hashlib.sha256()
    for offset in range(0, size, _CHUNK_BYTES):
        digest.update(store.read(name, start + offset, min(_CHUNK_BYTES, size - offset)))
    return digest.hexdigest()


def _compare(location: str, actual: str, recorded: str) -> None:
    if actual != recorded:
        raise InputError(f"{location} does not match its checksum: sha256 {actual[:16]}..., not {recorded[:16]}...")
