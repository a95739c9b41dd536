"""The fixed sizes in which experts take their tokens, and how many further turns a load then needs. Imports no JAX."""

import math
from statistics import NormalDist
from typing import NamedTuple, Self

from longstride.trainer.config.model import ExpertsConfig
from longstride.trainer.model.memory import StepMemory

TILE_LOOP, EXCHANGE_LOOP = "expert_tiles", "expert_exchanges"
"""The scopes of the two loops whose length depends on the load."""
_TILES = 4
"""On a GPU an expert's mean load fills this many tiles, and taking a tile from each expert takes this many turns."""


class Tiles(NamedTuple):
    capacity: int
    """The choices that each expert takes in the first matmul."""
    rows: int
    at_a_time: int
    """The experts that get a tile in each further turn."""

    @classmethod
    def of(cls, config: ExpertsConfig, tokens: int, devices: int, on_cpu: bool) -> Self:
        """For a device that routes `tokens`, and shares the experts with `devices` along `mesh.expert`."""
        own = config.count // devices
        load = tokens * config.active / own
        most = tokens if devices == 1 else devices * min(tokens, exchange_size(config, tokens, devices))
        # Most of what a small matmul costs on a CPU is fixed, so there a tile is as large as the mean load.
        rows, at_a_time = (load, 1) if on_cpu else (load / _TILES, -(-own // _TILES))
        return cls(_rows(config.capacity * load, most), _rows(rows, most), at_a_time)


def exchange_size(config: ExpertsConfig, tokens: int, devices: int) -> int:
    """The choices that a device sends to each other one in a round."""
    choices = tokens * config.active
    return _rows(config.exchange_capacity * choices / devices, choices)


def expected_turns(config: ExpertsConfig | None, step: StepMemory, spread: float) -> dict[str, int]:
    """Of each loop on a GPU, if the experts' shares of the tokens have this standard deviation over their mean."""
    if config is None:
        return {}
    devices, tokens = step.sizes["expert"], int(step.tokens) // step.chunks
    own, choices = config.count // devices, tokens * config.active
    tiles = Tiles.of(config, tokens, devices, on_cpu=False)
    needed = [max(0, math.ceil((load - tiles.capacity) / tiles.rows)) for load in _loads(own, choices / own, spread)]
    busiest = max(_loads(devices, choices / devices, spread / math.sqrt(own)))
    return {
        TILE_LOOP: max(max(needed), math.ceil(sum(needed) / tiles.at_a_time)),
        EXCHANGE_LOOP: math.ceil(busiest / exchange_size(config, tokens, devices)) - 1,
    }


def _loads(count: int, mean: float, spread: float) -> list[float]:
    """Evenly spaced quantiles. Even equal shares get unequal loads, by chance."""
    normal = NormalDist(mean, math.sqrt(mean + (spread * mean) ** 2))
    return [normal.inv_cdf((n + 0.5) / count) for n in range(count)]


def _rows(wanted: float, most: int) -> int:
    """Matmuls are fastest with a multiple of eight."""
    return min(8 * math.ceil(min(wanted, most) / 8), most)
