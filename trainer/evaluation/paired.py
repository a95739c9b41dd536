"""Computes the paired difference between two models' losses, and its standard error. Imports no JAX."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from longstride.trainer.metrics.events import Record


class Documents(NamedTuple):
    """One model's summed loss, and the number of targets, for each document of a set."""

    nats: np.ndarray
    targets: np.ndarray


def paired_differences(ours: Mapping[str, Documents], theirs: Mapping[str, Documents]) -> Record:
    """Returns our loss minus theirs, overall and on each set."""
    gaps = {name: Documents(each.nats - theirs[name].nats, each.targets) for name, each in ours.items()}
    overall = Documents(*map(np.concatenate, zip(*gaps.values(), strict=True)))
    return _mean_and_error(overall) | {"sets": {name: _mean_and_error(gap) for name, gap in gaps.items()}}


def _mean_and_error(gap: Documents) -> Record:
    """A document's tokens are not independent, so the error is that of a ratio of two sums over documents."""
    count, targets = int(np.count_nonzero(gap.targets)), gap.targets.sum()
    mean = gap.nats.sum() / targets if count else math.nan
    spread = np.square(gap.nats - mean * gap.targets).sum()
    error = math.sqrt(spread * count / (count - 1)) / targets if count > 1 else math.nan
    return {"difference": float(mean), "standard_error": float(error), "documents": count}
