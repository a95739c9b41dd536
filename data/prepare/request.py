"""Loads and checks everything that `data prepare` was asked to do, before anything is written."""

import hashlib
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import Any

from longstride.data.base.errors import FaultError, InputError, missing_extra
from longstride.data.corpus.chat import Chat
from longstride.data.corpus.tokenizer import Tokenizer
from longstride.data.prepare.config import FieldsConfig, PrepareConfig
from longstride.data.prepare.contamination import BenchmarkIndex, index_benchmarks
from longstride.data.prepare.conversations import choose_chat
from longstride.data.prepare.encoding import choose_tokenizer
from longstride.data.prepare.fields import CHAT_FIELDS, MASK_FIELDS, FieldFinder
from longstride.data.prepare.inputs import InputFile, InputListing, list_inputs
from longstride.data.prepare.job import digest
from longstride.data.prepare.readers import read_records
from longstride.data.prepare.records import Bad, Record
from longstride.data.prepare.screening import read_takedown_list
from longstride.data.prepare.token_rows import PADDED, doubts_about, token_row
from longstride.data.prepare.workspace import INPUT_TIMES, Plan

log = logging.getLogger(__name__)

_MAY_HOLD_IDS = ("jsonl", "parquet", "arrow", "array_record")
_NOT_LOSS_MASKS = ("attention_mask", "special_tokens_mask")
_STATED_ONLY_IF_SET = {
    "input": ("separator", "quotes", "surrogates", "dtype"),
    "fields": ("join", "mask"),
    "shards": ("row_length",),
}
"""Keys that are recorded only when set, so that corpora from before the keys existed still match their settings."""


