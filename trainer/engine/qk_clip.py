"""QK-clip, from Kimi K2: after the update, a head whose largest logit passed the limit has its weights scaled down.

The largest logits leave the layers as counts do (see extras.py), as the gradient of a probe: a dummy weight that each
stack gets for the step. So nothing is stored, and a run can turn QK-clip on at any step.
"""

import jax.numpy as jnp
from jax import Array

from longstride.trainer.config import Config
from longstride.trainer.costs.weight_groups import trained_weights
from longstride.trainer.kernels.kept import LARGEST_LOGITS
from longstride.trainer.model import slots
from longstride.trainer.model.params import Params, flatten, nest


def probes(config: Config) -> dict[str, Array]:
    """Each stack's probe, as [layers, heads] zeros, by path."""
    stacks = slots.stacks(config.model) if config.optimizer.qk_clip else {}
    return {f"{name}/{LARGEST_LOGITS}": jnp.zeros((len(s.layers), s.model.heads)) for name, s in stacks.items()}


def clip(config: Config, params: Params, gradients: Params, moves: Array) -> tuple[Params, Array | None]:
    """Returns the weights, clipped if `moves` is true, and the largest logit. A part with a frozen q or k is
    skipped."""
    if (limit := config.optimizer.qk_clip) is None:
        return params, None
    weights, trained, stacks = flatten(params), trained_weights(config), slots.stacks(config.model)
    for name, (model, _) in stacks.items():
        factors = jnp.where(moves, limit / jnp.maximum(gradients[name][LARGEST_LOGITS], limit), 1)
        for slot in slots.layer_slots(model):
            paths = slot.paths(model)
            shares = {f"{name}/{paths[weight]}": share for weight, share in slot.part(model).logit_shares().items()}
            for path, share in shares.items() if shares.keys() <= trained.keys() else ():
                by_column = factors[..., None] ** jnp.array(share)
                weights[path] *= by_column.reshape(len(factors), *[1] * (weights[path].ndim - 2), -1)
    return nest(weights), jnp.stack([gradients[name][LARGEST_LOGITS].max() for name in stacks]).max()
