"""The part of a report that shows each layer's norms."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

import matplotlib
from matplotlib.colors import to_hex

from longstride.tools.report.charts import Line, line_chart
from longstride.tools.report.curves import smooth_curve
from longstride.tools.report.history import History
from longstride.tools.report.markup import chart, chart_grid, legend

_OUTSIDE = {"embedding": "#d55e00", "head": "#cc79a7"}
_MOST_IN_LEGEND = 8


def layer_norms(run: History, axis: str) -> Iterator[Element]:
    """Layers go from blue to green with depth. In a hybrid model they do so one kind after another."""
    if not run.layer_norms:
        return
    names = list(dict.fromkeys(key.partition(".")[2] for key in run.layer_norms))
    layers = [name for name in names if "." in name]
    shades = matplotlib.colormaps["viridis"]
    colors = {name: to_hex(shades(0.2 + 0.65 * depth / len(layers))) for depth, name in enumerate(layers)}
    colors |= {name: _OUTSIDE.get(name, "#777777") for name in names if name not in layers}
    thinned = {*layers[:: len(layers) // _MOST_IN_LEGEND + 1], *layers[-1:]}
    yield legend((name, shade) for name, shade in colors.items() if name in thinned or name not in layers)
    charts = []
    for kind in ("gradient", "weight", "update"):
        found = {name: run.layer_norms[key] for name in colors if (key := f"{kind}.{name}") in run.layer_norms}
        curves = {name: smooth_curve(run.metrics[axis][at], norms) for name, (at, norms) in found.items()}
        lines = [Line(curve, colors[name], name) for name, curve in curves.items()]
        charts.append(chart(f"Norm of the {kind}", line_chart(lines, axis, log=True)))
    yield chart_grid(*charts)
