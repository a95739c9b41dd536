"""The fixed sizes in which experts take their tokens. Imports no JAX."""

import math
from typing import NamedTuple, Self

from longstride.trainer.config.model import ExpertsConfig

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


def _rows(wanted: float, most: int) -> int:
    """Matmuls are fastest with a multiple of eight."""
    return min(8 * math.ceil(min(wanted, most) / 8), most)
