"""Reads input in Parquet, Arrow (as Hugging Face datasets saves it) and ArrayRecord."""

import functools
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack, closing
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from longstride.data.base.errors import import_extra
from longstride.data.base.schema import is_url
from longstride.data.prepare import json_records
from longstride.data.prepare.config import InputConfig
from longstride.data.prepare.fields import FieldFinder
from longstride.data.prepare.inputs import InputFile
from longstride.data.prepare.records import Bad, Record, Records
from longstride.data.prepare.streams import open_bytes

_BATCH_BYTES = 4_000_000
# tf.train.Example, with its map written as the list of entries that it is on the wire.
_EXAMPLE = """name: "example.proto"
message_type {name: "Example" field {name: "features" number: 1 type_name: "Features"}}
message_type {name: "Features" field {name: "entries" number: 1 label: LABEL_REPEATED type_name: "Entry"}}
message_type {name: "Entry" field {name: "key" number: 1 type: TYPE_STRING}
                            field {name: "feature" number: 2 type_name: "Feature"}}
message_type {name: "Feature" field {name: "texts" number: 1 type_name: "Texts"}
                              field {name: "numbers" number: 3 type_name: "Numbers"}}
message_type {name: "Texts" field {name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES}}
message_type {name: "Numbers" field {name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64}}"""


def read_parquet(file: InputFile, config: InputConfig, finder: FieldFinder | None) -> Records:
    with open_bytes(file.location, config) as stream:
        table = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        names = table.schema_arrow.names
        wanted = finder.wanted(names) if finder else names

        def batches(group: int) -> Any:
            facts = table.metadata.row_group(group)
            rows = min(max(_BATCH_BYTES * facts.num_rows // max(facts.total_byte_size, 1), 1), 1024)
            return table.iter_batches(rows, [group], wanted, use_threads=False)

        yield from _numbered((batch for group in range(table.num_row_groups) for batch in batches(group)), names)


def read_arrow(file: InputFile, config: InputConfig, finder: FieldFinder | None) -> Records:
    with open_bytes(file.location, config) as stream:
        has_footer = stream.read(6) == b"ARROW1"
        stream.seek(0)
        table = pa.ipc.open_file(stream) if has_footer else pa.ipc.open_stream(stream)
        names = table.schema.names
        stored = map(table.get_batch, range(table.num_record_batches)) if has_footer else table
        chosen = (batch.select(finder.wanted(names) if finder else names) for batch in stored)
        yield from _numbered((batch[at : at + 256] for batch in chosen for at in range(0, len(batch), 256)), names)


def read_array_record(file: InputFile, config: InputConfig, _: object) -> Records:
    library = import_extra("array_record.python.array_record_module", "prepare")
    with ExitStack() as stack:
        path = file.location
        if is_url(path):  # The library opens only paths.
            copy = stack.enter_context(tempfile.NamedTemporaryFile())
            shutil.copyfileobj(stack.enter_context(open_bytes(path, config)), copy)
            copy.flush()
            path = copy.name
        try:
            with closing(library.ArrayRecordReader(path, "max_parallelism:0")) as reader:
                if not reader.ok():
                    raise RuntimeError("it has no ArrayRecord footer")
                for number in range(1, reader.num_records() + 1):
                    yield number, _array_record(reader.read(), config)
        except RuntimeError as error:
            raise EOFError(error) from error


def _array_record(content: bytes, config: InputConfig) -> Record | Bad:
    if config.dtype and not len(content) % np.dtype(config.dtype).itemsize:
        return {"input_ids": np.frombuffer(content, config.dtype).tolist()}
    if content.startswith(b'{"'):
        return json_records.parse(content.decode(errors="surrogateescape"))
    kind, failure = _example_type()
    try:
        features = {entry.key: entry.feature for entry in kind.FromString(content).features.entries}
    except failure:
        features = {}
    return {
        key: b"\n".join(feature.texts.value) if feature.texts.value else list(feature.numbers.value)
        for key, feature in features.items()
    } or Bad("malformed", "this is neither a tf.train.Example nor JSON. If it is bare token ids, set input.dtype")


@functools.cache
def _example_type() -> tuple[Any, type[Exception]]:
    from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory, text_format

    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_EXAMPLE, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example")), message.DecodeError


def _numbered(batches: Iterable[Any], names: list[str]) -> Records:
    """Numbers the rows. Columns that were not read appear as None, so that an error message can list them."""
    rows = (row for batch in batches for row in _rows(_without_nanoseconds(batch)))
    return enumerate((row if isinstance(row, Bad) else dict.fromkeys(names) | row for row in rows), 1)


def _without_nanoseconds(batch: Any) -> Any:
    """Casts timestamps to microseconds. pandas writes nanoseconds, which Python's datetime cannot hold."""
    for number, field in enumerate(batch.schema):
        if (wanted := _in_microseconds(field)) != field:  # Even a cast to its own type breaks a list that has nulls.
            batch = batch.set_column(number, wanted, batch[number].cast(wanted.type, safe=False))
    return batch


def _in_microseconds(field: Any) -> Any:
    if pa.types.is_struct(field.type):
        return field.with_type(pa.struct([_in_microseconds(inner) for inner in field.type]))
    return field.with_type(pa.timestamp("us", field.type.tz)) if pa.types.is_timestamp(field.type) else field


def _rows(batch: Any) -> list[Record | Bad]:
    try:
        return list(batch.to_pylist())
    except (ValueError, OverflowError) as error:
        if len(batch) == 1:
            return [Bad("undecodable", f"a value in this row cannot be read: {str(error).rstrip('.')}")]
        return [row for index in range(len(batch)) for row in _rows(batch.slice(index, 1))]
