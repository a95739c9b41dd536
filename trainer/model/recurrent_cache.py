"""The states of a model's recurrent parts between the tokens that sampling reads. As in the key-value cache, each call
in a pass takes the next slot."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax


class RecurrentCache(NamedTuple):
    slots: Any
    """A reference to float32 [calls, width], at first zero; or None in a pass that only finds out `used`."""
    used: Any
    """The calls so far in this pass, and the size of the largest of their states."""
    tokens: Array
    """How many tokens of this pass are not padding."""

    def scan(self, step: Callable[[Array, Any], tuple[Array, Array]], shape: tuple[int, ...], inputs: Any) -> Array:
        """Runs `step` along [rows, seq, ...] `inputs`, from the state of this `shape` that the last pass left."""

        def one(state: Array, given: Any) -> tuple[Array, Array]:
            after, result = step(state, given[1])
            return jnp.where(given[0] < self.tokens, after, state), result

        state, (slot, widest) = jnp.zeros(shape), self.used[...]
        self.used[...] = jnp.stack([slot + 1, jnp.maximum(widest, state.size)])
        if self.slots is not None:
            state = self.slots[slot, : state.size].reshape(shape)
        inputs = jax.tree.map(lambda x: x.swapaxes(0, 1), inputs)
        state, results = lax.scan(one, state, (jnp.arange(len(jax.tree.leaves(inputs)[0])), inputs))
        if self.slots is not None:
            self.slots[slot, : state.size] = state.ravel()
        return results.swapaxes(0, 1)
