"""Chooses each token's experts, and keeps the load on them even.

Balancing goes by the load of the whole global batch, which is known only when a step is over. So each step stores its
load, and the next step's balancing loss and bias act on it. That makes them the same on any mesh and with any number of
microbatches, at no cost.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from longstride.trainer.config.model import ExpertsConfig
from longstride.trainer.model.block import Block
from longstride.trainer.model.precision import Precision
from longstride.trainer.model.size import ROUTES

Arrays = dict[str, Array]


class Routes(NamedTuple):
    chosen: Array
    """[tokens, active]. Padding chooses the number of experts, which is none of them."""
    gates: Array
    """The weight of each choice's result."""
    losses: Array
    """For each token."""


class ExpertLoad(NamedTuple):
    """Of a step, over all its layers."""

    load_max: Array
    """The busiest expert's tokens, as a multiple of the mean."""
    load_min: Array
    overflow: Array
    """The share of choices that missed the first exchange along `mesh.expert`."""


def route(block: Block, config: ExpertsConfig, x: Array) -> Routes:
    wide, router = x.astype(jnp.float32), block.weight("router")
    operands = lax.stop_gradient(wide), block.operands["router"]
    logits = Precision("float32", block.spec.precision.on_cpu).linear(wide, router, operands)
    scores = jax.nn.softmax(logits) if config.score == "softmax" else jax.nn.sigmoid(logits)
    best = lax.top_k(lax.stop_gradient(scores + block.weight("bias")), config.active)[1]
    chosen = block.keep(jnp.where(block.context.segment_ids.reshape(-1, 1) > 0, best, config.count), ROUTES)
    gates = (scores[:, None] * jax.nn.one_hot(chosen, config.count)).sum(axis=-1)
    losses = config.z_loss * jnp.square(jax.nn.logsumexp(logits, axis=-1))
    if config.balance == "loss":
        shares = scores if config.score == "softmax" else _normalized(scores)
        losses += config.balance_weight * (shares * lax.stop_gradient(block.weight("load"))).sum(axis=-1)
    if config.has_constant_gate and config.straight_through:  # The gate is 1, but gets the gradient of the score's log.
        return Routes(chosen, gates / lax.stop_gradient(jnp.maximum(gates, 1e-15)), losses)
    return Routes(chosen, _normalized(gates) if config.normalize else gates, losses)


def with_counts(block: Block, config: ExpertsConfig, x: Array, routes: Routes, late: Array) -> Array:
    """Adds the router's losses to the step's. The tokens that each expert got become the gradient of `load`, and those
    that came late that of `bias`. So they are summed over microbatches and devices as any gradient is."""
    is_chosen = routes.chosen[..., None] == jnp.arange(config.count)
    counts = {"load": is_chosen.sum(axis=(0, 1)), "bias": (is_chosen & late[..., None]).sum(axis=(0, 1))}
    return block.add_loss(x, routes.losses, sum(block.weight(name) @ count for name, count in counts.items()))


def balanced(config: ExpertsConfig, params: Any, gradients: Any, moves: Array) -> tuple[Any, Any, ExpertLoad]:
    """The weights with their next balancing state, if the step `moves` them, and the gradients without its counts."""

    def with_state(tree: Any, state: Arrays) -> Any:
        return tree | {"layers": tree["layers"] | {"mlp": tree["layers"]["mlp"] | state}}

    weights = params["layers"]["mlp"]
    state, load = rebalance(config, weights, gradients["layers"]["mlp"])
    state = {name: jnp.where(moves, value, weights[name]) for name, value in state.items()}
    return with_state(params, state), with_state(gradients, jax.tree.map(jnp.zeros_like, state)), load


def rebalance(config: ExpertsConfig, weights: Arrays, gradients: Arrays) -> tuple[Arrays, ExpertLoad]:
    """The next `load` and `bias`, [layers, experts], from this step's counts."""
    counts = gradients["load"]
    mean = counts.sum(axis=-1, keepdims=True) / config.count
    load = jnp.where(mean > 0, counts / mean, 1)
    bias = weights["bias"] + (config.bias_rate * jnp.sign(mean - counts) if config.balance == "bias" else 0)
    overflow = gradients["bias"].sum() / jnp.maximum(counts.sum(), 1)
    return {"load": load, "bias": bias}, ExpertLoad(load.max(), load.min(), overflow)


def _normalized(scores: Array) -> Array:
    """Padding's scores add up to 0. The gradient divides by the square of this floor, which must not underflow."""
    return scores / jnp.maximum(scores.sum(axis=-1, keepdims=True), 1e-15)
