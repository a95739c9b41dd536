"""What an uneven load on the experts costs the busiest GPU. Imports no JAX."""

import math
from statistics import NormalDist
from typing import NamedTuple

from longstride.trainer.config.experts import ExpertsConfig
from longstride.trainer.costs.memory import StepMemory
from longstride.trainer.kernels.expert_tiles import GPU_TILE, exchange_size, tile_count


class ExpertWork(NamedTuple):
    """The experts' work for one chunk of rows in one layer."""

    rounds: int = 1
    """How many rounds of all-to-all it takes along `mesh.expert`."""
    rows: int = 0
    """The length of the buffers that a round's routed tokens are sorted into."""
    in_use: float = 1.0
    """The share of those rows that the grouped kernel multiplies."""


def expert_work(config: ExpertsConfig | None, step: StepMemory, spread: float) -> ExpertWork:
    """The busiest GPU's work. `spread` is the standard deviation of the experts' loads, as a share of their mean."""
    if config is None:
        return ExpertWork()
    devices, tokens = step.sizes["expert"], int(step.tokens) // step.chunks
    own, choices = config.count // devices, tokens * config.active
    # The busiest device is at the last of evenly spaced quantiles. Even equal shares get unequal loads, by chance.
    busiest = choices * (1 + NormalDist().inv_cdf(1 - 0.5 / devices) * math.sqrt(devices / choices + spread**2 / own))
    room = choices if devices == 1 else devices * exchange_size(config, tokens, devices)
    rounds, rows = math.ceil(busiest / room), GPU_TILE * tile_count(room, own, GPU_TILE)
    return ExpertWork(rounds, rows, (busiest / rounds + own * GPU_TILE / 2) / rows)
