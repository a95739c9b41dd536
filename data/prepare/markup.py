"""Extracts the text that a browser would show for an HTML page.

lxml parses it. html-text and trafilatura's html2txt are not used, because both flatten the code in `<pre>`, and
both give no text at all for a page that nests 5,000 deep.
"""

import re

from lxml import etree

_UNSEEN = frozenset(("script", "style", "template", "noscript", "svg"))
_LINES = frozenset(("br", "li", "dt", "dd", "tr", "div", "caption", "figcaption", "option", "summary"))
_PARAGRAPHS = frozenset(
    ("p", "pre", "blockquote", "title", "table", "ul", "ol", "dl", "hr", "h1", "h2", "h3", "h4", "h5", "h6")
) | frozenset(("article", "section", "main", "header", "footer", "nav", "aside", "figure", "form", "address"))
_SPACE = re.compile(r"[ \t\n\r\f]+")
_GAPS = ("", " ", "\n", "\n\n")


def visible_text(page: str) -> str:
    """Parses with libxml2, since the standard library's parser takes quadratic time on some broken pages."""
    parser = etree.HTMLParser(target=_TextCollector(), encoding="utf-8", huge_tree=True)
    return str(etree.fromstring(page.encode() or b" ", parser))


class _TextCollector:
    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._gap = ""
        self._unseen = 0
        self._preformatted = 0

    def start(self, tag: str, attributes: object) -> None:
        self._pass_tag(tag, 1)

    def end(self, tag: str) -> None:
        self._pass_tag(tag, -1)

    def data(self, data: str) -> None:
        if self._unseen:
            return
        if self._preformatted:
            self._write(data)
            return
        text = _SPACE.sub(" ", data)
        if text.startswith(" "):
            self._separate(" ")
        self._write(text.strip(" "))
        if text.endswith(" "):
            self._separate(" ")

    def close(self) -> str:
        return "".join(self._pieces)

    def _pass_tag(self, tag: str, depth: int) -> None:
        if tag in _UNSEEN:
            self._unseen += depth
        if tag == "pre":
            self._preformatted += depth
        if tag in _PARAGRAPHS:
            self._separate("\n\n")
        elif tag in _LINES:
            self._separate("\n")
        elif tag in ("td", "th"):
            self._separate(" ")

    def _separate(self, gap: str) -> None:
        self._gap = max(self._gap, gap, key=_GAPS.index)

    def _write(self, text: str) -> None:
        if text:
            self._pieces += (self._gap if self._pieces else "", text)
            self._gap = ""
