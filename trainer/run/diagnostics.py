"""Measures each layer's gradient, weight and update norms, for `log.layer_norms_every`.

A separate program takes the step and keeps only the norms. The program that trains is therefore the same whether or not
the norms are measured, and so is every bit of the run.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from longstride.data.batch import Batch
from longstride.trainer.config import Config
from longstride.trainer.config.model import ModelConfig
from longstride.trainer.costs.memory import Remat
from longstride.trainer.engine.training_spec import compiler_options, training_spec
from longstride.trainer.model.params import Params, flatten
from longstride.trainer.model.slots import stored_weights
from longstride.trainer.state import TrainState
from longstride.trainer.step import LayerNorms, step_function


def make_diagnostics(config: Config, mesh: Mesh, remat: Remat | None = None) -> jax.stages.Wrapped:
    """Returns a function that takes a step's arguments, without donating them, and gives the norms."""
    step = step_function(config, mesh, remat)

    def diagnose(state: TrainState, batch: Batch, lr: Array, requests: Array) -> LayerNorms:
        after, _, gradients = step(state, batch, lr, requests)
        update = jax.tree.map(jnp.subtract, after.params, state.params)
        trees = {"gradient": gradients, "weight": state.params, "update": update}
        return {kind: _norms(config.model, tree) for kind, tree in trees.items()}

    options = compiler_options(training_spec(config, mesh))
    return jax.jit(diagnose, out_shardings=NamedSharding(mesh, PartitionSpec()), compiler_options=options)


def _norms(model: ModelConfig, tree: Params) -> dict[str, Array]:
    stored = stored_weights(model)
    squares: dict[str, Array] = {}
    for path, array in flatten(tree).items():
        if path in stored and stored[path].trained:
            name = path.partition("/")[0]
            within_layer = [number for number, axis in enumerate(stored[path].axes) if axis != "layers"]
            squares[name] = squares.get(name, 0) + jnp.square(array).sum(within_layer)
    return {name: jnp.sqrt(total) for name, total in squares.items()}
