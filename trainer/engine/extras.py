"""Carries the parts' auxiliary losses and counts through the backward pass, and updates their state after a step.

The engine's loops pass only hidden states from layer to layer. So an auxiliary loss is attached to the layer's result,
and is differentiated along with it. A count becomes the gradient of the state that it will update, so it is summed over
microbatches and devices like any other gradient, at no further cost.
"""

from collections.abc import Mapping
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array

from longstride.trainer.config import Config
from longstride.trainer.costs.weight_groups import trained_weights
from longstride.trainer.kernels.kept import LARGEST_LOGITS
from longstride.trainer.metrics.expert_load import ExpertLoad
from longstride.trainer.model import router, slots
from longstride.trainer.model.context import Context, Extras
from longstride.trainer.model.params import Params, flatten, nest
from longstride.trainer.model.parts.moe import MixtureOfExperts


def extra_scales(loss_scale: Array | float, segment_ids: Array) -> Array:
    """The factor for a count, and the factor that makes an auxiliary loss a mean over the global batch's tokens."""
    return loss_scale / jnp.array([1, jnp.maximum((segment_ids > 0).sum(), 1)], jnp.float32)


def attach(x: Array, extras: Extras, weights: Mapping[str, Array], context: Context) -> Array:
    """Returns `x`. Differentiating it also differentiates the extras."""
    largest = {LARGEST_LOGITS: reduce(jnp.maximum, extras.largest_logits)} if extras.largest_logits else {}
    if context.extra_scales is None or not (extras.losses or extras.counts or largest):
        return x
    counted = sum((weights[path] * count).sum() for path, count in (extras.counts | largest).items())
    return _with_loss(x, context.extra_scales[0] * counted + context.extra_scales[1] * extras.loss)


def accumulate(so_far: dict[str, Array], more: dict[str, Array]) -> dict[str, Array]:
    """Sums two sets of a layer's gradients. QK-clip's probe is the exception: it takes their maximum."""
    return {
        path: (jnp.maximum if path == LARGEST_LOGITS else jnp.add)(so_far[path], more[path]) for path in sorted(more)
    }


def next_state(config: Config, params: Params, gradients: Params, moves: Array) -> tuple[Params, ExpertLoad | None]:
    """Returns the weights, with each part's untrained state updated if `moves` is true, and the experts' load, if
    any."""
    weights, sums, trained, loads = flatten(params), flatten(gradients), trained_weights(config), []
    stacked = [
        (f"{name}/", each.model, slot)
        for name, each in slots.stacks(config.model).items()
        for slot in slots.layer_slots(each.model)
    ]
    for prefix, model, slot in [*stacked, *(("", config.model, slot) for slot in slots.outer_slots(config.model))]:
        part, paths = slot.part(model), {name: prefix + path for name, path in slot.paths(model).items()}
        if not (names := [name for name, declared in part.weights().items() if not declared.trained]):
            continue
        state, counts = (
            {name: each[paths[name]].reshape(-1, *part.weights()[name].shape) for name in names}
            for each in (weights, sums)
        )
        frozen = [name for name, path in paths.items() if name not in names and path not in trained]
        for name, value in part.next_state(state, counts, frozen).items():
            weights[paths[name]] = jnp.where(moves, value, state[name]).reshape(weights[paths[name]].shape)
        if isinstance(part, MixtureOfExperts):
            loads.append(router.expert_load(slots.stacks(config.model)[prefix[:-1]].layers, counts))
    return nest(weights), jax.tree.map(lambda *stacks: jnp.concatenate(stacks), *loads) if loads else None


@jax.custom_vjp
def _with_loss(x: Array, loss: Array) -> Array:
    return x


_with_loss.defvjp(lambda x, loss: (x, None), lambda _, gradient: (gradient, jnp.float32(1)))
