"""Reads web archives: the pages of a WARC file, and the extracted texts of a WET file.

Responses other than HTML or plain text with status 200, and pages in the wrong charset, are dropped as `not_a_page`.
"""

from typing import Any

import pyarrow as pa
from warcio.archiveiterator import ArchiveIterator, ArchiveLoadFailed  # type: ignore[import-untyped]
from warcio.bufferedreaders import BufferedReader  # type: ignore[import-untyped]

from longstride.data.prepare.config import InputConfig
from longstride.data.prepare.inputs import InputFile
from longstride.data.prepare.pages import decode_page, stray_bytes
from longstride.data.prepare.records import Bad, Record, Records, too_large
from longstride.data.prepare.streams import codec_of, is_also_utf8, open_decompressed

NOT_A_PAGE = "not_a_page"
_WITH_CONTENT = ("response", "resource", "conversion")
_PAGES = ("text/html", "application/xhtml+xml")
_CODINGS = {"zstd": "zstd", "br": "brotli"}
"""Content encodings that warcio leaves packed, by their names in Arrow."""
_HEADERS = {"id": "Record-ID", "url": "Target-URI", "date": "Date", "language": "Identified-Content-Language"}


def read(file: InputFile, config: InputConfig, _: object) -> Records:
    with open_decompressed(file.location, config) as stream:
        records = ArchiveIterator(stream)
        try:
            for number, record in enumerate(records, 1):
                found = _document(record, config) if record.rec_type in _WITH_CONTENT else None
                records.read_to_end()
                # warcio gives what there is of a record that is cut short, and only counts one of a wrong length.
                if record.length is None or record.raw_stream.limit or records.err_count:
                    raise EOFError("a record is not as long as its Content-Length says")
                if found:
                    yield number, found
        except (ArchiveLoadFailed, AttributeError) as error:  # The second is for a record with no URI.
            raise EOFError(f"this is no WARC record ({str(error).strip()[:100]})") from error
        if stream.peek(1):  # warcio does not notice a truncated compressed file, but reading on does.
            raise EOFError("something follows the last whole record")


def _document(record: Any, config: InputConfig) -> Record | Bad:
    facts: Record = {name: record.rec_headers.get_header(f"WARC-{header}") for name, header in _HEADERS.items()}
    http = record.http_headers
    stated = (http or record.rec_headers).get_header("Content-Type") or ""
    kind = stated.partition(";")[0].strip().lower()
    status = http.get_statuscode() if http else "200"
    if status != "200" or kind not in (*_PAGES, "text/plain"):
        return facts | {"text": "", NOT_A_PAGE: f"status {status}, {kind or 'no content type'}"}
    content, coding = record.content_stream().read(config.max_document_size + 1), _coding_left(http)
    if coding and len(content) <= config.max_document_size:
        try:
            content = pa.CompressedInputStream(pa.BufferReader(content), coding).read(config.max_document_size + 1)
        except (OSError, pa.ArrowException) as error:
            return facts | {"text": "", NOT_A_PAGE: f"it cannot be decompressed: {error}"}
    if len(content) > config.max_document_size:
        return too_large(config)
    if record.rec_type == "conversion":  # Its text may quote a page's declaration.
        stated += f"; charset={codec_of(config)}"
    encoding, text = decode_page(content, stated, None if config.encoding == "utf-8" else codec_of(config))
    text = text.removesuffix("\ufffd")  # A crawler cuts a long page, even within a character.
    # A browser shows a page that has a few stray bytes. With more, it is not in the encoding that it declares.
    is_garbled = stray_bytes(content, text) > 2 + (len(text) - len(text.encode("ascii", "ignore"))) // 10
    if is_garbled or is_also_utf8(content, encoding):
        return facts | {"text": "", NOT_A_PAGE: f"it is not text in {encoding}"}
    return facts | {"text": text.replace("\r\n", "\n"), "html": kind in _PAGES}


def _coding_left(http: Any) -> str | None:
    stated = (http.get_header("Content-Encoding") or "").strip().lower() if http else ""
    return None if stated in BufferedReader.get_supported_decompressors() else _CODINGS.get(stated)
