"""What the loops over the layers keep for each layer: its residuals, or the sum of its gradients."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from longstride.trainer.model.layer_passes import LayerPasses

Stack = Any
"""A pytree for each of some layers: arrays with a leading axis in a compiled loop, and otherwise a tuple."""


def new_stack(count: int, like: Any, zeros: bool = False) -> Stack:
    return jax.tree.map(lambda a: (jnp.zeros if zeros else lax.empty)((count, *a.shape), a.dtype), like)


def read(stack: Stack, index: Any, keepdims: bool = False) -> Any:
    if isinstance(stack, tuple):
        return stack[index]
    return jax.tree.map(
        lambda a: lax.dynamic_index_in_dim(a, index, keepdims=keepdims, allow_negative_indices=False), stack
    )


def write(stack: Stack, index: Any, values: Any) -> Any:
    if isinstance(stack, tuple):
        return (*stack[:index], values, *stack[index + 1 :])
    return jax.tree.map(
        lambda a, value: lax.dynamic_update_index_in_dim(a, value, index, 0, allow_negative_indices=False),
        stack,
        values,
    )


def add_to(totals: Stack, index: Any, values: Any) -> Stack:
    """With its leading axis kept, XLA sees that a layer's sum can be updated in place."""
    return write(totals, index, jax.tree.map(jnp.add, read(totals, index, keepdims=True), values))


def forward_into(stack: Stack, place: Any, passes: LayerPasses, *arguments: Any) -> tuple[Any, Stack]:
    """`passes.forward`, with the stack in place of the residuals.

    The rest of the layer reads a residual from the stack, so the kernel that makes it can write it there. If the layer
    went on with the original, that would have to be copied.
    """
    stack = [list(each) for each in stack]

    def store(chunk: int, number: int, residual: Array) -> Array:
        stack[chunk][number] = write(stack[chunk][number], place, residual)
        return read(stack[chunk][number], place)  # type: ignore[no-any-return]

    x, _ = passes.forward(*arguments, store=store)  # type: ignore[misc]
    return x, stack
