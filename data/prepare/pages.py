"""Decodes web pages by the standard that browsers follow."""

from w3lib import encoding as web

from longstride.data.prepare.config import InputConfig
from longstride.data.prepare.inputs import InputFile
from longstride.data.prepare.records import Bad, Records, also_utf8, too_large, undecodable
from longstride.data.prepare.streams import codec_of, is_also_utf8, open_decompressed


def decode_page(content: bytes, content_type: str, default: str | None) -> tuple[str, str]:
    """Returns a page's encoding and text. A page that declares no encoding gets `default`, or a browser's guess."""
    declared = web.http_content_type_encoding(content_type) or web.html_body_declared_encoding(content)
    if default and not declared and not web.read_bom(content)[0]:
        return default, web.to_unicode(content, default)
    return web.html_to_unicode(content_type, content)


def stray_bytes(content: bytes, text: str) -> int:
    """How many places of `content` did not decode."""
    return text.count("\ufffd") - content.count("\ufffd".encode())


def read(file: InputFile, config: InputConfig, _: object) -> Records:
    """An HTML file is one document."""
    with open_decompressed(file.location, config) as stream:
        content = stream.read(config.max_document_size + 1)
    encoding, text = decode_page(content, "", codec_of(config))
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if len(content) > config.max_document_size:
        yield 1, too_large(config)
    elif is_also_utf8(content, encoding):
        yield 1, also_utf8(encoding)
    elif stray_bytes(content, text):
        yield 1 + text.count("\n", 0, text.index("\ufffd")), undecodable(encoding)
    elif "\0" in text:
        yield 1, Bad("undecodable", "this holds a NUL byte, so it is not a text file")
    else:
        yield 1, {"id": file.name, "text": text}
