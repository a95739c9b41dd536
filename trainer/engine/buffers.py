"""What the loops over the layers keep for each layer: its residuals, or the sum of its gradients."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from longstride.trainer.engine.extras import accumulate
from longstride.trainer.engine.layer_passes import LayerPasses

Buffer = Any
"""One pytree for each layer: arrays with a leading layer axis in a compiled loop, and a tuple if layers are
unrolled."""


def new_buffer(count: int, like: Any, zeros: bool = False) -> Buffer:
    return jax.tree.map(lambda a: (jnp.zeros if zeros else lax.empty)((count, *a.shape), a.dtype), like)


def read(buffer: Buffer, index: Any, keepdims: bool = False) -> Any:
    if isinstance(buffer, tuple):
        return buffer[index]
    return jax.tree.map(
        lambda a: lax.dynamic_index_in_dim(a, index, keepdims=keepdims, allow_negative_indices=False), buffer
    )


def write(buffer: Buffer, index: Any, values: Any) -> Any:
    if isinstance(buffer, tuple):
        return (*buffer[:index], values, *buffer[index + 1 :])
    return jax.tree.map(
        lambda a, value: lax.dynamic_update_index_in_dim(a, value, index, 0, allow_negative_indices=False),
        buffer,
        values,
    )


def add_to(totals: Buffer, index: Any, values: Any) -> Buffer:
    """Adds to one layer's totals. The leading axis is kept, so that XLA sees that it can update them in place."""
    return write(totals, index, accumulate(read(totals, index, keepdims=True), values))


def forward_into(buffer: Buffer, place: Any, passes: LayerPasses, *arguments: Any) -> tuple[Any, Buffer]:
    """Runs `passes.forward`, and writes the residuals into the buffer. Returns the result and the buffer.

    The rest of the layer reads a residual from the buffer, so the kernel that makes it can write it there. If the layer
    went on with the original, that would have to be copied.
    """
    buffer = [list(each) for each in buffer]

    def store(chunk: int, number: int, residual: Array) -> Array:
        buffer[chunk][number] = write(buffer[chunk][number], place, residual)
        return read(buffer[chunk][number], place)  # type: ignore[no-any-return]

    x, _ = passes.forward(*arguments, store=store)  # type: ignore[misc]
    return x, buffer
