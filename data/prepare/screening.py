"""The second stage: cleans each document of a part, applies the filters, and computes its MinHash signature."""

import hashlib
import re
from collections.abc import Callable

from datatrove.data import Document

from longstride.data.base.errors import InputError
from longstride.data.corpus.takedown import canonical, entries_in
from longstride.data.prepare import minhash
from longstride.data.prepare.config import InputConfig, PrepareConfig
from longstride.data.prepare.contamination import BenchmarkIndex
from longstride.data.prepare.job import Job, read_json
from longstride.data.prepare.markup import visible_text
from longstride.data.prepare.streams import DAMAGE, open_text
from longstride.data.prepare.tables import DOCUMENTS, Row, TableWriter, read_groups
from longstride.data.prepare.words import AnyScript

Verdict = tuple[str, str | None]
"""Why a document is dropped, and any detail."""

_BLANK = re.compile(r"[\s\ufeff\u200b]*")


def screen_part(job: Job, part: int) -> None:
    config = job.config
    takedown = frozenset(read_json(job.takedown_list))
    benchmarks = BenchmarkIndex.load(job.benchmark_index) if config.contamination.benchmarks else None
    screen = Screen(config, takedown, benchmarks)
    with TableWriter(job.screened_table(part), DOCUMENTS) as table:
        for group in job.documents_as_read(part):
            for row in group.to_pylist():
                if row["reason"] is None:
                    screen.apply(row)
                table.add(row)
    if config.dedup.near != "off":
        groups = read_groups(job.screened_table(part), ["text", "reason"])
        texts = ("" if row["reason"] else row["text"] for group in groups for row in group.to_pylist())
        minhash.sign(texts, job.scratch, part, config.dedup.ngram)


def read_takedown_list(location: str, config: InputConfig) -> list[str]:
    try:
        with open_text(location, InputConfig(storage_options=config.storage_options)) as file:
            return sorted(set(map(canonical, entries_in(file, location))))
    except DAMAGE as error:
        raise InputError(f"{location}: the take-down list cannot be read: {error}") from error


class Screen:
    def __init__(self, config: PrepareConfig, takedown: frozenset[str], benchmarks: BenchmarkIndex | None) -> None:
        self._filters, self._takedown, self._benchmarks = config.filters, takedown, benchmarks
        self._drops_contaminated = config.contamination.action == "drop"
        self._licenses = {name.strip().casefold() for name in config.filters.licenses or ()}
        self._html_to_text = _main_text_extractor() if config.clean.boilerplate else visible_text
        self._repair = _encoding_repairer() if config.clean.fix_encoding else None
        self._repetition = _repetition_check() if config.filters.repetition else None

    def apply(self, row: Row) -> None:
        """Give the row its final text, its hash and, if it is to be dropped, the reason."""
        original = text = row["text"]
        ids = row.get("ids")  # These are not cleaned, and two documents are copies only if their ids and masks are.
        if row["html"] and not ids:
            text = self._html_to_text(text)
        if self._repair and not ids:
            text = self._repair(text)
        row["text"], row["sha256"] = (
            text,
            hashlib.sha256(ids + (row["mask"] or b"")).hexdigest() if ids else _sha256(text),
        )
        row["id"] = row["id"] or row["url"] or row["sha256"]
        verdict = self._taken_down(row, original) or self._filtered(row) or self._contaminated(row)
        if verdict:
            row["reason"], row["detail"] = verdict
            if row["reason"] == "empty":
                row["text"] = original  # Its sample then shows what cleaning took away.

    def _taken_down(self, row: Row, original: str) -> Verdict | None:
        if not self._takedown:
            return None
        names = (canonical(row["id"]), row["url"], row["sha256"], _sha256(original))
        listed = [name for name in dict.fromkeys(names) if name in self._takedown]
        return ("takedown", "\n".join(listed)) if listed else None

    def _filtered(self, row: Row) -> Verdict | None:
        text, filters = row["text"], self._filters
        if _BLANK.fullmatch(text):
            return "empty", None
        if filters.licenses is not None and (row["license"] or "unknown").strip().casefold() not in self._licenses:
            return "license", row["license"] or "unknown"
        if len(text) < filters.min_chars:
            return "too_short", f"{len(text)} characters"
        if filters.max_chars and len(text) > filters.max_chars:
            return "too_long", f"{len(text)} characters"
        if filters.broken_encoding and _is_broken(text):
            return "broken_encoding", None
        if self._repetition and (rule := self._repetition(text)):
            return "repetition", rule
        return None

    def _contaminated(self, row: Row) -> Verdict | None:
        found = self._benchmarks.find(row["text"]) if self._benchmarks else None
        if found:
            row["benchmark"], row["detail"] = found
        return ("contaminated", row["detail"]) if found and self._drops_contaminated else None


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


# These libraries are slow to import, so each is imported only if its setting is on.


def _main_text_extractor() -> Callable[[str], str]:
    from datatrove.pipeline.extractors import Trafilatura

    # Its time limit and its memory of earlier pages would make the text depend on the load and on the workers.
    extract = Trafilatura(deduplicate=False).extract
    return lambda page: extract(page) or ""


def _encoding_repairer() -> Callable[[str], str]:
    from datatrove.pipeline.formatters import FTFYFormatter

    repair: Callable[[str], str] = FTFYFormatter(unescape_html=False).format
    return repair


def _is_broken(text: str) -> bool:
    from ftfy import fix_encoding

    return not text.isascii() and ("\N{REPLACEMENT CHARACTER}" in text or fix_encoding(text) != text)


def _repetition_check() -> Callable[[str], str | None]:
    from datatrove.pipeline.filters import GopherRepetitionFilter

    gopher = GopherRepetitionFilter(language=AnyScript())

    def broken_rule(text: str) -> str | None:
        result = gopher.filter(Document(text, ""))
        return None if result is True else str(result[1])

    return broken_rule
