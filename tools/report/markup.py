"""Builds HTML as a tree of elements that is serialized once, so that no text from a user can become markup."""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element

from longstride.tools.console import printable

Content = Element | str


def tag(name: str, /, *children: Content, **attributes: str) -> Element:
    """Makes an element. An attribute's name loses a trailing underscore (`class_`), and others become dashes."""
    element = Element(name, {key.rstrip("_").replace("_", "-"): printable(text) for key, text in attributes.items()})
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + printable(child)
        else:
            element.text = (element.text or "") + printable(child)
    return element


def table(columns: Sequence[Content], rows: Iterable[Sequence[Content]], *, text_columns: int = 1) -> Element:
    """The first `text_columns` hold text, and the others figures."""

    def row(kind: str, cells: Sequence[Content]) -> Element:
        styles = ["text" if place < text_columns else "figure" for place in range(len(cells))]
        return tag("tr", *(tag(kind, cell, class_=style) for cell, style in zip(cells, styles, strict=True)))

    body = tag("tbody", *(row("td", cells) for cells in rows))
    return tag("div", tag("table", tag("thead", row("th", columns)), body), class_="scroll")


def keyed(name: str, color: str) -> Element:
    """A name with the colour that stands for it in the charts."""
    return tag("span", tag("i", style=f"background:{color}"), name, class_="key")


def legend(entries: Iterable[tuple[str, str]]) -> Element:
    return tag("p", *(keyed(name, color) for name, color in entries), class_="legend")


def note(text: str, *, warning: bool = False) -> Element:
    return tag("p", text, class_="warning" if warning else "note")


def chart(title: str, drawing: Element, *, wide: bool = False) -> Element:
    drawing.set("aria-label", printable(title))
    return tag("figure", tag("figcaption", title), drawing, class_="wide" if wide else "narrow")


def chart_grid(*charts: Element) -> Element:
    return tag("div", *charts, class_="charts")
