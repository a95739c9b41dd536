"""Muon: Nesterov momentum, orthogonalized, for the hidden matrices, and AdamW for all other weights."""

import itertools
import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.sharding import Mesh

from longstride.trainer.config import Config
from longstride.trainer.costs.weight_groups import muon_groups, trained_weights
from longstride.trainer.model.compute_spec import compute_spec
from longstride.trainer.model.params import flatten, nest
from longstride.trainer.model.transfer import growth
from longstride.trainer.optimizer.adamw import adamw, descend

_QUINTIC = (3.4445, -4.7750, 2.0315)
"""Keller Jordan's coefficients. Five steps bring singular values to between about 0.7 and 1.2."""
_ADAMW_RMS = 0.2
"""The RMS of a usual AdamW update. Muon's is scaled to it, so one learning rate serves both (arXiv:2502.16982)."""


def muon(config: Config, mesh: Mesh) -> optax.GradientTransformationExtraArgs:
    """Muon's momentum is stored with AdamW's first moments, and Muon's weights have no second moment."""
    settings, weights, fallback = config.optimizer, trained_weights(config), adamw(config, mesh)

    def split(tree: Any) -> tuple[Any, Any]:
        """Muon's weights, and AdamW's."""
        leaves = flatten(tree).items()
        own, others = ({p: x for p, x in leaves if weights[p].by_muon == side} for side in (True, False))
        return nest(own), nest(others)

    def init(params: Any) -> Any:
        return fallback.init(params) | {"nu": optax.tree.zeros_like(split(params)[1])}

    def update(gradients: Any, state: dict[str, Any], params: Any, *, lr: Array) -> tuple[Any, dict[str, Any]]:
        own, others = zip(*map(split, (gradients, state["mu"], params)), strict=True)
        adamw_changes, state = fallback.update(others[0], state | {"mu": others[1]}, others[2], lr=lr)
        gradients, momentum, params = own
        momentum = optax.tree.update_moment(gradients, optax.tree.cast(momentum, "float32"), settings.muon.momentum, 1)
        ahead = flatten(optax.tree.update_moment(gradients, momentum, settings.muon.momentum, 1))
        directions: dict[str, Array] = {}
        for group in muon_groups(weights):
            directions |= _directions(config, mesh, group, {path: ahead[path] for path in group})
        changes = descend(weights, nest(directions), params, lr)
        mu = flatten(state["mu"]) | flatten(optax.tree.cast(momentum, settings.first_moment_dtype))
        return nest(flatten(adamw_changes) | flatten(changes)), state | {"mu": nest(mu)}

    return optax.GradientTransformationExtraArgs(init, update)


def _directions(
    config: Config, mesh: Mesh, group: dict[str, dict[str, int]], arrays: dict[str, Array]
) -> dict[str, Array]:
    """Orthogonalizes a group's matrices as one stack, each with its shorter side first."""
    sharding, first = compute_spec(config.model, mesh).sharding, next(iter(group.values()))
    *stacked, _, _ = first
    short, long = sorted(list(first)[-2:], key=first.__getitem__)
    dtype = "float32" if config.model.compute_dtype == "float32" else "bfloat16"
    eps = config.optimizer.eps / growth(config.model).depth  # It is added to the norm of a whole matrix.
    iterate = partial(orthogonalize, steps=config.optimizer.muon.steps, eps=eps)

    def turned(path: str, x: Array) -> Array:
        return x if list(group[path])[-1] == long else x.mT

    def on_device(shards: dict[str, Array]) -> dict[str, Array]:
        wide = {path: turned(path, x).astype(dtype) for path, x in shards.items()}
        stacks = [x.reshape(-1, *x.shape[-2:]) for x in wide.values()]
        done = sharding.map_whole_matrices(iterate, jnp.concatenate(stacks), (*stacked, short, long))
        parts = jnp.split(done, list(itertools.accumulate(map(len, stacks[:-1]))))
        return {path: turned(path, x.reshape(wide[path].shape)) for path, x in zip(wide, parts, strict=True)}

    specs = {path: sharding.spec(tuple(axes)) for path, axes in group.items()}
    done = jax.shard_map(on_device, mesh=mesh, in_specs=(specs,), out_specs=specs, check_vma=False)(arrays)
    return {path: _ADAMW_RMS * math.sqrt(first[long]) * x.astype("float32") for path, x in done.items()}


def orthogonalize(matrices: Array, steps: int, eps: float) -> Array:
    """The Newton-Schulz iteration, on [count, short, long]. It brings each singular value near 1."""
    a, b, c = _QUINTIC
    product = partial(jnp.matmul, precision=lax.Precision.HIGHEST if matrices.dtype == "float32" else None)

    def step(_: Array, x: Array) -> Array:
        gram = product(x, x.mT)
        return a * x + product(b * gram + c * product(gram, gram), x)

    norms = jnp.linalg.norm(matrices.astype("float32"), axis=(1, 2), keepdims=True)
    return lax.fori_loop(0, steps, step, (matrices / (norms + eps)).astype(matrices.dtype))  # type: ignore[no-any-return]
