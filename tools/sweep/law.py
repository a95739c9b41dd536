"""Fits a Chinchilla scaling law to runs, and gives prediction intervals from back-tests. Imports no JAX."""

import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, stats

from longstride.data.base.errors import InputError

Array = NDArray[np.float64]
CONFIDENCE = 0.9
_CONSTANTS = 5
_FEWEST_RUNS = 8
_HUBER_DELTA = 1e-3
_EXPONENTS = (0.02, 3.0)
_STARTS = (0.1, 0.2, 0.3, 0.45, 0.7, 1.0, 1.5)
_APART = 0.1
"""Sizes or lengths whose natural logarithms are closer than this count as the same."""
_BACK_TESTS = (1.5, 3, 10, 30, 100)
"""Each back-test leaves out the runs whose FLOPs are within this factor of the largest run's."""


class Runs(NamedTuple):
    parameters: Array
    tokens: Array
    losses: Array

    @property
    def flops(self) -> Array:
        return 6 * self.parameters * self.tokens

    def where(self, chosen: NDArray[np.bool_]) -> "Runs":
        return Runs(*(column[chosen] for column in self))


class Law(NamedTuple):
    """loss = E + A / parameters^alpha + B / tokens^beta (arXiv:2203.15556)."""

    E: float
    A: float
    B: float
    alpha: float
    beta: float

    def terms(self, parameters: Any, tokens: Any) -> tuple[Any, Any]:
        return self.A * np.power(parameters, -self.alpha), self.B * np.power(tokens, -self.beta)

    def loss(self, parameters: Any, tokens: Any) -> Any:
        return self.E + sum(self.terms(parameters, tokens))

    def best_split(self, product: Any) -> tuple[Any, Any]:
        """Returns the compute-optimal parameters and tokens, given the product of the two."""
        size = (self.alpha * self.A / (self.beta * self.B) * product**self.beta) ** (1 / (self.alpha + self.beta))
        return size, product / size

    def __str__(self) -> str:
        return f"{self.E:.4g} + {self.A:.4g} / N^{self.alpha:.3f} + {self.B:.4g} / D^{self.beta:.3f}"

    def slopes(self, parameters: Any, tokens: Any, middle: tuple[float, float] = (1, 1)) -> Any:
        """The Jacobian of the log loss: by E, by the logs of the two terms at `middle`, and by the exponents."""
        size, length = self.terms(parameters, tokens)
        by_exponents = -size * np.log(parameters / middle[0]), -length * np.log(tokens / middle[1])
        return (np.array([np.ones_like(size), size, length, *by_exponents]) / self.loss(parameters, tokens)).T


class BackTest(NamedTuple):
    """How well a fit that leaves out the largest runs predicts the very largest."""

    runs: int
    reach: float
    """The largest run's FLOPs, as a multiple of the FLOPs of the largest run in this fit."""
    error: float
    """The error as a share of the true loss. It is positive if the forecast was too high."""
    drift: float
    """The error that noise does not explain, for each factor of ten in FLOPs beyond the fitted runs."""


@dataclass(frozen=True)
class Fit:
    law: Law
    runs: Runs

    @classmethod
    def of(cls, runs: Runs) -> "Fit":
        """Fits the log loss with a Huber loss. It starts from the best linear fit over a grid of exponents."""
        middle = _middle(runs)
        sizes, lengths, logs = runs.parameters / middle[0], runs.tokens / middle[1], np.log(runs.losses)

        def start(alpha: float, beta: float) -> tuple[float, list[float]]:
            columns = np.c_[np.ones_like(sizes), sizes**-alpha, lengths**-beta] / runs.losses[:, None]
            (floor, *terms), error = optimize.nnls(columns, np.ones_like(sizes))
            return error, [floor, *np.log(np.maximum(terms, 1e-3 * runs.losses.min())), alpha, beta]

        def law(x: Array) -> Law:
            return Law(x[0], math.exp(x[1]), math.exp(x[2]), x[3], x[4])

        def solve(x: Any, **options: Any) -> Any:
            return optimize.least_squares(
                lambda x: np.log(law(x).loss(sizes, lengths)) - logs,
                x,
                lambda x: law(x).slopes(sizes, lengths),
                bounds=([0, -50, -50, *_EXPONENTS[:1] * 2], [np.inf, 50, 50, *_EXPONENTS[1:] * 2]),
                **options,
            )

        first = min(itertools.starmap(start, itertools.product(_STARTS, _STARTS)))[1]
        found = law(solve(solve(first).x, loss="huber", f_scale=_HUBER_DELTA, ftol=1e-9).x)
        unscaled = found._replace(A=found.A * middle[0] ** found.alpha, B=found.B * middle[1] ** found.beta)
        return cls(Law(*map(float, unscaled)), runs)

    def noise(self, parameters: Any, tokens: Any) -> Any:
        """Half the width of a run's interval in log loss, from the fit's standard error and the runs' scatter."""
        runs, law, middle = self.runs, self.law, _middle(self.runs)
        freedom = len(runs.losses) - _CONSTANTS
        variance = np.square(np.log(law.loss(runs.parameters, runs.tokens) / runs.losses)).sum() / freedom
        pull = law.slopes(parameters, tokens, middle) @ np.linalg.pinv(law.slopes(*runs[:2], middle), 1e-12)
        # So narrow a Huber loss acts like a median, whose variance is pi/2 times a mean's.
        spread = np.sqrt(variance * (1 + math.pi / 2 * np.square(pull).sum(axis=-1)))
        return stats.t.ppf((1 + CONFIDENCE) / 2, freedom) * spread


