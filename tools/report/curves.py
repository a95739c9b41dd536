"""Downsamples a series of any length for a chart."""

from typing import NamedTuple

import numpy as np

MOST_POINTS = 400
_SMOOTH_POINTS = 80


class Curve(NamedTuple):
    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def reduce_curve(x: np.ndarray, y: np.ndarray, points: int = MOST_POINTS) -> Curve:
    """Keeps the mean and the extremes of each bucket of steps, so a one-step spike still shows. NaN leaves a gap."""
    if len(x) <= points:
        return Curve(x, y, y, y)
    starts = np.arange(0, len(x), -(-len(x) // points))
    return Curve(_means(x, starts), _means(y, starts), np.fmin.reduceat(y, starts), np.fmax.reduceat(y, starts))


def smooth_curve(x: np.ndarray, y: np.ndarray) -> Curve:
    """Downsamples further and drops the band of extremes, for a chart with many curves."""
    x, mean, _, _ = reduce_curve(x, y, _SMOOTH_POINTS)
    return Curve(x, mean, mean, mean)


def _means(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    counts = np.add.reduceat(np.isfinite(values), starts, dtype=np.int64)
    return np.asarray(np.add.reduceat(np.nan_to_num(values), starts) / np.where(counts, counts, np.nan))
