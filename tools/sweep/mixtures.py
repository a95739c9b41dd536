"""Draws data mixtures for a sweep, fits validation losses to their weights, and proposes the best. Imports no JAX."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, stats

from longstride.data.base.errors import InputError
from longstride.tools.sweep.grid import Choice
from longstride.tools.sweep.trials import Stock, Trial
from longstride.trainer.config import Config

Array = NDArray[np.float64]
_DIGITS, _MOST_DRAWS = 10_000, 20_000
_SPARE_RUNS = 7
"""A fit needs this many more runs than sources: the law has four more constants, and one fold is held out."""
_FOLDS = 8
_LEAST_CORRELATION = 0.5


def draw_mixtures(config: Config, trial: Trial, count: int) -> list[Choice]:
    """Draws from Dirichlet distributions around the config's weights. A larger count gives the same ones first."""
    prior = {name: source.weight for name, source in config.data.sources.items() if source.weight}
    if len(prior) < 2 or any(phase.weights for phase in config.data.phases):
        raise InputError("--mixtures needs two or more sources with a weight above 0, and no phase that sets weights.")
    caps = largest_shares({name: trial.sources[name] for name in prior}, trial.tokens)
    middle = (np.array([*prior.values()]) / sum(prior.values()) + 1 / len(prior)) / 2  # Small sources get tried too.
    random = np.random.default_rng(config.run.seed if config.data.seed is None else config.data.seed)

    def drawn() -> tuple[str, ...]:
        shares = random.dirichlet(middle * len(prior) * random.uniform(0.5, 2)) + 1e-9
        scale = optimize.brentq(lambda by: np.minimum(math.exp(by) * shares, caps).sum() - 1, -1, 30)
        return tuple(f"{weight:g}" for weight in _rounded(np.minimum(math.exp(scale) * shares, caps)))

    keys, mixtures = [f"data.sources.{name}.weight" for name in prior], dict[tuple[str, ...], Choice]()
    for weights in (drawn() for _ in range(_MOST_DRAWS)):
        mixtures.setdefault(weights, Choice(f"mixture-{len(mixtures) + 1}", dict(zip(keys, weights, strict=True))))
        if len(mixtures) == count:
            return list(mixtures.values())
    raise InputError(f"The sources' max_epochs leave room for only {len(mixtures)} mixtures. Shorten the trials.")


def largest_shares(sources: Mapping[str, Stock], tokens: int) -> Array:
    """The largest share that `max_epochs` allows each source in this many tokens, less 1% for rounding to rows."""
    most = np.array([min(0.99 * (each.max_epochs or math.inf) * each.tokens / tokens, 1) for each in sources.values()])
    caps: Array = np.floor(most * _DIGITS) / _DIGITS  # So that rounding a weight cannot exceed its limit.
    if caps.sum() < 1:
        raise InputError(
            f"Within their max_epochs the sources have about {caps.sum() * tokens:,.0f} tokens, and {tokens:,} are "
            "wanted. Raise a limit, add a source or shorten the run."
        )
    return caps


@dataclass(frozen=True)
class MixtureLaw:
    """loss = floor + (base + sum of worth x share ^ returns) ^ -exponent. It is convex in the shares."""

    constants: Array

    @classmethod
    def fit(cls, shares: Array, losses: Array) -> "MixtureLaw":
        sources, floor = shares.shape[1], losses.min() / 2
        size = (losses.mean() - floor) ** -2
        found = optimize.least_squares(
            lambda constants: cls(constants)(shares) / losses - 1,
            np.r_[floor, 0.3 * size, 0.5, 0.7, np.full(sources, size / 2)],
            bounds=(np.r_[0, 1e-12, 0.01, 0.05, [0] * sources], np.r_[2 * floor, np.inf, 3, 1, [np.inf] * sources]),
            x_scale="jac",
            max_nfev=60,
        )
        return cls(found.x)

    def __call__(self, shares: Array) -> Any:
        floor, base, exponent, returns = self.constants[:4]
        return floor + (base + np.maximum(shares, 0) ** returns @ self.constants[4:]) ** -exponent


def propose_mixture(
    names: list[str], shares: Array, losses: Mapping[str, Array], importance: Mapping[str, float], caps: Array
) -> dict[str, Any]:
    """Finds the shares with the least mean loss over the sets, within the range that the runs have tried."""
    if (distinct := len(np.unique(shares.round(6), axis=0))) < len(names) + _SPARE_RUNS:
        raise InputError(
            f"A fit for {len(names)} sources needs at least {len(names) + _SPARE_RUNS} mixtures, and there are "
            f"{distinct}. See: longstride sweep --mixtures"
        )
    if np.linalg.matrix_rank(shares - shares.mean(axis=0), tol=1e-3) < len(names) - 1:
        raise InputError("Some sources' shares are fixed or move together in these runs, so they cannot be told apart.")
    importance = {name: weight / sum(importance.values()) for name, weight in importance.items()}
    laws = {name: MixtureLaw.fit(shares, losses[name]) for name in importance}
    held_out = {name: _cross_validated(shares, losses[name]) for name in importance}
    foreseen, seen = (sum(w * each[name] for name, w in importance.items()) for each in (held_out, losses))
    if not (correlation := _rank_correlation(foreseen, seen)) >= _LEAST_CORRELATION:
        raise InputError(
            f"The fit ranks runs that it has not seen with a correlation of only {correlation:.2f}, so the mixtures "
            "differ by little more than noise. Train longer, or draw more of them."
        )
    most = np.minimum(caps, shares.max(axis=0))
    least = np.minimum(shares.min(axis=0), most)
    if most.sum() < 1:
        raise InputError("No mixture within max_epochs is like those that were tried. Draw more of them.")
    found = optimize.minimize(
        lambda mixture: sum(weight * laws[name](mixture) for name, weight in importance.items()),
        least + (most - least) * (1 - least.sum()) / (most - least).sum(),
        method="SLSQP",
        bounds=optimize.Bounds(least, most),
        constraints=optimize.LinearConstraint(np.ones(len(names)), 1, 1),
        options={"ftol": 1e-10, "maxiter": 500},
    )
    sets = {
        name: {"loss": float(law(found.x)), "rank_correlation": _rank_correlation(held_out[name], losses[name])}
        for name, law in laws.items()
    }
    return {
        "weights": dict(zip(names, _rounded(found.x), strict=True)),
        "loss": float(found.fun),
        "best_tried": float(np.min(seen)),
        "rank_correlation": correlation,
        "sets": sets,
    }


def _cross_validated(shares: Array, losses: Array) -> Array:
    """Predicts each run's loss with a fit that has not seen that run."""
    folds, foreseen = np.arange(len(losses)) % _FOLDS, np.zeros(len(losses))
    for fold in range(_FOLDS):
        foreseen[folds == fold] = MixtureLaw.fit(shares[folds != fold], losses[folds != fold])(shares[folds == fold])
    return foreseen


def _rank_correlation(foreseen: Any, seen: Any) -> float:
    return float(stats.spearmanr(foreseen, seen).statistic) if np.ptp(foreseen) and np.ptp(seen) else 0.0


def _rounded(shares: Array) -> list[float]:
    return [max(round(float(share) * _DIGITS), 0) / _DIGITS for share in shares]
