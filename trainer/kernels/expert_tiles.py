"""The fixed sizes in which tokens go to their experts, and where the grouped kernel can run. Imports no JAX."""

import math
from collections.abc import Sequence

from longstride.trainer.config.experts import ExpertsConfig

EXCHANGE_LOOP = "expert_exchanges"
"""The scope of the one loop whose length depends on the load."""
GPU_TILE, GPU_WIDTH = 128, 64
"""The rows of a tile in the grouped kernel, and the number that its matrices' sides must be multiples of."""
GROUPED_CALLS = ("grouped_matmul", "grouped_outer")
"""The grouped kernel's names in a program: for a result or the tokens' gradient, and for a weight's gradient."""


def multiplications(name: str, operands: Sequence[Sequence[int]], result: Sequence[int]) -> int:
    """Counts those of one call, if every tile is in use. Its operands are the tiles' indices, and then its left and
    its right matrices."""
    matrices = [shape for shape in operands if len(shape) > 1]
    columns = result[-1] if name == GROUPED_CALLS[0] else matrices[-1][-1]
    return len(matrices) // 2 * math.prod(matrices[0]) * columns


def obstacle(dtype: str, dim: int, mlp_dim: int, generation: int | None) -> str | None:
    """Why the grouped kernel cannot run. `mlp_dim` is one device's slice of an expert."""
    if generation not in (9, 10):
        return "it needs a Hopper or Blackwell GPU"
    if dtype == "float32":
        return "it needs bfloat16 or float16"
    if any(size % GPU_WIDTH or size < GPU_TILE for size in (dim, mlp_dim)):
        return f"an expert's matrices are {dim} by {mlp_dim} on a device, and it needs multiples of 64 from 128 up"
    return None


def loop_tile(choices: int, experts: int) -> int:
    """The rows of a tile in a GPU's loop: three of them hold an eighth more than the mean load."""
    return min(8 * math.ceil(1.125 * choices / experts / 3 / 8), 2048)


def tile_count(choices: int, experts: int, tile: int) -> int:
    """Enough tiles for any routing, given that each expert has at least one tile and starts on a new one."""
    return choices // tile + experts


def exchange_size(config: ExpertsConfig, tokens: int, devices: int) -> int:
    """How many choices, or pairs of token and expert, a device takes from each device in one round."""
    most = tokens * min(config.active, config.count // devices)
    return min(8 * math.ceil(min(config.exchange_capacity * tokens * config.active / devices, most) / 8), most)
