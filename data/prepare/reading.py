"""The first stage: turns every record of a task's files into a row, which holds a document or what is wrong with it."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from longstride.data.base import durable
from longstride.data.base.errors import InputError
from longstride.data.prepare.config import FieldsConfig
from longstride.data.prepare.conversations import ConversationEncoder
from longstride.data.prepare.encoding import encoder_of
from longstride.data.prepare.fields import TOKEN_FIELDS, FieldFinder, tidy_time
from longstride.data.prepare.inputs import InputFile
from longstride.data.prepare.job import Job, read_json
from longstride.data.prepare.messages import read_conversation
from longstride.data.prepare.readers import read_records
from longstride.data.prepare.records import Bad, Record, Records, also_utf8, too_large, undecodable
from longstride.data.prepare.streams import codec_of, find_undecodable, is_also_utf8
from longstride.data.prepare.tables import DOCUMENTS, Row, TableWriter
from longstride.data.prepare.token_rows import token_row
from longstride.data.prepare.warc import NOT_A_PAGE

_PLACES = {"parquet": "row", "arrow": "row", "array_record": "record", "warc": "record"}
_OWN_FIELDS = FieldFinder(FieldsConfig())
"""For text, HTML and WARC, whose fields the readers name themselves."""
_LIST_OF_NUMBERS = re.compile(r"\s*\[[\s\d,.]*\]\s*")
_RECORDS_JUDGED = 32


def read_files(job: Job, task: int) -> None:
    finder = FieldFinder(job.config.fields)
    totals: Counter[str] = Counter(records=0, size=0)
    with TableWriter(job.read_table(task), DOCUMENTS) as table, ExitStack() as stack:
        if chat := ConversationEncoder(job.chat, job.tokenizer.load(), job.config) if job.chat else None:
            stack.callback(chat.close)
        for entry in read_json(job.file_list(task)):
            for row in _rows(InputFile(*entry), job, finder, totals, chat):
                table.add(row)
                totals["records"] += 1
                totals["size"] += row["size"]
    durable.write_json(job.read_summary(task), totals)


def _rows(
    file: InputFile, job: Job, finder: FieldFinder, found: Counter[str], chat: ConversationEncoder | None
) -> Iterator[Row]:
    """Counts in `found` the records that have each field that the config names."""
    config, finder = job.config, _OWN_FIELDS if file.format in ("text", "html", "warc") else finder
    common = {"source": file.source, "file": file.name, "html": file.format == "html" or config.clean.html, "size": 0}
    common |= config.defaults.model_dump(exclude_none=True)
    if config.defaults.collected:
        common["collected"] = tidy_time(config.defaults.collected)
    for line, record in _without_spelt_ids(read_records(file, config.input, finder), file, finder):
        row = common | {"line": line}
        if not isinstance(record, Bad):
            facts = finder.facts(record)
            found.update(fact for fact in finder.named if fact in facts)
            row |= facts
            if file.format == "warc":
                row["html"] |= record.get("html", False)
                row |= (
                    {"reason": NOT_A_PAGE, "detail": record[NOT_A_PAGE], "sha256": ""} if NOT_A_PAGE in record else {}
                )
        if isinstance(record, Bad):
            content: Row | Bad = record
        elif (turns := finder.turns(record)) is not None and finder.token_ids(record) is None:
            content = _conversation(turns, record, chat)
        else:
            content = _content(record, file, job, finder, found)
        if not isinstance(content, Bad):
            row |= content
        elif config.input.skip_bad:
            row["reason"], row["detail"] = content
        else:
            raise InputError(
                f"{file.location}, {_PLACES.get(file.format, 'line')} {line}: "
                f"{content.detail}{'' if content.detail.endswith('?') else '.'}\n"
                "To go on past bad records, and have them counted and listed, add --skip-bad."
            )
        yield row


def _without_spelt_ids(records: Records, file: InputFile, finder: FieldFinder) -> Records:
    """Rejects a column whose first cells are all like `[1, 2, 3]`: token ids saved as text, and perhaps truncated."""
    name = finder.text_fields[0]
    if file.format in ("csv", "tsv") or name in TOKEN_FIELDS:
        first = list(itertools.islice(records, _RECORDS_JUDGED))
        cells = [record.get(name) for _, record in first if not isinstance(record, Bad) and record.get(name)]
        if cells and all(isinstance(cell, str) and _LIST_OF_NUMBERS.fullmatch(cell) for cell in cells):
            problem = f"the field {name!r} holds lists of numbers as text. If they are token ids, save them as lists"
            bad = Bad("bad_tokens", f"{problem} in Parquet or JSON Lines. If they are text, save it as `text` in JSON")
            return ((line, bad) for line, _ in itertools.chain(first, records))
        return itertools.chain(first, records)
    return records


def _conversation(turns: list[Any], record: Record, chat: ConversationEncoder | None) -> Row | Bad:
    if chat is None:
        return Bad("bad_conversation", "this is a conversation, but the first records are not. Prepare it separately")
    return found if isinstance(found := read_conversation(turns, record), Bad) else chat.row(found)


def _content(record: Record, file: InputFile, job: Job, finder: FieldFinder, found: Counter[str]) -> Row | Bad:
    config, codec = job.config, codec_of(job.config.input)
    if (ids := finder.token_ids(record)) is not None:
        found["mask"] += 1
        return token_row(ids, record, encoder_of(job.tokenizer).tokenizer, config)
    if isinstance(texts := finder.texts(record), Bad):
        return texts
    found.update(f"text {name}" for name in texts)
    try:
        parts = [text if isinstance(text, str) else text.decode(codec) for text in texts.values()]
    except UnicodeDecodeError:
        return undecodable(config.input.encoding)
    text = config.fields.join.join(filter(None, parts))
    if codec != "utf-8" and file.format not in ("html", "warc") and is_also_utf8(text.encode(codec, "ignore"), codec):
        return also_utf8(config.input.encoding)
    if find_undecodable(text) is not None:
        if config.input.surrogates == "refuse":
            problem = "the text holds half of a surrogate pair, which is no character"
            return Bad("undecodable", f"{problem}. To make it U+FFFD, set input.surrogates=replace")
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    content = text.encode()
    return (
        {"text": content, "size": len(content)}
        if len(content) <= config.input.max_document_size
        else too_large(config.input)
    )
