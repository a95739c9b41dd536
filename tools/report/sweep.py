"""The report of a sweep: the loss against each swept key, and against FLOPs with the fitted law."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from longstride.data.base.errors import InputError
from longstride.data.base.units import format_count
from longstride.tools.report.charts import COLORS, Line, Mark, color, line_chart
from longstride.tools.report.curves import Curve
from longstride.tools.report.markup import chart, chart_grid, legend, note, table, tag
from longstride.tools.report.page import page
from longstride.tools.sweep.forecast import flops_per_parameter_and_token
from longstride.tools.sweep.law import Forecaster
from longstride.tools.sweep.points import best_runs, points_of_sweep
from longstride.tools.sweep.trials import COLUMNS, Result, best_of, not_comparable

_BEYOND = 10
"""How far the fit is drawn, as a multiple of the largest trial's FLOPs."""
_GREY = "#777777"


def render_sweep(folder: Path, results: Sequence[Result]) -> bytes:
    best, reasons = best_of(results), not_comparable(results)
    counts = (
        f"{n} {state}" for state in ("done", "diverged", "unfinished") if (n := [r.state for r in results].count(state))
    )
    winner = (
        f" The best is {best.trial.name}, with a validation loss of {best.loss:.4f}." if best and not reasons else ""
    )
    overview = [note(f"Trials: {', '.join(counts)}.{winner}")]
    overview += [note(f"Not comparable: {reason}.", warning=True) for reason in reasons]
    ended = [result for result in results if result.state != "unfinished"]
    sections = {
        "Loss against each key": [chart_grid(*_key_charts(ended))] if best else [note("No trial is done yet.")],
        "Loss against FLOPs": _flops_chart(ended, can_fit=not reasons) if best else [],
        "Trials": [table(COLUMNS, (result.cells() for result in results))],
    }
    return page(folder.absolute().name, overview, sections)


def _key_charts(results: Sequence[Result]) -> Iterator[Element]:
    """A line joins trials that differ in that key alone. Keys that move together, as in variants, share one chart."""
    together: dict[Any, list[str]] = defaultdict(list)
    for key in dict.fromkeys(key for result in results for key in result.trial.overrides):
        values = [_value(result, key) for result in results]
        if len(set(values)) > 1:
            together[key if key.endswith(".weight") else tuple(map(values.index, values))].append(key)
    charted = [next((key for key in keys if key == "model.dim"), keys[0]) for keys in together.values()]
    for key, keys in zip(charted, together.values(), strict=True):
        values = list(dict.fromkeys(_value(result, key) for result in results))
        is_number = all(type(value) in (int, float) for value in values)
        place = {value: value if is_number else number for number, value in enumerate(values, 1)}
        groups: dict[str, list[Result]] = defaultdict(list)
        for result in results:
            rest = (f"{k.rpartition('.')[2]} {result.trial.overrides.get(k, 'unset')}" for k in charted if k != key)
            groups[", ".join(rest)].append(result)
        lines, marks, worst = [], [], max(result.loss or 0 for result in results)
        is_scattered = len(groups) == len(results)
        for number, (name, group) in enumerate(groups.items()):
            ink = color(0 if is_scattered else number)
            points = sorted((place[_value(result, key)], result.loss or math.nan) for result in group)
            lines.append(Line(_curve(*np.array(points).T), ink, name))
            marks += [_mark(result, place[_value(result, key)], ink, worst) for result in group]
        least, most = min(place.values()), max(place.values())
        drawing = line_chart(
            lines,
            "tokens" * (key == "train.length"),
            marks=marks,
            log_x=is_number and 0 < 3 * least < most,
            ticks=[*place.values()],
        )
        figure = chart(key, drawing)
        if others := [other for other in keys if other != key]:
            figure.append(note(f"Along with {', '.join(others)}"))
        if not is_number:
            figure.append(note("; ".join(f"{number}: {value}" for value, number in place.items())))
        if 1 < len(groups) <= len(COLORS) and not is_scattered:
            figure.append(legend((name, color(number)) for number, name in enumerate(groups)))
        yield figure


def _flops_chart(results: Sequence[Result], can_fit: bool) -> Iterator[Element]:
    sizes = sorted({result.trial.parameters for result in results})
    inks, worst = {size: color(n) for n, size in enumerate(sizes)}, max(result.loss or 0 for result in results)
    marks = [_mark(result, result.trial.flops, inks[result.trial.parameters], worst) for result in results]
    lines: list[Line] = []
    notes: list[Element] = []
    try:
        if can_fit:
            notes += _fitted(results, inks, lines)
    except InputError as error:
        notes.append(note(str(error)))
    drawing = line_chart(lines, "FLOP", marks=marks, wide=True, log_x=True)
    yield legend((f"{format_count(size)} parameters", ink) for size, ink in inks.items())
    yield chart_grid(chart("Validation loss", drawing, wide=True))
    yield from notes


def _fitted(results: Sequence[Result], inks: dict[int, str], lines: list[Line]) -> list[Element]:
    """Appends the fitted scaling law to `lines`, and returns its caption and its table of back-tests."""
    forecaster = Forecaster.of(best_runs(points_of_sweep(results)))
    law, trials = forecaster.fit.law, [result.trial for result in results]
    for size, ink in inks.items():
        own = [trial for trial in trials if trial.parameters == size]
        tokens = np.geomspace(min(t.tokens for t in own) / 1.2, max(t.tokens for t in own) * 1.2, 80)
        lines.append(Line(_curve(tokens * own[0].flops / own[0].tokens, law.loss(size, tokens)), ink))
    flops = np.geomspace(np.median([t.flops for t in trials]), _BEYOND * max(t.flops for t in trials), 80)
    best = law.best_split(flops / flops_per_parameter_and_token(results))
    low, high = np.array([forecaster.interval(*each) for each in zip(*best, strict=True)]).T
    lines.append(Line(Curve(flops, law.loss(*best), low, high), _GREY, "The best size for each budget", "dashed"))
    tests = [(f"{test.runs}", f"{test.reach:.1f}", f"{test.error:+.2%}") for test in forecaster.back_tests]
    return [
        note(f"The lines are the fit, {law}. The dashed one is the best size for each budget, with its 90% interval."),
        tag("h3", "Back-tests"),
        table(("Smallest runs fitted", "Times beyond them", "Error on the largest run"), tests, text_columns=0),
    ]


def _value(result: Result, key: str) -> Any:
    """Returns the trial's value for a key, as a number if it is one. A length is given in tokens."""
    trial = result.trial
    value = trial.percentages.get(key) or trial.settings.get(key, trial.overrides.get(key))
    return trial.tokens if key == "train.length" else value


def _curve(x: np.ndarray, y: np.ndarray) -> Curve:
    return Curve(x, y, y, y)


def _mark(result: Result, x: float, ink: str, worst: float) -> Mark:
    """A trial that diverged is drawn as a cross, at the height of the worst finite loss."""
    return Mark(x, result.loss or worst, ink, "." if result.loss else "x", f"{result.trial.name}: {result.cells()[-1]}")
