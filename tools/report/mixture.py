"""The part of a report that shows the data mixture: each source's share of the tokens, and its epochs."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

import numpy as np

from longstride.data.base.units import format_count
from longstride.data.sampling.recipe import Recipe
from longstride.tools.report.charts import Line, color, line_chart, share_chart
from longstride.tools.report.curves import reduce_curve
from longstride.tools.report.history import History
from longstride.tools.report.markup import chart, chart_grid, keyed, note, table

_MOST_STRETCHES = 100


def mixture(run: History, axis: str) -> Iterator[Element]:
    if (recipe := run.recipe) is None or run.step == 0:
        yield note("The run has no record of the data that it read.")
        return
    steps = _turning_points(recipe, run.step)
    x = np.array([step if axis == "step" else recipe.tokens_after(step) for step in steps], float)
    drawn = [recipe.drawn(step) for step in steps]
    tokens, epochs = np.array([list(point.values()) for point in drawn], float).T
    shares = np.diff(tokens) / np.diff(tokens.sum(axis=0))
    lines = [Line(reduce_curve(x, source), color(place)) for place, source in enumerate(epochs)]
    yield chart_grid(
        chart("Share of the tokens", share_chart(x, list(shares), axis)), chart("Epochs", line_chart(lines, axis))
    )
    yield table(
        ("Source", "Tokens available", "Tokens drawn", "Share", "Epochs"),
        (
            (
                keyed(name, color(place)),
                format_count(recipe.stocks[name].tokens),
                format_count(source.tokens),
                f"{source.tokens / recipe.tokens_after(run.step):.1%}",
                f"{source.epochs:.3g}",
            )
            for place, (name, source) in enumerate(drawn[-1].items())
        ),
    )


def _turning_points(recipe: Recipe, last_step: int) -> list[int]:
    """Step 0 and the last step of each phase, between which the shares are constant. Very many phases are thinned."""
    ends = [last for _, last in recipe.stretches(last_step)]
    return sorted({0, *ends[:: -(-len(ends) // _MOST_STRETCHES)], last_step})
