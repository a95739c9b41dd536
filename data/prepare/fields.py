"""Finds a document's text and provenance among a record's fields."""

import difflib
import email.utils
import math
import re
import reprlib
from collections.abc import Sequence
from datetime import UTC, date, datetime
from typing import Any

import orjson

from longstride.data.prepare.config import FieldsConfig
from longstride.data.prepare.records import Bad, Record

_USUAL_NAMES = {
    "id": ("id", "doc_id", "document_id", "_id"),
    "url": ("url", "uri"),
    "source": ("source",),
    "collected": (
        "collected",
        "collected_at",
        "collection_time",
        "crawl_date",
        "date",
        "timestamp",
        "time",
        "added",
        "created",
    ),
    "language": ("language", "lang"),
    "license": ("license", "licence"),
    "input_version": ("processing_version", "version"),
}
TOKEN_FIELDS = ("input_ids", "token_ids", "tokens")
CHAT_FIELDS = ("messages", "conversations")
MASK_FIELDS = ("loss_mask", "label_mask", "labels_mask", "completion_mask", "assistant_masks", "labels")
_NESTS = ("metadata", "meta")
_COMPACT_TIME = re.compile(r"(?:19|20)\d\d(?:[01]\d[0-3]\d(?:\d{6})?)?")
_YEAR_FIRST = re.compile(r"(\d{4})[-/.](\d\d?)(?:[-/.](\d\d?))?(?=$|[T ])")


class FieldFinder:
    def __init__(self, config: FieldsConfig) -> None:
        self.config, self.text_fields = config, [config.text] if isinstance(config.text, str) else config.text
        self.named = {fact: name for fact in _USUAL_NAMES if (name := getattr(config, fact))}
        self._usual = {name: fact for fact, names in _USUAL_NAMES.items() if fact not in self.named for name in names}
        names = [*self.text_fields, *self.named.values()]
        self._columns = {*_NESTS, *self._usual, *names, *(name.split(".")[0] for name in names)}
        self._spellings = {name.casefold(): name for name in (*self._usual, *names)}

    def wanted(self, columns: Sequence[str]) -> list[str]:
        """Returns the columns to read. If there is no column `text`, that includes token ids and conversations."""
        has_text = self.text_fields == ["text"] and "text" in columns
        tokens = () if has_text else (*TOKEN_FIELDS, *MASK_FIELDS, "attention_mask", *CHAT_FIELDS, "tools", "system")
        return [name for name in columns if name in (*self._columns, *tokens, self.config.mask)] or [*columns[:1]]

    def spelling(self, column: str) -> str:
        """Returns the known field name that a column's name matches, ignoring case."""
        return column if column in self._columns else self._spellings.get(column.casefold(), column)

    def token_ids(self, record: Record) -> list[Any] | None:
        names = TOKEN_FIELDS if self.text_fields == ["text"] and "text" not in record else self.text_fields
        ids = next((value for name in names if isinstance(value := lookup(record, name), list)), None)
        return ids if ids is not None and len(self.text_fields) == 1 and all(type(i) is int for i in ids[:1]) else None

    def turns(self, record: Record) -> list[Any] | None:
        """The messages, if it is a conversation."""
        names = CHAT_FIELDS if self.text_fields == ["text"] and "text" not in record else self.text_fields
        turns = next((value for name in names if isinstance(value := lookup(record, name), list)), None)
        is_chat = turns is not None and len(self.text_fields) == 1 and all(type(turn) is dict for turn in turns[:1])
        return turns if is_chat else None

    def texts(self, record: Record) -> dict[str, str | bytes] | Bad:
        """Returns the record's texts by field. Of several fields, one that is absent or null is left out."""
        values = {name: lookup(record, name) for name in self.text_fields}
        texts = {name: value for name, value in values.items() if isinstance(value, str | bytes)}
        name = next((name for name, value in values.items() if name not in texts and not _is_absent(value)), None)
        if texts and name is None:
            return texts
        if (value := values[name := name or self.text_fields[0]]) is not None or name in record:
            kind = "null" if value is None else f"a value of type {type(value).__name__}"
            return Bad("missing_text", f"the field {name!r} holds {kind}, not text")
        names = sorted(record)[:20]
        close = difflib.get_close_matches(name, names, n=1)
        advice = f"Did you mean --text-field {close[0]}?" if close else "Name the right one with --text-field"
        return Bad("missing_text", f"there is no field {name!r}, only {str(names)[:300]}. {advice}")

    def facts(self, record: Record) -> dict[str, str]:
        """A top-level field wins over one in `metadata`, and an earlier usual name over a later one."""
        found: dict[str, Any] = {fact: lookup(record, name) for fact, name in self.named.items()}
        for group in (record, *(_as_group(record[nest]) for nest in _NESTS if nest in record)):
            for name, fact in self._usual.items():
                if name in group and _is_absent(found.get(fact)) and name not in self.text_fields:
                    found[fact] = group[name]
        facts = {fact: _as_text(value) for fact, value in found.items() if not _is_absent(value)}
        if "collected" in facts:
            facts["collected"] = tidy_time(facts["collected"])
        return facts


def lookup(record: Record, name: str) -> Any:
    """The field `name`, or `b` within `a` for the name `a.b`."""
    if name in record or "." not in name:
        return record.get(name)
    outer, _, inner = name.partition(".")
    return lookup(_as_group(record.get(outer)), inner)


def tidy_time(text: str) -> str:
    """ISO 8601 in UTC if the time can be read, else as it came."""
    moment = parse_time(text)
    return moment.isoformat().replace("+00:00", "Z") if moment else text


def parse_time(text: str) -> datetime | None:
    """Any spelling with the year first, an HTTP date, or a Unix time. 01/02/2024 is ambiguous, and so is not read."""
    # dateutil's parser would be shorter, but it takes an HTTP date's EST for UTC and GMT+3 for GMT-3.
    text = text.strip().removesuffix(" UTC")
    try:
        if _COMPACT_TIME.fullmatch(text):
            moment = datetime.strptime(text, "%Y%m%d%H%M%S"[: len(text) - 2])
        elif day := _YEAR_FIRST.match(text):
            moment = datetime.fromisoformat(f"{day[1]}-{day[2]:0>2}-{day[3] or 1:0>2}{text[day.end() :]}")
        elif text.replace(".", "", 1).isdecimal():
            seconds = float(text)
            while 1e11 < seconds < 1e20:  # Milli-, micro- or nanoseconds.
                seconds /= 1000
            moment = datetime.fromtimestamp(seconds, UTC)
        elif text[8:9] == "T":
            moment = datetime.fromisoformat(text)
        else:
            moment = email.utils.parsedate_to_datetime(text)
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError, OSError):
        return None


def _as_group(value: Any) -> Record:
    """Some corpora keep their metadata as a string of JSON."""
    if isinstance(value, str):
        try:
            value = orjson.loads(value)
        except orjson.JSONDecodeError:
            return {}
    if isinstance(value, list):  # A Parquet map.
        return dict(item for item in value if isinstance(item, tuple))
    return value if isinstance(value, dict) else {}


def _is_absent(value: Any) -> bool:
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(reprlib.repr(item) if isinstance(item, list) else _as_text(item) for item in value)
    if isinstance(value, dict):
        return reprlib.repr(value)
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value).encode(errors="backslashreplace").decode()
