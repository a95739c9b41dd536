"""AdamW, the default optimizer, and the weight decay that all optimizers share."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh

from longstride.trainer.config import Config
from longstride.trainer.costs.weight_groups import Trained, trained_weights
from longstride.trainer.model.params import flatten, nest

LABELS = {"mu": "first moment", "nu": "second moment", "updates": "step"}
"""What `compare` calls the entries of the state. `updates` counts the steps that were not skipped."""


def adamw(config: Config, mesh: Mesh) -> optax.GradientTransformationExtraArgs:
    settings, weights = config.optimizer, trained_weights(config)
    adams = {each.eps: optax.scale_by_adam(settings.beta1, settings.beta2, each.eps) for each in weights.values()}

    def init(params: Any) -> dict[str, Any]:
        mu = optax.tree.zeros_like(params, settings.first_moment_dtype)
        return {"mu": mu, "nu": optax.tree.zeros_like(params), "updates": jnp.int32(0)}

    def update(gradients: Any, state: dict[str, Any], params: Any, *, lr: Array) -> tuple[Any, dict[str, Any]]:
        # Given a bfloat16 moment, Optax would round beta1 to bfloat16 too, and 0.9 would become 0.898.
        moments = optax.ScaleByAdamState(state["updates"], optax.tree.cast(state["mu"], jnp.float32), state["nu"])
        # Only `model.base` gives weights several epsilons. XLA drops the results that are not used.
        results = {eps: adam.update(gradients, moments) for eps, adam in adams.items()}
        by_eps = {eps: flatten(directions) for eps, (directions, _) in results.items()}
        directions = nest({path: by_eps[weights[path].eps][path] for path in flatten(gradients)})
        moments = next(iter(results.values()))[1]
        changes = descend(weights, directions, params, lr)
        mu = optax.tree.cast(moments.mu, settings.first_moment_dtype)
        return changes, {"mu": mu, "nu": moments.nu, "updates": moments.count}

    return optax.GradientTransformationExtraArgs(init, update)


def descend(weights: Mapping[str, Trained], directions: Any, params: Any, lr: Array) -> Any:
    """The updates for one step against `directions`, with decoupled weight decay."""

    def decayed(path: Any, direction: Array, weight: Array) -> Array:
        decay = weights[jax.tree_util.keystr(path, simple=True, separator="/")].decay
        return direction + decay * weight if decay else direction

    return optax.scale_by_learning_rate(lr).update(jax.tree.map_with_path(decayed, directions, params), ())[0]