@dataclass(frozen=True)
class PrepareRequest:
    config: PrepareConfig
    listing: InputListing
    tokenizer: Tokenizer
    takedown: list[str]
    benchmarks: BenchmarkIndex | None
    version: str
    """The version of Longstride that began the corpus."""
    chat: Chat | None

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The settings that decide the corpus. A file that the config names is represented by a hash of its content."""
        settings = self.config.model_dump(mode="json", exclude={"executor": True, "input": {"storage_options"}})
        for section, keys in _STATED_ONLY_IF_SET.items():
            values = getattr(self.config, section).model_dump(exclude_defaults=True)
            settings[section] = {
                key: value for key, value in settings[section].items() if key in values or key not in keys
            }
        tokenizer = self.tokenizer
        content = _short_hash(tokenizer.file_content) if tokenizer.file_content else tokenizer.name
        settings["tokenizer"] = {"content": content, "eos_id": tokenizer.eos_id, "bos_id": tokenizer.bos_id}
        if not self.config.tokenizer.add_eos:
            settings["tokenizer"]["add_eos"] = False
        if self.chat:
            settings["tokenizer"]["chat_template"] = f"sha256:{digest(asdict(self.chat))[:16]}"
        if self.config.filters.takedown:
            settings["filters"]["takedown"] = _short_hash("\n".join(self.takedown).encode())
        if self.benchmarks:
            content = f"sha256:{str(self.benchmarks.content)[:16]}"
            settings["contamination"]["benchmarks"] = [*self.benchmarks.names.tolist(), content]
        settings["versions"] = {"longstride": self.version} | {name: _version(name) for name in _libraries(self.config)}
        return settings

    @property
    def processing_version(self) -> str:
        return f"{self.version}+{digest(self.settings)[:12]}"

    @property
    def plan(self) -> Plan:
        files = self.listing.files
        state = digest([(file.name, file.size, file.stamp) for file in files])[:12]
        flat = {f"{section}.{key}": value for section, keys in self.settings.items() for key, value in keys.items()}
        if modified := [file.modified for file in files if file.modified]:
            flat[INPUT_TIMES] = digest(modified)[:12]
        return flat | {"inputs": f"{len(files):,} files (names, sizes and times: {state})"}


def gather_request(
    inputs: Sequence[str], config: PrepareConfig, own: Sequence[Path], *, is_new: bool
) -> PrepareRequest:
    finder = FieldFinder(config.fields)

    def first_record(file: InputFile) -> Record | Bad:
        try:
            return next(read_records(file, config.input, finder), (0, {}))[1]
        except OSError as error:
            raise FaultError(f"{file.location} cannot be read: {error}") from error

    def is_data(table: InputFile) -> bool:
        return not (isinstance(record := first_record(table), Bad) and record.reason == "missing_text")

    listing = list_inputs(inputs, config.input, own, is_data)
    first = first_record(listing.files[0]) if listing.files[0].format in _MAY_HOLD_IDS else {}
    ids = None if isinstance(first, Bad) else finder.token_ids(first)
    names = set() if isinstance(first, Bad) else set(first)
    if is_new and (problem := _mask_left_unread(names, ids is not None, config.fields)):
        raise InputError(f"{listing.files[0].location}: {problem}")
    if ids is None and "input_ids" in names and "text" not in config.fields.model_fields_set:
        log.warning("The text is tokenized anew. To keep the input's ids: --text-field input_ids")
    if (
        config.clean.boilerplate
        and not config.clean.html
        and not {"html", "warc"} & {file.format for file in listing.files}
    ):
        raise InputError("clean.boilerplate works on HTML, and no input is. If the text is HTML, add clean.html=true.")
    takedown = read_takedown_list(config.filters.takedown, config.input) if config.filters.takedown else []
    benchmarks = index_benchmarks(config.contamination, config.input) if config.contamination.benchmarks else None
    tokenizer = choose_tokenizer(config.tokenizer, ids[0] if ids else None)
    records: list[Record] = []
    if ids or isinstance(first, Bad) or finder.turns(first) is not None:
        with suppress(OSError):  # The reading stage gets the same error, and says where.
            some = islice(read_records(listing.files[0], config.input, finder), 32)
            records += (record for _, record in some if not isinstance(record, Bad))
    if found := [(row, record) for record in records if ids and (row := finder.token_ids(record))]:
        rows = [token_row(row, record, tokenizer, config) for row, record in found]
        for doubt in doubts_about(rows, [len(row) for row, _ in found]):
            if doubt == PADDED and is_new and "attention_mask" not in found[0][1]:
                raise InputError(f"{listing.files[0].location}: {doubt}")
            log.warning("%s", doubt)
    is_chat = config.tokenizer.chat_template or (ids is None and any(map(finder.turns, records)))
    if not is_chat and "text" not in config.fields.model_fields_set and (unread := names.intersection(CHAT_FIELDS)):
        log.warning(f"The field {min(unread)} is not read. To train on its replies alone: --text-field {min(unread)}")
    chat = choose_chat(config, tokenizer) if is_chat else None
    return PrepareRequest(config, listing, tokenizer, takedown, benchmarks, _version("longstride"), chat)


def _mask_left_unread(names: set[str], reads_ids: bool, fields: FieldsConfig) -> str | None:
    """Describes a loss mask that would be ignored, unless the config asks for that. The prompts would be trained on."""
    unknown = sorted(name for name in names - {*MASK_FIELDS, *_NOT_LOSS_MASKS} if "mask" in name)
    known = [name for name in (fields.mask, *MASK_FIELDS) if name in names]
    if reads_ids and unknown and "mask" not in fields.model_fields_set:
        return (
            f"the field {unknown[0]} would not be read. If it has 1 for each token that is scored, set "
            f"fields.mask={unknown[0]}. If it is no loss mask, set fields.mask=null."
        )
    has_both = not reads_ids and "text" in names and "text" not in fields.model_fields_set
    if has_both and (masks := known + unknown) and "input_ids" in names:
        return (
            f"it has both text and input_ids, and {masks[0]} fits only the ids. To keep those with their loss mask, "
            "give --text-field input_ids. To tokenize the text anew and score all of it, give --text-field text."
        )
    return None


def _libraries(config: PrepareConfig) -> list[str]:
    """The libraries in use whose next version might clean or filter a text differently."""
    used = {
        "datatrove": config.filters.repetition or config.dedup.near != "off",
        "trafilatura": config.clean.boilerplate,
        "ftfy": config.clean.fix_encoding or config.filters.broken_encoding,
    }
    return [name for name, is_used in used.items() if is_used]


def _version(library: str) -> str:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError as error:
        raise missing_extra(library, "prepare") from error


def _short_hash(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()[:16]}"
