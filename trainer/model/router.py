"""The MoE router: it chooses each token's experts, and balances the load on them.

Balancing uses the load of the whole global batch, which is known only when a step is over. So each step stores its
load, and the next step's balancing loss and bias act on it. That makes them the same on any mesh and with any number of
microbatches, at no cost.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from longstride.trainer.config.experts import ExpertsConfig
from longstride.trainer.kernels.fp8 import Scaled
from longstride.trainer.kernels.kept import ROUTES
from longstride.trainer.kernels.precision import Precision
from longstride.trainer.metrics.expert_load import IDLE, ExpertLoad
from longstride.trainer.model.block import Block

Arrays = dict[str, Array]


class Routes(NamedTuple):
    chosen: Array
    """The experts' numbers, [tokens, active]. Padding gets the number after the last expert's, which means none."""
    gates: Array
    """The weight of each choice's result."""
    losses: Array
    """Each token's balancing loss and router z-loss."""


def route(block: Block, config: ExpertsConfig, x: Array) -> Routes:
    logits = _logits(block, x)
    if config.biases:
        logits += block.weight("router_bias")
    scores = jax.nn.softmax(logits) if config.score == "softmax" else jax.nn.sigmoid(logits)
    best = lax.top_k(_in_best_groups(config, lax.stop_gradient(scores + block.weight("bias"))), config.active)[1]
    chosen = block.keep(jnp.where(block.context.segment_ids.reshape(-1, 1) > 0, best, config.count), ROUTES)
    gates = (scores[:, None] * jax.nn.one_hot(chosen, config.count)).sum(axis=-1)
    losses = config.z_loss * jnp.square(jax.nn.logsumexp(logits, axis=-1))
    if config.balance == "loss":
        shares = scores if config.score == "softmax" else _normalized(scores)
        losses += config.balance_weight * (shares * block.weight("load")).sum(axis=-1)
    if config.has_constant_gate and config.straight_through:  # The gate is 1, but gets the gradient of the score's log.
        gates /= lax.stop_gradient(jnp.maximum(gates, 1e-15))
    elif config.normalize:
        gates = _normalized(gates)
    return Routes(chosen, gates if config.scale == 1 else gates * config.scale, losses)


def count_choices(block: Block, config: ExpertsConfig, routes: Routes, late: Array) -> None:
    """Counts each expert's tokens under `load`, and those of them that missed the first round under `bias`."""
    is_chosen = routes.chosen[..., None] == jnp.arange(config.count)
    block.count("load", is_chosen.sum(axis=(0, 1)))
    block.count("bias", (is_chosen & late[..., None]).sum(axis=(0, 1)))


def rebalance(config: ExpertsConfig, state: Arrays, counts: Arrays) -> Arrays:
    """The next `load` and `bias`, [layers, experts], from this step's counts."""
    mean, load = _load(counts["load"])
    step = config.bias_rate * jnp.sign(mean - counts["load"]) if config.balance == "bias" else 0
    return {"load": load, "bias": state["bias"] + step}


def expert_load(layers: Sequence[int], counts: Arrays) -> ExpertLoad:
    _, load = _load(counts["load"])
    late = counts["bias"].sum(axis=-1) / jnp.maximum(counts["load"].sum(axis=-1), 1)
    return ExpertLoad(jnp.array(layers), load.max(axis=-1), load.min(axis=-1), (load < IDLE).sum(axis=-1), late)


def _logits(block: Block, x: Array) -> Array:
    """The router's logits, in float32. A GPU multiplies bfloat16 far faster, so there the weight is split into three
    bfloat16 terms that add up to it exactly. Its gradient is then computed in bfloat16, like any other weight's."""
    precision, router, exact = block.spec.precision, block.weight("router"), block.operands["router"]
    assert not isinstance(exact, Scaled)
    if precision.activations != "bfloat16":
        wide = x.astype(jnp.float32)
        return Precision("float32", precision.on_cpu).linear(wide, router, (lax.stop_gradient(wide), exact))
    terms: list[Array] = []
    for _ in range(3):
        terms.append(lax.reduce_precision(lax.stop_gradient(exact) - sum(terms), exponent_bits=8, mantissa_bits=7))
    parts = precision.einsum("ti,io->to", precision.cast(x), jnp.concatenate(terms, axis=1))
    return _with_gradient_of(
        sum(jnp.split(parts, 3, axis=1)), precision.linear(x, router, (precision.cast(x), precision.cast(exact)))
    )


@jax.custom_jvp
def _with_gradient_of(value: Array, rough: Array) -> Array:
    return value


_with_gradient_of.defjvp(lambda given, tangents: (given[0], tangents[1].astype(given[0].dtype)))


def _in_best_groups(config: ExpertsConfig, scores: Array) -> Array:
    """The [tokens, experts] scores, with minus infinity for the experts outside each token's `active_groups`."""
    if config.active_groups == config.groups:
        return scores
    grouped = scores.reshape(len(scores), config.groups, -1)
    best = lax.top_k(lax.top_k(grouped, 2)[0].sum(axis=-1), config.active_groups)[1]
    is_open = (best[..., None] == jnp.arange(config.groups)).any(axis=1)
    return jnp.where(is_open[..., None], grouped, -jnp.inf).reshape(scores.shape)


def _load(counts: Array) -> tuple[Array, Array]:
    """Each layer's mean count, and each expert's as a multiple of that."""
    mean = counts.sum(axis=-1, keepdims=True) / counts.shape[-1]
    return mean, jnp.where(mean > 0, counts / mean, 1)


def _normalized(scores: Array) -> Array:
    """Padding's scores add up to 0. The gradient divides by the square of this floor, which must not underflow."""
    return scores / jnp.maximum(scores.sum(axis=-1, keepdims=True), 1e-15)