@dataclass(frozen=True)
class Forecaster:
    fit: Fit
    back_tests: list[BackTest]

    @classmethod
    def of(cls, runs: Runs) -> "Forecaster":
        if problem := _problem(runs, _FEWEST_RUNS):
            raise InputError(f"No law can be fitted: {problem}.")
        fit = Fit.of(runs)
        for name, term in zip(("parameters", "tokens"), fit.law.terms(*runs[:2]), strict=True):
            if np.ptp(term) < max(
                5 * np.median(np.abs(runs.losses - fit.law.loss(*runs[:2]))), 1e-3 * runs.losses.min()
            ):
                raise InputError(
                    f"No law can be fitted: the loss falls with more {name} by no more than its noise. Widen that "
                    "range, and see that each run has a well-tuned learning rate."
                )
        for name, exponent in (("size", fit.law.alpha), ("length", fit.law.beta)):
            if exponent > 0.99 * _EXPONENTS[1]:
                raise InputError(
                    f"No law can be fitted: the loss stops falling after the smallest {name}. Check the larger runs' "
                    f"learning rate, or use a wider range of {name}s."
                )
        smaller = {int(chosen.sum()): chosen for chosen in (runs.flops * by <= runs.flops.max() for by in _BACK_TESTS)}
        tests = [_back_test(runs, each) for each in smaller.values() if not _problem(runs.where(each), _CONSTANTS + 1)]
        if not tests:
            raise InputError(
                "The fit cannot be back-tested: without the largest runs, too few are left. Add smaller ones."
            )
        return cls(fit, tests)

    def interval(self, parameters: float, tokens: float) -> tuple[float, float]:
        """The interval covers the noise, plus the worst back-test's drift over the distance to this run."""
        runs = self.fit.runs
        beyond = [6 * parameters * tokens / runs.flops.max()]
        for value, column in ((parameters, runs.parameters), (tokens, runs.tokens)):
            beyond += [value / column.max(), column.min() / value]
        drift = max(test.drift for test in self.back_tests) * math.log10(max(*beyond, 1))
        loss, half = self.fit.law.loss(parameters, tokens), min(self.fit.noise(parameters, tokens) + drift, 10)
        return float(loss * math.exp(-half)), float(loss * math.exp(half))


def _back_test(runs: Runs, chosen: NDArray[np.bool_]) -> BackTest:
    fit, unseen = Fit.of(runs.where(chosen)), runs.where(~chosen)
    errors = np.log(fit.law.loss(*unseen[:2]) / unseen.losses)
    reach, largest = unseen.flops / fit.runs.flops.max(), unseen.flops.argmax()
    unexplained = np.sqrt(np.maximum(errors**2 - fit.noise(*unseen[:2]) ** 2, 0)) / np.maximum(np.log10(reach), 0.5)
    drift = float(np.quantile(unexplained, CONFIDENCE, method="higher"))
    return BackTest(int(chosen.sum()), float(reach[largest]), math.expm1(errors[largest]), drift)


def _problem(runs: Runs, fewest: int) -> str | None:
    if (count := len(set(zip(*runs[:2], strict=True)))) < fewest:
        return f"it needs runs at {fewest} pairs of size and length, and there are {count}"
    sizes, lengths = np.log(runs.parameters), np.log(runs.tokens)
    for name, logs in (("sizes", sizes), ("lengths", lengths)):
        if not ((logs > logs.min() + _APART) & (logs < logs.max() - _APART)).any():
            return f"it needs at least three {name}, each over a tenth larger than the one before"
    if np.ptp(lengths - np.polyval(np.polyfit(sizes, lengths, 1), sizes)) < 2 * _APART:
        return (
            "the runs' tokens follow from their parameters, so the two cannot be told apart. Give a size more lengths"
        )
    return None


def _middle(runs: Runs) -> tuple[float, float]:
    return stats.gmean(runs.parameters), stats.gmean(runs.tokens)
