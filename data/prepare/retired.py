"""Reopens, for tracing, the sources that a run has read and that its config no longer names."""

import posixpath

from longstride.data.base.storage import Folder
from longstride.data.corpus.manifest import parse_manifest, parse_redaction
from longstride.data.corpus.provenance import PROVENANCE_SUFFIX
from longstride.data.corpus.source import Source
from longstride.data.formats.listing import MANIFEST_FILE
from longstride.data.formats.shard import REDACTED_SUFFIX, Shard
from longstride.data.sampling.identity import REMOTE, SourceIdentity


def retired_source(name: str, stock: SourceIdentity) -> Source | None:
    """Rebuilds a source from the run's record of it, or returns None if the recorded folder no longer holds it.

    The tokens may have been deleted: the manifest and the provenance are enough. A recorded URL is never opened.
    """
    if stock.files is None or stock.files.root.startswith(REMOTE) or not (root := Folder(stock.files.root)).is_local:
        return None
    checksums: dict[str, str] = {}
    for folder in {posixpath.dirname(shard.name) for shard in stock.shards}:
        inside = root / folder
        if inside.has(MANIFEST_FILE) and (manifest := parse_manifest(inside.read(MANIFEST_FILE), inside.location)):
            checksums |= {posixpath.join(folder, record.name): record.sha256 for record in manifest.shards}
    for shard in stock.shards:
        if root.has(note := shard.name + REDACTED_SUFFIX):
            checksums[shard.name] = parse_redaction(root.read(note), str(root / note)).original_sha256
        if root.has(posixpath.splitext(shard.name)[0] + PROVENANCE_SUFFIX):
            if checksums.get(shard.name) != shard.sha256:
                return None
        elif not root.has(shard.name):
            return None
    shards = tuple(Shard(s.name, 0, 0, s.tokens, s.documents, None, s.sample, s.sha256, "") for s in stock.shards)
    return Source(name, root.location, {}, "", "", shards, None, None, False, None)
