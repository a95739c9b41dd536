"""Draws charts as inline SVG. Matplotlib draws only numbers: names go in the page's own legends and in tooltips."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from longstride.tools.report.curves import Curve
from longstride.tools.report.markup import tag

# Okabe and Ito's colours, which most colour-blind readers can tell apart, then some of Paul Tol's.
COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#999933", "#882255", "#777777", "#44aa99")
_INK = "#010203"  # Stands for the page's text colour, which follows the reader's light or dark theme.
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "longstride",
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.alpha": 0.12,
    **dict.fromkeys(
        ("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color", "grid.color"), _INK
    ),
}
_NARROW, _WIDE = (4.0, 2.6), (12.4, 3.4)
_MOST_DOTS, _MOST_TICKS = 60, 6
_SCALES = ((1e3, "K"), (1e6, "M"), (1e9, "B"), (1e12, "T"))


@dataclass(frozen=True)
class Line:
    curve: Curve
    color: str
    tooltip: str = ""
    dash: str = "solid"
    classes: str = ""


@dataclass(frozen=True)
class Mark:
    x: float
    y: float
    color: str
    shape: str
    tooltip: str
    link: str = ""
    classes: str = ""


def color(place: int) -> str:
    return COLORS[place % len(COLORS)]


def line_chart(
    lines: Sequence[Line],
    x_label: str,
    *,
    marks: Sequence[Mark] = (),
    wide: bool = False,
    log: bool = False,
    log_x: bool = False,
    ticks: Sequence[float] = (),
) -> Element:
    """`log` asks for a logarithmic y axis. It is used if the values are positive and span a factor of five."""
    with matplotlib.rc_context(_STYLE):
        axes = _new_axes(x_label, _WIDE if wide else _NARROW)
        for place, line in enumerate(lines):
            x, mean, low, high = line.curve
            if (high > low).any():
                axes.fill_between(x, low, high, color=line.color, alpha=0.2, linewidth=0, gid=f"line{place}")
            dots = "." if len(x) <= (_MOST_DOTS if len(lines) <= len(COLORS) else 1) else ""
            axes.plot(x, mean, color=line.color, linewidth=1.3, linestyle=line.dash, marker=dots, gid=f"line{place}")
        for place, mark in enumerate(marks):
            axes.plot(mark.x, mark.y, mark.shape, color=mark.color, markersize=7, gid=f"mark{place}")
        low, high = axes.dataLim.intervaly
        if log and low > 0 and high > 5 * low:
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,)))
            axes.yaxis.set_minor_formatter(NullFormatter())
        axes.yaxis.set_major_formatter(FuncFormatter(_tick))
        if log_x:
            axes.set_xscale("log")
            left, right = axes.get_xlim()
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if right < (1e4 if wide else 100) * left else (1,)))
            axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:.3g}" if right > 1e8 else _tick(x, None)))
            axes.xaxis.set_minor_formatter(NullFormatter())
        if 0 < len(ticks) <= _MOST_TICKS:
            axes.set_xticks([], minor=True)
            axes.set_xticks(ticks, [_tick(float(f"{x:.3g}"), None) if x > 1e4 else f"{x:g}" for x in ticks])
        drawn = {f"line{place}": line for place, line in enumerate(lines)}
        return _svg(axes, drawn | {f"mark{place}": mark for place, mark in enumerate(marks)})


def share_chart(edges: np.ndarray, shares: Sequence[np.ndarray], x_label: str) -> Element:
    """Draws a stacked chart of shares, each of which is constant between two edges."""
    with matplotlib.rc_context(_STYLE):
        axes, below = _new_axes(x_label, _NARROW), np.zeros(len(edges) - 1)
        for place, share in enumerate(shares):
            axes.stairs(below + share, edges, baseline=below, fill=True, color=color(place), alpha=0.85)
            below = below + share
        axes.set(ylim=(0, 1), xlim=(edges[0], edges[-1]))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{share:.0%}"))
        return _svg(axes, {})


def _new_axes(x_label: str, size: tuple[float, float]) -> Axes:
    axes = Figure(figsize=size).add_axes((0.7 / size[0], 0.5 / size[1], 1 - 0.9 / size[0], 1 - 0.6 / size[1]))
    axes.set_xlabel(x_label)
    axes.grid()
    axes.xaxis.set_major_locator(MaxNLocator(14 if size == _WIDE else 7, steps=(1, 2, 5, 10), integer=True))
    axes.xaxis.set_major_formatter(FuncFormatter(_tick))
    return axes


def _tick(value: float, _place: int | None) -> str:
    """Formats a tick with enough digits to tell ticks apart in a run that branched late."""
    size, suffix = next((scale for scale in _SCALES if scale[0] <= abs(value) < 1000 * scale[0]), (1, ""))
    return f"{value / size:.6g}{suffix}"


def _svg(axes: Axes, by_id: Mapping[str, Line | Mark]) -> Element:
    text = io.StringIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(
        text, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    drawn = ElementTree.fromstring(text.getvalue().replace(_INK, "currentColor"))
    for element in list(drawn.iter()):
        # HTML knows SVG's names without their namespaces, and a group's id would recur in every chart.
        element.tag = element.tag.rpartition("}")[2]
        element.attrib = {name.rpartition("}")[2]: value for name, value in element.attrib.items()}
        if element.tag == "g" and (shown := by_id.get(element.attrib.pop("id", ""))) and shown.tooltip:
            element.insert(0, tag("title", shown.tooltip))
            element.set("class", shown.classes)
            if isinstance(shown, Mark) and shown.link:
                element.tag, element.attrib["href"] = "a", shown.link
    return tag("svg", *drawn, viewBox=drawn.attrib["viewBox"], role="img")
