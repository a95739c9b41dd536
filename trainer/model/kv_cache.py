"""The KV cache: the keys and values of the tokens so far, so that sampling need not compute them again.

The cache knows nothing of layers or parts: each call of `Block.attend` in a pass takes the next slot. Its arrays are
JAX references, which a loop over the layers updates in place without carrying them.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from longstride.trainer.kernels import reference


class KeyValueCache(NamedTuple):
    slots: Any
    """float32 [calls, length, width], or None in a pass that only finds out `used`."""
    used: Any
    """The calls so far in this pass, and the most numbers that one of them has stored for a token."""
    position: Array
    """Of the first token of this pass."""

    def attend(self, q: Array, k: Array, v: Array, window: int | None, sinks: Array | None = None) -> Array:
        """For one row: stores `k` and `v`, and attends to all that is stored up to each query's own position.
        If `v` is `k`, as in latent attention, it is stored once."""
        count, key_width = q.shape[1], k[0, 0].size
        new = jnp.concatenate([x.reshape(count, -1) for x in ([k] if v is k else [k, v])], axis=1, dtype=jnp.float32)
        slot, widest = self.used[...]
        self.used[...] = jnp.stack([slot + 1, jnp.maximum(widest, new.shape[1])])
        if self.slots is None:
            return jnp.zeros((*q.shape[:3], v.shape[3]), q.dtype)
        self.slots[slot, jax.ds(self.position, count), : new.shape[1]] = new
        keys = self.slots[slot, :, :key_width].reshape(-1, *k.shape[2:])
        values = keys if v is k else self.slots[slot, :, key_width : new.shape[1]].reshape(-1, *v.shape[2:])

        distance = self.position + jnp.arange(count)[:, None] - jnp.arange(len(keys))
        visible = (distance >= 0) & (distance < (window or len(keys)))
        einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)
        scores = einsum("qhgd,khd->hgqk", q.reshape(count, k.shape[2], -1, q.shape[3]), keys) * q.shape[3] ** -0.5
        mixed = einsum("hgqk,khd->qhgd", reference.softmax(jnp.where(visible, scores, -jnp.inf), sinks), values)
        return mixed.reshape(*q.shape[:3], -1).astype(q.dtype)
