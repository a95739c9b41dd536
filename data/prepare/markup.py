"""The text that a browser would show for a page."""

import re
from html.parser import HTMLParser

_UNSEEN = frozenset(("script", "style", "template", "noscript", "svg"))
_LINES = frozenset(("br", "li", "dt", "dd", "tr", "div", "caption", "figcaption", "option", "summary"))
_PARAGRAPHS = frozenset(
    ("p", "pre", "blockquote", "title", "table", "ul", "ol", "dl", "hr", "h1", "h2", "h3", "h4", "h5", "h6")
) | frozenset(("article", "section", "main", "header", "footer", "nav", "aside", "figure", "form", "address"))
_SPACE = re.compile(r"[ \t\n\r\f]+")
_GAPS = ("", " ", "\n", "\n\n")


def visible_text(page: str) -> str:
    parser = _TextParser()
    # The parser gives up on a `<![` that starts no known section; browsers take it for a comment.
    parser.feed(re.sub(r"<!\[(?!CDATA\[)", "<!", page))
    parser.close()
    return "".join(parser.pieces)


class _TextParser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self._gap = ""
        self._unseen = 0
        self._preformatted = 0

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._pass_tag(tag, 1)

    def handle_endtag(self, tag: str) -> None:
        self._pass_tag(tag, -1)

    def handle_data(self, data: str) -> None:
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

    def _pass_tag(self, tag: str, depth: int) -> None:
        if tag in _UNSEEN:
            self._unseen = max(self._unseen + depth, 0)
        if tag == "pre":
            self._preformatted = max(self._preformatted + depth, 0)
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
            self.pieces += (self._gap if self.pieces else "", text)
            self._gap = ""
