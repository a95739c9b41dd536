"""The training state: all that a step needs besides its batch. It is also a checkpoint's layout, on any mesh."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from longstride.trainer.config import Config
from longstride.trainer.config.optimizer import MAX_LOSS_SCALE, OptimizerConfig
from longstride.trainer.costs.weight_groups import trained_weights
from longstride.trainer.model.compute_spec import compute_spec
from longstride.trainer.model.params import Params, flatten, init_params, nest, param_specs
from longstride.trainer.model.random import Key
from longstride.trainer.optimizer.choice import make_optimizer


class TrainState(NamedTuple):
    params: Params
    optimizer: dict[str, Any]
    """In a checkpoint its entries stand beside the other fields: `mu/head`, not `optimizer/mu/head`."""
    step: Array
    key: Array
    """The key from which each step's dropout is derived."""
    loss_scale: Array
    steps_at_scale: Array


def _flatten(state: TrainState) -> tuple[list[tuple[Any, Any]], tuple[str, ...]]:
    own, names = state._asdict(), tuple(sorted(state.optimizer))
    del own["optimizer"]
    entries = [*own.items(), *((name, state.optimizer[name]) for name in names)]
    return [(jax.tree_util.DictKey(name), value) for name, value in entries], names


def _unflatten(names: tuple[str, ...], values: Any) -> TrainState:
    params, *others = values
    own = len(others) - len(names)
    return TrainState(params, dict(zip(names, others[own:], strict=True)), *others[:own])


jax.tree_util.register_pytree_with_keys(TrainState, _flatten, _unflatten)


def init_state(config: Config, mesh: Mesh) -> TrainState:
    """Creates the state of step 0. Each device makes only its own shards, and the values are the same on any mesh."""
    create = jax.jit(lambda seed: _new_state(config, mesh, seed), out_shardings=state_shardings(config, mesh))
    return create(np.uint32(config.run.seed))  # type: ignore[no-any-return]


def abstract_state(config: Config, mesh: Mesh) -> TrainState:
    """The state's shapes, dtypes and shardings, with no values."""
    shapes = jax.eval_shape(lambda seed: _new_state(config, mesh, seed), np.uint32(0))
    specs = dict(jax.tree.leaves_with_path(param_specs(compute_spec(config.model, mesh))))
    weights = {(path, weight.shape): specs[path] for path, weight in jax.tree.leaves_with_path(shapes.params)}

    def placed(path: tuple[Any, ...], array: Any) -> jax.ShapeDtypeStruct:
        endings = ((path[start:], array.shape) for start in range(1, len(path)))
        spec = next((weights[ending] for ending in endings if ending in weights), PartitionSpec())
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=NamedSharding(mesh, spec))

    return TrainState(*jax.tree.map_with_path(placed, shapes))


def state_shardings(config: Config, mesh: Mesh) -> TrainState:
    return TrainState(*jax.tree.map(lambda array: array.sharding, abstract_state(config, mesh)))


def without_frozen(config: Config, like_params: Params) -> Params:
    trained = trained_weights(config)
    return nest({path: array for path, array in flatten(like_params).items() if path in trained})


def apply_gradients(
    config: Config, mesh: Mesh, state: TrainState, gradients: Params, norm: Array, lr: Array
) -> TrainState:
    """Clips the gradients and updates the weights. If the gradients' `norm` is not finite, nothing changes."""
    limit, weights, params = config.optimizer.clip_norm, trained_weights(config), without_frozen(config, state.params)
    clip = 1.0 if limit is None else limit / jnp.maximum(norm, limit)
    clipped = optax.tree.scale(clip, without_frozen(config, gradients))
    changes, optimizer = make_optimizer(config, mesh).update(clipped, state.optimizer, params, lr=lr)
    scaled = {path: x if (by := weights[path].lr_multiplier) == 1 else by * x for path, x in flatten(changes).items()}
    params = nest(flatten(state.params) | flatten(optax.apply_updates(params, nest(scaled))))
    updated = state._replace(params=params, optimizer=optimizer)
    return TrainState(*optax.tree.where(jnp.isfinite(norm), updated, state))


def adjust_loss_scale(config: OptimizerConfig, state: TrainState, finite: Array) -> TrainState:
    """Halve float16's loss scale after an overflow, and double it after `loss_scale_window` steps without one."""
    streak = jnp.where(finite, state.steps_at_scale + 1, 0)
    grow = streak >= config.loss_scale_window
    scale = state.loss_scale * jnp.where(finite, jnp.where(grow, 2.0, 1.0), 0.5)
    return state._replace(loss_scale=jnp.clip(scale, 1, MAX_LOSS_SCALE), steps_at_scale=jnp.where(grow, 0, streak))


def _new_state(config: Config, mesh: Mesh, seed: Array) -> TrainState:
    params = init_params(config.model, Key.of(seed).fold(0))
    return TrainState(
        params=params,
        optimizer=make_optimizer(config, mesh).init(without_frozen(config, params)),
        step=jnp.int32(0),
        key=jnp.stack(Key.of(seed).fold(1)),
        loss_scale=jnp.float32(config.optimizer.initial_loss_scale),
        steps_at_scale=jnp.int32(0),
    )
