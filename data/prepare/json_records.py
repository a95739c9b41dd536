"""Reads JSON Lines, a JSON array of objects or texts, and objects that are spread over several lines."""

import json
import re
from typing import IO, Any

import orjson

from longstride.data.prepare.config import InputConfig
from longstride.data.prepare.inputs import InputFile
from longstride.data.prepare.records import Bad, Record, Records, too_large, undecodable
from longstride.data.prepare.streams import find_undecodable, open_text

_LONGEST_ESCAPE = len(r"\u0000")
_BLOCK = 1 << 18
# Files joined by `cat` have byte-order marks in the middle, and DOS tools end a file with Ctrl-Z.
_STRAY = "\ufeff\x1a"
_GAP = re.compile(rf"[\s,{_STRAY}]*+")
"""What may stand between records."""
_NOT_BY_LINE = re.compile(_GAP.pattern + r"(\[\s*[{\]\"]|\{[ \t]*\n)")
_TOO_DEEP = Bad("malformed", "a record nests at most 1,024 deep, and a number has at most 4,300 digits")


def read(file: InputFile, config: InputConfig, _: object) -> Records:
    longest = config.max_document_size * _LONGEST_ESCAPE + 1_000_000
    with open_text(file.location, config) as stream:
        by_line = not _NOT_BY_LINE.match(stream.read(4096))
    with open_text(file.location, config) as stream:
        yield from (_lines if by_line else _values)(stream, config, longest)


def parse(line: str, encoding: str = "utf-8") -> Record | Bad:
    try:
        value = orjson.loads(line)
    except orjson.JSONDecodeError:
        if find_undecodable(line) is not None:
            return undecodable(encoding)
        try:
            value = json.loads(line)  # It also takes the NaN and the half surrogates that Python programs write.
        except json.JSONDecodeError as error:
            return _invalid(error, f" at column {error.colno}")
        except (RecursionError, ValueError):
            return _TOO_DEEP
    return _as_record(value)


def _lines(stream: IO[str], config: InputConfig, longest: int) -> Records:
    for number, line in enumerate(iter(lambda: stream.readline(longest), ""), 1):
        if len(line) == longest and not line.endswith("\n"):
            yield number, too_large(config)
            while (piece := stream.readline(_BLOCK)) and not piece.endswith("\n"):
                pass
        elif content := line.strip().strip(_STRAY):
            yield number, parse(content, config.encoding)


def _values(stream: IO[str], config: InputConfig, longest: int) -> Records:
    """Streams values with Python's parser, because ijson refuses NaN and does not report line numbers."""
    decoder, text, at, line, in_array, arrays = json.JSONDecoder(), "", 0, 1, False, 0
    while True:
        start = _GAP.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if text.startswith("]" if in_array else "[", at):
            at, in_array, arrays = at + 1, not in_array, arrays + (not in_array)
            continue
        try:
            value, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            overlong = len(text) - at > longest
            if not overlong and (more := stream.read(max(len(text) - at, _BLOCK))):
                text, at = text[at:] + more, 0
                continue
            if in_array or at < len(text):
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(text) - 16
                bad = too_large(config) if overlong and cut_short else _invalid(error, "")
                yield (
                    line + text.count("\n", at, error.pos),
                    Bad("damaged_file", f"the file cannot be read from here on: {bad.detail}"),
                )
            return
        except (RecursionError, ValueError):
            yield line, _TOO_DEEP._replace(reason="damaged_file")
            return
        if isinstance(value, str) and in_array and arrays == 1:  # A second array of strings makes them rows, not texts.
            value = {"text": value}
        yield line, _as_record(value) if find_undecodable(text[at:end]) is None else undecodable(config.encoding)
        line, at = line + text.count("\n", at, end), end


def _as_record(value: Any) -> Record | Bad:
    if isinstance(value, dict):
        return value
    return Bad("malformed", "this is JSON, but not an object. Records are objects, and jq can make them so")


def _invalid(error: json.JSONDecodeError, where: str) -> Bad:
    problem = f"this is not valid JSON: {error.msg.removesuffix(' at')}{where}"
    is_remark = error.doc.startswith(("```", "//", "/*", "#"), error.pos)
    return Bad("malformed", problem + ". Remove the comment or the Markdown fence" * is_remark)
