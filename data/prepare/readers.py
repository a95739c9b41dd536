"""Reads the records of a file, each with its line.

datatrove's readers pass over a malformed line, a missing field or the rest of an undecodable file with at most a line
in a log. These give a `Bad` in its place, so that the caller can stop or count it.
"""

from collections.abc import Callable, Iterator
from typing import IO

from longstride.data.base.redaction import redact
from longstride.data.prepare import columnar, delimited, json_records, pages, warc
from longstride.data.prepare.config import Format, InputConfig
from longstride.data.prepare.fields import FieldFinder
from longstride.data.prepare.inputs import InputFile, ending_of
from longstride.data.prepare.records import Bad, Records, too_large, undecodable
from longstride.data.prepare.streams import DAMAGE, find_undecodable, open_text

_USUAL_SEPARATOR = "<|endoftext|>"


def read_records(file: InputFile, config: InputConfig, finder: FieldFinder | None = None) -> Records:
    """With a `finder`, the columns that it will not look at may be left unread."""
    line = 0
    try:
        for line, record in _READERS[file.format](file, config, finder):
            yield line, record
    except DAMAGE as error:
        if isinstance(error, OSError) and (error.errno or type(error).__name__ not in ("OSError", "BadGzipFile")):
            raise  # The storage failed, not the file, so skipping would lose good documents.
        yield line + 1, Bad("damaged_file", f"the file cannot be read from here on: {redact(str(error)).rstrip('.')}")


def _texts(file: InputFile, config: InputConfig, _: FieldFinder | None) -> Records:
    """A file is one document, unless it holds the separator."""
    separator = config.separator
    if separator == "auto":
        separator = _USUAL_SEPARATOR if ending_of(file.name) in (".txt", ".text") else None
    with open_text(file.location, config) as stream:
        line = 1
        for number, (text, lines, is_last) in enumerate(_pieces(stream, separator, config.max_document_size), 1):
            is_whole = is_last and number == 1
            if text is None:
                yield line, too_large(config)
            elif (place := find_undecodable(text)) is not None:
                yield line + text.count("\n", 0, place), undecodable(config.encoding)
            elif (place := text.find("\0")) >= 0:
                yield (
                    line + text.count("\n", 0, place),
                    Bad("undecodable", "this holds a NUL byte, so it is not a text file"),
                )
            elif is_whole:
                yield line, {"id": file.name, "text": text}
            elif text.strip():
                # The rest of the separator's line, and blank lines next to it, belong to no document.
                start, end = (
                    text.rfind("\n", 0, len(text) - len(text.lstrip())) + 1,
                    text.find("\n", len(text.rstrip())),
                )
                piece = text[start : None if end < 0 else end]
                yield line + text.count("\n", 0, start), {"id": f"{file.name}#{number}", "text": piece}
            line += lines


def _pieces(stream: IO[str], separator: str | None, longest: int) -> Iterator[tuple[str | None, int, bool]]:
    """Yields each text between separators (None if too long), its number of lines, and whether it is the last."""
    rest, overlong, lost_lines = "", False, 0
    while block := stream.read(max(len(rest), 1 << 20)):
        *ended, rest = (rest + block).split(separator) if separator else [rest + block]
        for text in ended:
            yield None if overlong else text, lost_lines + (text + (separator or "")).count("\n"), False
            overlong, lost_lines = False, 0
        if (cut := len(rest) - len(separator or "")) > longest:
            rest, overlong, lost_lines = rest[cut:], True, lost_lines + rest.count("\n", 0, cut)
            if not separator:
                break
    yield None if overlong else rest, 0, True


_READERS: dict[Format, Callable[[InputFile, InputConfig, FieldFinder | None], Records]] = {
    "jsonl": json_records.read,
    "csv": delimited.read,
    "tsv": delimited.read,
    "parquet": columnar.read_parquet,
    "arrow": columnar.read_arrow,
    "array_record": columnar.read_array_record,
    "warc": warc.read,
    "text": _texts,
    "html": pages.read,
}
