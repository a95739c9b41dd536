"""Opens the Parquet tables in which `data prepare` says where each document came from."""

import hashlib
import posixpath
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from longstride.data.base.errors import InputError, import_extra
from longstride.data.base.storage import Folder
from longstride.data.corpus.source import Source
from longstride.data.formats.shard import sidecar

SPLITS = ("train", "validation")
DROPPED_FOLDER = "dropped"
PROVENANCE_SUFFIX = ".provenance.parquet"
VERSION, VERSION_KEY = 1, b"longstride.provenance.version"
HIDDEN = "redacted:"
Table = tuple[Folder, str]


def hidden_name(name: str) -> str:
    """The hash that `data redact` puts in place of an id or a URL. Anyone who knows the name can still look it up."""
    return HIDDEN + hashlib.sha256(name.encode(errors="replace")).hexdigest()[:32]


def table_of(source: Source, number: int) -> Table:
    return Folder(source.root, source.storage_options), sidecar(source.shards[number].name, PROVENANCE_SUFFIX)


def shards_with_provenance(source: Source) -> int:
    return sum(Folder.has(*table_of(source, number)) for number in range(len(source.shards)))


def left_out_tables(source: Source) -> list[Table]:
    """The lists of dropped and held-out documents, if the source is the `train` folder of a prepared corpus."""
    corpus, split = posixpath.split(source.root.rstrip("/"))
    folders = [Folder(corpus, source.storage_options) / name for name in (DROPPED_FOLDER, SPLITS[1])]
    return [(f, name) for f in folders if split == SPLITS[0] for name in f.names() if name.endswith(".parquet")]


def open_provenance(source: Source, number: int) -> AbstractContextManager[Any]:
    return open_table(*table_of(source, number), rows=source.shards[number].documents)


@contextmanager
def open_table(folder: Folder, name: str, rows: int | None = None) -> Iterator[Any]:
    """Opens a Parquet table and checks its version. Yields None if the file does not exist."""
    if not folder.has(name):
        yield None
        return
    arrow, parquet = (import_extra(module, "prepare") for module in ("pyarrow", "pyarrow.parquet"))
    where = folder / name
    try:
        with folder.open(name) as file:
            table = parquet.ParquetFile(file)
            check_version(table, str(where))
            if rows not in (None, table.metadata.num_rows):
                raise InputError(f"{where} describes {table.metadata.num_rows:,} documents, but its shard has {rows}.")
            yield table
    except (OSError, arrow.ArrowException) as error:
        raise InputError(f"{where} cannot be read: {error}") from error


def check_version(table: Any, where: str) -> None:
    version = int((table.schema_arrow.metadata or {}).get(VERSION_KEY, VERSION))
    if version > VERSION:
        raise InputError(
            f"{where} has provenance format {version}, and this Longstride reads up to {VERSION}. Upgrade it."
        )
