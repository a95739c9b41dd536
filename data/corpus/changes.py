"""Notices a shard that is rewritten, replaced or cut short under a running job."""

import time

from longstride.data.base.errors import FaultError, InputError
from longstride.data.base.files import ShardStore
from longstride.data.base.storage import Entry
from longstride.data.corpus.source import Source
from longstride.data.formats.shard import Layout, Shard, sample_hash, sample_spans

_PROCESS_STARTED = time.time_ns()


class ChangeDetector:
    """Compares a source's files with the catalog. A write changes a file's time or ETag before its bytes, so a check
    that passes after a read shows that the read was good. Safe to use from several threads."""

    def __init__(self, source: Source, store: ShardStore) -> None:
        self._source, self._store, self._started = source, store, source.listed or time.time_ns()
        self._accepted: dict[str, Entry] = {}

    def has_seen_on_disk(self, name: str) -> bool:
        return self._store.folder.is_local and name in self._accepted

    def check(self, shard: Shard, name: str) -> None:
        """`name` is the shard's file of tokens, its index or its loss mask."""
        entry, earlier = self._store.entry(name), self._accepted.get(name)
        if entry is not None and entry == earlier:
            return
        location = self._store.location(name)
        if entry is None:
            raise FaultError(f"{location} is no longer there. Was a mount lost, or the corpus moved?")
        is_as_listed = entry.stamp in shard.stamp
        if earlier is not None or is_as_listed:
            is_same = entry.stamp == (earlier or entry).stamp
        else:  # A host may have a copy of its own, made before the job, under the same path.
            is_same = self._source.builtin is not None or 0 < entry.touched < (self._source.listed or _PROCESS_STARTED)
        is_same &= entry.size == (shard.size if name == shard.name else (earlier or entry).size)
        # A rewrite that restores the old mtime looks like a chmod or a new hard link, so compare sampled tokens.
        if is_same and name == shard.name and (not is_as_listed or entry.touched > self._started):
            self._store.files.handle.cache_clear()
            layout = Layout(dtype=self._source.dtype, tokens=shard.tokens, offset=shard.offset)
            is_same = sample_hash(sample_spans(self._store, name, layout)) == shard.sample
        if not is_same:  # Not a FaultError: an automatic restart might compare only samples, and go on with other data.
            raise InputError(
                f"{location} has changed under the job. Nothing that was read from it since has been trained on.\n"
                "Put the old file back, or make sure that it holds the same tokens. Then run the command again."
            )
        self._accepted[name] = entry
