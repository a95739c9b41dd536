"""Reports the load on each MoE layer's experts, and detects router collapse. Imports no JAX."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from longstride.trainer.config.experts import ExpertsConfig
from longstride.trainer.metrics.events import Record

IDLE = 0.1
"""An expert is idle if it gets less than this share of the mean load."""
BY_LAYER_EVERY = 10
PATIENCE = 100
"""In steps. A new router often overloads a few experts for a while, until load balancing takes hold."""


class ExpertLoad(NamedTuple):
    """Arrays, with one entry for each layer that has experts."""

    layer: Any
    most: Any
    """The busiest expert's tokens, as a multiple of the mean."""
    least: Any
    idle: Any
    """How many experts are idle."""
    overflow: Any
    """The share of the router's choices that did not fit in the first round along `mesh.expert`."""


def describe(load: ExpertLoad, step: int) -> Record:
    def by_layer(values: Any) -> Mapping[str, float]:
        return {str(layer): round(float(value), 3) for layer, value in sorted(zip(load.layer, values, strict=True))}

    whole = {"load_max": load.most.max(), "load_min": load.least.min(), "overflow": load.overflow.mean()}
    record: Record = {f"expert_{name}": float(value) for name, value in whole.items()}
    if step % BY_LAYER_EVERY == 0:
        record["expert_layers"] = {"load_max": by_layer(load.most), "idle": by_layer(load.idle)}
    return record


class CollapseWatch:
    """A router has collapsed when half of its experts beyond `active` have been idle for `PATIENCE` steps."""

    def __init__(self, config: ExpertsConfig) -> None:
        self._too_many = max(1, (config.count - config.active) / 2)
        self._steps: Any = 0

    def newly_collapsed(self, load: ExpertLoad) -> list[int]:
        """Call it for each step. A layer is named again only if it has recovered in between."""
        self._steps = (self._steps + 1) * (load.idle >= self._too_many)
        return sorted(load.layer[self._steps == PATIENCE].tolist())
