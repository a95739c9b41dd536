"""A recurrent layer in plain Flax, in the place of attention: a gated running mean, as in minGRU."""

import jax
import jax.numpy as jnp
from flax import nnx

from longstride.trainer.extensions import register


class GatedRecurrence(nnx.Module):
    def __init__(self, config, *, rngs, expansion=1):
        """`config` is the `model:` section. `expansion` is an option: `model.options.recurrence.expansion`."""
        width, small = expansion * config.dim, nnx.initializers.normal(config.init_std)
        self.gate = nnx.Linear(config.dim, width, rngs=rngs)
        self.value = nnx.Linear(config.dim, width, use_bias=False, rngs=rngs)
        self.out = nnx.Linear(width, config.dim, use_bias=False, kernel_init=small, rngs=rngs)

    def __call__(self, x, segment_ids):
        """`x` is [rows, seq, dim]. The state starts afresh with each document of a row."""
        gate = jax.nn.sigmoid(self.gate(x))
        goes_on = segment_ids == jnp.roll(segment_ids, 1, axis=1)
        kept, added = (1 - gate) * goes_on[..., None], gate * self.value(x)

        def step(state, inputs):
            state = inputs[0] * state + inputs[1]
            return state, state

        _, states = jax.lax.scan(step, jnp.zeros_like(added[:, 0]), (kept.swapaxes(0, 1), added.swapaxes(0, 1)))
        return self.out(states.swapaxes(0, 1))


register("attention", "recurrence", GatedRecurrence)
