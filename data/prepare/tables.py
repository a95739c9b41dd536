"""The Parquet tables that the stages hand to each other, and those that stay with the corpus."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from longstride.data.base import durable
from longstride.data.corpus.provenance import VERSION, VERSION_KEY, check_version

Row = dict[str, Any]

_GROUP_BYTES = 1_000_000
_GROUP_ROWS = 8192


def _strings(*names: str) -> list[tuple[str, Any]]:
    return [(name, pa.string()) for name in names]


def _stored(*columns: tuple[str, Any]) -> Any:
    return pa.schema(columns, metadata={VERSION_KEY: str(VERSION)})


_ORIGIN = [
    *_strings("id", "url", "source", "collected", "sha256", "language", "license", "input_version", "file"),
    ("line", pa.int64()),
    *_strings("benchmark"),
]
_PROCESSING = _strings("cluster", "processing_version")
_TOKENS = [("ids", pa.binary()), ("mask", pa.binary())]

DOCUMENTS = pa.schema(
    [*_ORIGIN, *_strings("text", "reason", "detail"), ("html", pa.bool_()), ("size", pa.int64()), *_TOKENS]
)
"""One row for each input record, in order. A dropped record has a `reason`, and a tokenized one has `ids`."""
PROVENANCE = _stored(("offset", pa.int64()), ("tokens", pa.int64()), *_ORIGIN, *_PROCESSING)
"""Row n describes document n of the shard that it lies beside."""
DROPPED = _stored(*_strings("reason", "detail"), *_ORIGIN, *_PROCESSING)


class TableWriter:
    """Writes a table in groups of bounded size, and flushes it to storage at the end."""

    def __init__(self, path: Path, schema: Any) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path, self._schema = path, schema
        self._file = path.open("wb")
        indexed = [name for name in ("offset", "source", "language", "license", "file") if name in schema.names]
        compression = "lz4" if schema is DOCUMENTS else "zstd"  # Scratch files are read once, so speed counts most.
        self._writer = pq.ParquetWriter(
            self._file, schema, compression=compression, use_dictionary=indexed, write_statistics=indexed
        )
        self._rows: list[Row] = []
        self._size = 0

    def add(self, row: Row) -> None:
        self._rows.append(row)
        self._size += row["size"]
        if self._size >= _GROUP_BYTES or len(self._rows) >= _GROUP_ROWS:
            self._flush()

    def add_table(self, table: Any) -> None:
        self._writer.write_table(table.select(self._schema.names).cast(self._schema))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        with self._file, self._writer:
            if error is None:
                self._flush()
        durable.sync(self._path)

    def _flush(self) -> None:
        if self._rows:
            self._writer.write_table(pa.table(pa.array(self._rows, pa.struct(self._schema))).cast(self._schema))
        self._rows, self._size = [], 0


def read_groups(
    path: Path, columns: Sequence[str] | None = None, start: int = 0, stop: int | None = None
) -> Iterator[Any]:
    """Rows `start` to `stop` of a table, a row group at a time."""
    with path.open("rb") as file:
        table = pq.ParquetFile(file, pre_buffer=False)
        check_version(table, str(path))
        stop = table.metadata.num_rows if stop is None else stop
        first = 0
        for group in range(table.num_row_groups):
            rows = table.metadata.row_group(group).num_rows
            if first < stop and start < first + rows:
                yield table.read_row_group(group, columns, use_threads=False)[max(start - first, 0) : stop - first]
            first += rows
