"""Chooses the validation documents. Each function takes one value for each document that is still in the corpus."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]


def hold_out_groups(keys: NDArray[np.uint64], fraction: float, seed: int) -> Mask:
    """Holds out random groups of equal keys until they come closest to the fraction: at least one, and never all."""
    groups, member_of, sizes = np.unique(_scrambled(keys, seed), return_inverse=True, return_counts=True)
    chosen = np.zeros(len(groups), bool)
    wanted = fraction * len(keys)
    for group, size in enumerate(sizes):
        if wanted <= 0.5:
            break
        if size < 2 * wanted:
            chosen[group], wanted = True, wanted - size
    if len(groups) and (chosen.all() or not chosen.any()):
        chosen[sizes.argmin()] = not chosen.all() and len(groups) > 1
    return chosen[member_of]


def hold_out_latest(times: NDArray[np.int64], fraction: float) -> Mask:
    """Holds out everything from the time that comes closest to the fraction, but never the earliest documents."""
    moments, counts = np.unique(times, return_counts=True)
    if len(moments) < 2:
        return np.zeros(len(times), bool)
    from_here_on = len(times) - np.cumsum(counts)[:-1]
    return np.asarray(times >= moments[1 + np.abs(from_here_on - fraction * len(times)).argmin()])


def crossing(clusters: NDArray[Any], held_out: Mask) -> Mask:
    """The held-out documents that have a copy left in training."""
    return held_out & np.isin(clusters, clusters[~held_out])


def _scrambled(keys: NDArray[np.uint64], seed: int) -> NDArray[np.uint64]:
    """A different one-to-one shuffle of 64-bit numbers for each seed."""
    mixed = keys + np.uint64(seed * 0x9E3779B97F4A7C15 % 2**64)
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(multiplier)
    return mixed
