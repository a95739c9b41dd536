"""Reads CSV and TSV. The header row, within the first 20 lines, shows the delimiter: comma, semicolon, tab or bar."""

import csv
import itertools
from collections.abc import Iterator, Sequence

from longstride.data.prepare.config import InputConfig
from longstride.data.prepare.fields import FieldFinder
from longstride.data.prepare.inputs import InputFile
from longstride.data.prepare.records import Bad, Records, too_large, undecodable
from longstride.data.prepare.streams import find_undecodable, open_text

_MOST_TITLE_LINES = 20
_QUOTING = "A cell that holds a quote, a line end or the delimiter must be quoted; if none is, set input.quotes=false"


def read(file: InputFile, config: InputConfig, finder: FieldFinder | None) -> Records:
    assert finder, "the header is found by the name of the text field"
    longest = 2 * config.max_document_size + 1_000_000
    csv.field_size_limit(longest)
    with open_text(file.location, config) as stream:
        lines = iter(lambda: stream.readline(longest), "")
        first_lines = list(itertools.islice(lines, _MOST_TITLE_LINES))
        if not (header := _find_header(first_lines, "\t,;|" if file.format == "tsv" else ",;\t|", finder)):
            if shown := "".join(first_lines).strip()[:80].partition("\n")[0]:
                wanted, advice = " or ".join(map(repr, finder.text_fields)), "Name the right one with --text-field"
                yield 1, Bad("missing_text", f"no header row names {wanted}: the file starts {shown!r}. {advice}")
            return
        above, delimiter, names = header
        if twice := [name for name in finder.text_fields if names.count(name) > 1]:
            yield above, Bad("damaged_file", f"two columns are named {twice[0]!r}. Rename one")
            return
        quote = '"' if config.quotes else None
        spaced = len(names) > 1 and first_lines[above - 1].count(f"{delimiter} ") >= len(names) - 1
        body = _whole(first_lines[above:], lines)
        rows = csv.reader(body, delimiter=delimiter, quotechar=quote, skipinitialspace=spaced, strict=True)
        while True:
            line = above + rows.line_num + 1
            try:
                row = next(rows, None)
            except csv.Error as error:
                # Where the next row starts cannot be known, so none of the rest is trusted.
                problem = too_large(config).detail if "limit" in str(error) else f"{error}. {_QUOTING}"
                yield line, Bad("damaged_file", f"the file cannot be read from here on: {problem}")
                return
            if row is None:
                return
            if any(find_undecodable(cell) is not None for cell in row):
                yield line, undecodable(config.encoding)
            elif not any(cell.strip("\x1a \t") for cell in row) or _names(row, finder) == names:
                continue  # Files joined by `cat` repeat their header.
            elif row == ["```"]:
                yield line, Bad("malformed", "this is a Markdown fence, and no row. Remove it")
            elif len(row) < len(names) or any(row[len(names) :]):
                yield line, Bad("malformed", f"this row has {len(row)} cells, and the header {len(names)}. {_QUOTING}")
            else:
                yield line, dict(zip(names, row, strict=False))


def _find_header(lines: Sequence[str], delimiters: str, finder: FieldFinder) -> tuple[int, str, list[str]] | None:
    """Returns the header's line, delimiter and names. It must name a text field, and only a title may precede it."""
    for number, line in enumerate(lines):
        rows = {
            one: _names(next(csv.reader([line], delimiter=one, skipinitialspace=True), []), finder)
            for one in delimiters
        }
        if fitting := [one for one in delimiters if set(rows[one]) & set(finder.text_fields)]:
            names = rows[delimiter := max(fitting, key=lambda one: len(rows[one]))]
            widths = (sum(map(bool, row)) for row in csv.reader(lines[:number], delimiter=delimiter))
            return (number + 1, delimiter, names) if max(widths, default=0) < max(len(names), 2) else None
    return None


def _names(row: Sequence[str], finder: FieldFinder) -> list[str]:
    names = [finder.spelling(cell.strip("\ufeff \t\xa0")) if len(cell) < 1000 else cell for cell in row]
    while names and not names[-1]:
        names.pop()
    return names


def _whole(first_lines: Sequence[str], lines: Iterator[str]) -> Iterator[str]:
    """Raises at a line that was cut at the length limit, which csv would otherwise read as two rows."""
    for line, following in itertools.pairwise(itertools.chain(first_lines, lines, [""])):
        if following and not line.endswith("\n"):
            raise csv.Error("a line is over the limit")
        yield line
