"""How a report tells its runs apart: by colour, then by dashes, and by fading the others when one is pointed at."""

from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

from longstride.tools.report.charts import COLORS, Line, color
from longstride.tools.report.curves import Curve
from longstride.tools.report.history import History
from longstride.tools.report.markup import tag

FEW = 4
"""With more runs than this, curves are smoothed further and each run's own charts are folded away."""
_DASHES = ("solid", "dashed", "dotted")


def run_line(place: int, run: History, curve: Curve) -> Line:
    return Line(curve, color(place), run.name, _dash(place), f"run run-{place}")


def run_key(place: int, run: History) -> Element:
    sample = tag("i", style=f"border-top:3px {_dash(place)} {color(place)}")
    return tag("span", sample, run.name, class_=f"key run run-{place}", tabindex="0")


def run_legend(runs: Sequence[History]) -> Iterator[Element]:
    if len(runs) > 1:
        yield tag("p", *(run_key(place, run) for place, run in enumerate(runs)), class_="legend")


def fading_rules(count: int) -> str:
    """Returns CSS that fades the other runs. A click focuses a run's name, so the choice lasts while scrolling."""
    chosen = (f"body:has(.run-{place}:is(:hover, :focus)) .run:not(.run-{place}, :hover)" for place in range(count))
    return f"{', '.join(chosen)} {{ opacity: var(--faded); }}"


def _dash(place: int) -> str:
    return _DASHES[place // len(COLORS)]
