"""The Optax optimizer that a config chooses."""

from typing import Any

import optax
from jax import Array
from jax.sharding import Mesh

from longstride.trainer.config import Config
from longstride.trainer.config.optimizer import OPTIMIZERS
from longstride.trainer.costs.weight_groups import registered_optimizer, trained_weights
from longstride.trainer.optimizer.adamw import descend


def make_optimizer(config: Config, mesh: Mesh) -> optax.GradientTransformationExtraArgs:
    """The optimizer's `update` takes clipped gradients, and the learning rate as `lr`. It never sees a frozen weight.

    Its state is a dict of pytrees, and a checkpoint stores each entry under its key. An array in it is sharded like a
    weight if it has that weight's shape and its path ends with that weight's path. Any other array is replicated.
    """
    if config.optimizer.kind in OPTIMIZERS.built_in:
        return OPTIMIZERS.all()[config.optimizer.kind](config, mesh)
    at_rate, weights = registered_optimizer(config), trained_weights(config)

    def update(gradients: Any, state: dict[str, Any], params: Any, *, lr: Array) -> tuple[Any, dict[str, Any]]:
        changes, inner = at_rate(lr).update(gradients, state["optax"], params)
        decay = descend(weights, optax.tree.zeros_like(params), params, lr)
        return optax.tree.add(changes, decay), {"optax": inner}

    return optax.GradientTransformationExtraArgs(lambda params: {"optax": at_rate(0.0).init(params)}, update)
