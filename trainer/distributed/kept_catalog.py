"""Keeps the list of a corpus's shards with rank 0's agent, so that a restart need not list and probe them again."""

import contextlib
import json
import logging
import os
import time
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from longstride.data.base import durable
from longstride.data.corpus.catalog import Catalog
from longstride.trainer.distributed.heartbeat import HEARTBEAT_FILE_VARIABLE, KEPT_SUFFIX

log = logging.getLogger(__name__)


def kept_catalog(name: str, open_catalog: Callable[[], Catalog]) -> dict[str, Any]:
    """The catalog as JSON, from an earlier attempt if one left it. Readers refuse a shard newer than the listing."""
    if not (heartbeat_file := os.environ.get(HEARTBEAT_FILE_VARIABLE)):
        return open_catalog().to_json()
    path = Path(heartbeat_file).with_name(name + KEPT_SUFFIX)
    with contextlib.suppress(OSError, zlib.error):  # zlib's checksum detects a damaged list.
        kept = dict(json.loads(zlib.decompress(path.read_bytes())))
        log.info("Using the list of the %s shards from an earlier attempt.", name)
        return kept
    listed, sources = time.time_ns(), open_catalog().sources
    opened = Catalog({key: replace(source, listed=listed) for key, source in sources.items()}).to_json()
    with contextlib.suppress(OSError):
        durable.write_bytes(path, zlib.compress(durable.json_bytes(opened), 1))
    return opened
