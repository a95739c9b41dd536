"""Forecasts a larger run's loss or best data mixture from a sweep or a CSV file of runs. Imports no JAX."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from longstride.data.base.errors import InputError
from longstride.tools.sweep.law import CONFIDENCE, Forecaster
from longstride.tools.sweep.mixtures import largest_shares, propose_mixture
from longstride.tools.sweep.points import TUNED, best_runs, best_value, points_of_sweep, points_of_table
from longstride.tools.sweep.table import read_table
from longstride.tools.sweep.trials import SEEDS, Result, Stock, best_of, decides_loss, not_comparable, read_sweep
from longstride.trainer.metrics.events import Record

log = logging.getLogger(__name__)
Sources = Mapping[str, Stock]


def forecast_loss(
    source: Path, parameters: int | None, tokens: int | None, flops: float | None, sources: Sources | None = None
) -> Record:
    """Forecasts a run of this size and length. Without them, the target is the compute-optimal run for `flops`."""
    results = _ended(source) if source.is_dir() else []
    table = [] if source.is_dir() else read_table(source, ("parameters", "tokens", "loss"))
    points = points_of_sweep(results) + points_of_table(table)
    forecaster = Forecaster.of(runs := best_runs(points))
    law, cost = forecaster.fit.law, flops_per_parameter_and_token(results)
    budget = flops or cost * (parameters or 0) * (tokens or 0)
    best_size, best_length = map(float, law.best_split(budget / cost))
    size, length = parameters or best_size, tokens or best_length
    best, misses = best_of(results), law.loss(*runs[:2]) / runs.losses - 1
    return {
        "parameters": round(size),
        "tokens": round(length),
        "loss": float(law.loss(size, length)),
        "interval": forecaster.interval(size, length),
        "confidence": CONFIDENCE,
        "reach": float(6 * size * length / runs.flops.max()),
        "law": law._asdict(),
        "fit": {
            "runs": len(runs.losses),
            "diverged": sum(math.isinf(point.loss) for point in points),
            "rms_error": float(np.sqrt(np.square(misses).mean())),
        },
        "back_tests": [test._asdict() for test in forecaster.back_tests],
        "best_size": {
            "flops": budget,
            "parameters": round(best_size),
            "tokens": round(best_length),
            "loss": float(law.loss(best_size, best_length)),
        },
        **{f"best_{name}": best_value(points, name, size, length) for name in TUNED},
        "sources": _epochs(sources or (best.trial.sources if best else {}), length),
        "validation": best.evaluation["sets"] if best else None,
    }


def flops_per_parameter_and_token(results: Sequence[Result]) -> float:
    """Takes the figure from the largest trial, as attention, the embedding and inactive experts move it from 6."""
    largest = max((result.trial for result in results), key=lambda trial: trial.parameters, default=None)
    return largest.flops / (largest.parameters * largest.tokens) if largest else 6


def forecast_mixture(source: Path, tokens: int | None, sets: Sequence[str], sources: Sources | None = None) -> Record:
    """Proposes a data mixture. Each of `sets` is NAME or NAME=WEIGHT, and by default all sets count equally."""
    if source.is_dir():
        results = _alike_but_for_the_mixture([result for result in _ended(source) if result.loss is not None], source)
        sources = sources or results[0].trial.sources
        rows = [
            {f"weight.{name}": stock.share for name, stock in result.trial.sources.items()}
            | {f"loss.{name}": each.get("loss") or math.inf for name, each in result.evaluation["sets"].items()}
            for result in results
        ]
    else:
        rows = read_table(source, ("weight.", "loss."))
    rows = [row for row in rows if math.inf not in row.values()]
    weights, losses = (
        {
            key.removeprefix(kind): np.array([row[key] for row in rows])
            for key in (rows or [{}])[0]
            if key.startswith(kind)
        }
        for kind in ("weight.", "loss.")
    )
    names = [name for name, column in weights.items() if column.any()]
    shares = np.array([weights[name] for name in names]).T
    if len(names) < 2 or not shares.any(axis=1).all():
        raise InputError(f"{source} needs runs that mix two or more sources, each with a weight above 0 for one.")
    caps = np.ones(len(names))
    if sources:
        if missing := [name for name in names if name not in sources]:
            raise InputError(f"The runs mix a source {missing[0][:80]}, which the target does not have.")
        if tokens is None:
            raise InputError("A mixture must keep within max_epochs at the target's length. Give --tokens or --for.")
        caps = largest_shares({name: sources[name] for name in names}, tokens)
    found = propose_mixture(names, shares / shares.sum(axis=1, keepdims=True), losses, _importance(sets, losses), caps)
    mixed = {n: sources[n].model_copy(update={"share": w}) for n, w in found["weights"].items()} if sources else {}
    overrides = [f"data.sources.{name}.weight={weight:g}" for name, weight in found["weights"].items()]
    return {"mixture": found | {"runs": len(rows), "overrides": overrides}, "sources": _epochs(mixed, tokens or 0)}


def _ended(folder: Path) -> list[Result]:
    results = read_sweep(folder)
    ended = [result for result in results if result.state != "unfinished"]
    if len(ended) < len(results):
        log.warning(f"{len(results) - len(ended)} of the {len(results)} trials are unfinished, and are left out.")
    if reasons := not_comparable(ended):
        raise InputError(f"The trials' losses cannot be compared, so nothing is fitted to them. {reasons[0]}.")
    return ended


def _alike_but_for_the_mixture(results: list[Result], folder: Path) -> list[Result]:
    if not results:
        raise InputError(f"No trial in {folder} is done.")
    for key in sorted({key for result in results for key in result.trial.settings} - {*SEEDS}):
        is_free = not decides_loss(key) or (key.startswith("data.sources.") and key.endswith(".weight"))
        if not is_free and len({result.trial.settings.get(key) for result in results}) > 1:
            raise InputError(f"The trials differ in {key} too, whose effect would be mistaken for the data mixture's.")
    return results


def _importance(sets: Sequence[str], known: Mapping[str, object]) -> dict[str, float]:
    importance = {}
    for given in sets or known:
        name, _, weight = (given, "", "") if given in known else given.rpartition("=")
        if name not in known or not re.fullmatch(r"(?=.*[1-9])\d{0,9}\.?\d{0,9}|", weight):
            raise InputError(f"--set {given[:80]}: write NAME or NAME=WEIGHT, with one of {', '.join(known)}.")
        importance[name] = float(weight or 1)
    return importance


def _epochs(sources: Sources, tokens: float) -> Record:
    return {name: each.model_dump() | {"epochs": each.share * tokens / each.tokens} for name, each in sources.items()}
