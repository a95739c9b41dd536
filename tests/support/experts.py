"""The experts of one layer against their definition, in which every expert sees every token."""

import jax
import jax.numpy as jnp
import numpy as np

from longstride.trainer.config.experts import ExpertsConfig
from longstride.trainer.kernels.experts import Experts
from longstride.trainer.parallel.axes import AXES
from longstride.trainer.parallel.sharding import Sharding

ROUTINGS = {"even": [1, 1, 1, 1], "skewed": [20, 4, 1, 0.05], "collapsed": [0, 1, 0, 1]}
COUNT, ACTIVE = 4, 2


def assert_layer_follows_definition(kernel, dtype, routings, tolerance, tokens=170, dim=128, width=128):
    """The result, and the gradients of the tokens, the gates, the weights and the biases. Some tokens are padding."""
    random = np.random.default_rng(0)
    shapes = {"gate": (dim, width), "up": (dim, width), "down": (width, dim)}
    shapes |= {f"{name}_bias": shape[1:] for name, shape in shapes.items()}
    weights = {name: rounded(random.normal(0, dim**-0.5, (COUNT, *shape)), dtype) for name, shape in shapes.items()}
    x, pull = jnp.asarray(rounded(random.normal(size=(2, tokens, dim)), dtype))
    gates, config = (
        np.float32(random.random((tokens, ACTIVE))),
        ExpertsConfig(count=4, active=2, mlp_dim=8, biases=True),
    )

    def hidden(gate, up, gates):
        return (jax.nn.silu(gate.astype(jnp.float32)) * up * gates).astype(up.dtype)

    def ours(chosen, x, gates, weights):
        operands = {
            name: jax.lax.stop_gradient(w).astype(dtype if w.ndim == 3 else w.dtype) for name, w in weights.items()
        }
        layer = Experts(config, kernel, Sharding((1,) * len(AXES), False, "float32"), hidden)
        return layer(x.astype(dtype), chosen, gates, weights, operands)[0].astype(jnp.float32)

    def plain(chosen, x, gates, weights):
        def project(x, name):
            return jnp.matmul(x, weights[name], precision="highest") + weights[f"{name}_bias"][:, None]

        shares = (gates[..., None] * jax.nn.one_hot(chosen, COUNT)).sum(axis=1).T[..., None]
        return (shares * project(hidden(project(x, "gate"), project(x, "up"), 1), "down")).sum(axis=0)

    @jax.jit
    def both_passes(chosen):
        passes = [jax.vjp(lambda *inputs, f=f: f(chosen, *inputs), x, gates, weights) for f in (ours, plain)]
        return [jax.tree.leaves((y, backward(pull))) for y, backward in passes]

    for name, odds in routings.items():
        chosen = np.int32([random.choice(COUNT, ACTIVE, replace=False, p=np.divide(odds, sum(odds))) for _ in x])
        chosen[5:12] = COUNT
        for found, wanted in zip(*both_passes(chosen), strict=True):
            assert np.linalg.norm(found - wanted) < tolerance * np.linalg.norm(wanted), (name, wanted.shape)


def rounded(values, dtype):
    return values.astype(jnp.dtype(dtype)).astype(np.float32)
