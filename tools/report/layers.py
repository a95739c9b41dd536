"""The part of a report that shows each layer's norms."""

from collections import Counter
from collections.abc import Iterator
from xml.etree.ElementTree import Element

import matplotlib
from matplotlib.colors import to_hex

from longstride.tools.report.charts import Line, line_chart
from longstride.tools.report.curves import smooth_curve
from longstride.tools.report.history import History
from longstride.tools.report.markup import chart, chart_grid, legend
from longstride.trainer.config.loader import validate_stored
from longstride.trainer.config.model import ModelConfig
from longstride.trainer.metrics.events import or_else
from longstride.trainer.model.layer_kinds import layer_kinds

_OUTSIDE = {"embedding": "#d55e00", "head": "#cc79a7"}
_MOST_IN_LEGEND = 8


def layer_norms(run: History, axis: str) -> Iterator[Element]:
    """Draws each layer's gradient, weight and update norms. The colours go from blue to green with depth."""
    if not run.layer_norms:
        return
    names = list(dict.fromkeys(key.partition(".")[2] for key in run.layer_norms))
    depths: dict[str, int] = or_else(lambda: _depths(run), {})
    layers = sorted((name for name in names if "." in name), key=lambda name: depths.get(name, len(depths)))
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


def _depths(run: History) -> dict[str, int]:
    """Maps a layer's name in the metrics, which is its stack and its index there, to its depth in the model."""
    stored = run.config.get("model", {}) if isinstance(run.config, dict) else {}
    depths, seen = {}, Counter[str]()
    for depth, kind in enumerate(layer_kinds(validate_stored(ModelConfig, stored, str(run.folder)))):
        depths[f"{kind.stack}.{seen[kind.stack]}"] = depth
        seen[kind.stack] += 1
    return depths
