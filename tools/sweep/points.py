"""Picks the best run at each size and length, and fits the best learning rate and batch size. Imports no JAX."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from longstride.tools.sweep.law import Runs
from longstride.tools.sweep.trials import SEEDS, Result, decides_loss

TUNED = {"lr": "optimizer.lr", "batch_size": "train.batch_size"}
"""The keys whose best values are forecast, by their names in a CSV file and in a forecast."""
_SAME_LENGTH = 1.02
"""Lengths within this ratio count as the same, since each batch size rounds a length up to a whole step."""


class Point(NamedTuple):
    parameters: float
    tokens: float
    loss: float
    """Infinite if the run diverged."""
    tuned: dict[str, float]
    others: Any = ()
    """The other settings that affect the run's loss, except for its seeds."""


def points_of_sweep(results: Iterable[Result]) -> list[Point]:
    def point(result: Result) -> Point:
        trial, apart = result.trial, (*SEEDS, *TUNED.values(), "train.length")
        settings = trial.settings | trial.percentages
        others = frozenset(item for item in settings.items() if decides_loss(item[0]) and item[0] not in apart)
        tuned = {name: trial.settings[key] for name, key in TUNED.items()}
        return Point(trial.parameters, trial.tokens, result.loss or math.inf, tuned, others)

    return [point(result) for result in results if result.state != "unfinished"]


def points_of_table(rows: Iterable[dict[str, float]]) -> list[Point]:
    return [Point(r["parameters"], r["tokens"], r["loss"], {n: r[n] for n in TUNED if n in r}) for r in rows]


def cells(points: Sequence[Point]) -> list[list[Point]]:
    """Groups the runs by size and length, best first. Runs that differ only in their seeds are averaged."""
    groups: list[list[Point]] = []
    for point in sorted(points, key=lambda point: point[:2]):
        first = groups[-1][0] if groups else None
        if (
            first
            and first.tuned
            and point.parameters == first.parameters
            and point.tokens < _SAME_LENGTH * first.tokens
        ):
            groups[-1].append(point)
        else:
            groups.append([point])

    def averaged(group: list[Point]) -> list[Point]:
        alike = defaultdict(list)
        for point in group:
            alike[(*point.tuned.values(), point.others)].append(point)
        means = (each[0]._replace(loss=fmean(point.loss for point in each)) for each in alike.values())
        return sorted(means, key=lambda point: point.loss)

    return [cell for cell in map(averaged, groups) if math.isfinite(cell[0].loss)]


def best_runs(points: Sequence[Point]) -> Runs:
    return Runs(*np.array([cell[0][:3] for cell in cells(points)], float).reshape(-1, 3).T)


def best_value(points: Sequence[Point], name: str, parameters: float, tokens: float) -> dict[str, Any] | None:
    """Extrapolates the best value of a key, by a power law through its minimum at each size and length.

    Returns None if the key was not swept. An exponent is None if the runs do not determine it.
    """
    tried = [(cell[0], along) for cell in cells(points) if len(along := _along(cell, name)) > 1]
    found = [(best, lowest) for best, along in tried if (lowest := _lowest(along)) is not None]
    if not tried:
        return None
    report = {"value": None, "minima": len(found), "at_an_edge": len(tried) - len(found)}
    if not found:
        return report
    places = np.log([(best.parameters / parameters, best.tokens / tokens) for best, _ in found])
    centred = places - places.mean(axis=0)
    axes = next(
        list(axes)
        for count in (2, 1, 0)
        for axes in itertools.combinations((1, 0), count)  # If the two grow together, the length gets the credit.
        if not axes or np.linalg.matrix_rank(centred[:, axes], tol=0.1) == count
    )
    at_target, *slopes = np.linalg.lstsq(np.c_[np.ones(len(found)), places[:, axes]], [x for _, x in found])[0]
    exponents = dict(zip(axes, map(float, slopes), strict=True))
    return report | {
        "value": math.exp(at_target),
        "exponents": {"parameters": exponents.get(0), "tokens": exponents.get(1)},
    }


def _along(cell: Sequence[Point], name: str) -> list[tuple[float, float]]:
    """Returns (log of the value, loss) for the runs that differ from the best one only in this key."""
    best = cell[0]
    alike = (p for p in cell if p.others == best.others and p.tuned | {name: 0} == best.tuned | {name: 0})
    return sorted((math.log(point.tuned[name]), point.loss) for point in alike if point.tuned.get(name))


def _lowest(curve: Sequence[tuple[float, float]]) -> float | None:
    """Finds the minimum by a parabola through the best point and its neighbours. Returns None at an edge."""
    place = min(range(len(curve)), key=lambda place: curve[place][1])
    if place in (0, len(curve) - 1):
        return None
    x, losses = np.array(curve[place - 1 : place + 2]).T
    if not np.isfinite(losses).all():
        return float(x[1])
    square, linear, _ = np.polyfit(x, losses, 2)
    return float(-linear / (2 * square))
