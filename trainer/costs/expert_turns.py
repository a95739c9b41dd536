"""How many turns the experts' loops need under an uneven load. Imports no JAX."""

import math
from statistics import NormalDist

from longstride.trainer.config.model import ExpertsConfig
from longstride.trainer.costs.memory import StepMemory
from longstride.trainer.kernels.expert_tiles import EXCHANGE_LOOP, TILE_LOOP, Tiles, exchange_size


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
