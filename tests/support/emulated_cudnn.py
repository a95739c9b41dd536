"""cuDNN's packed attention in plain JAX. It knows only what cuDNN is told, and leaves NaN where cuDNN writes nothing.

Like cuDNN's, its backward pass goes by the result and the statistics that it is handed, and never normalizes again.
"""

import jax
import jax.numpy as jnp


def emulated_attention(spoil=lambda visible: visible, scale_by=1.0, widen=0):
    def attention(q, k, v, *, scale, mask_type, sliding_window_length, return_residual, **segments):
        tables = tuple(segments[name] for name in ("q_offsets", "q_seqlen", "kv_offsets", "kv_seqlen"))
        window = sliding_window_length and sliding_window_length + widen

        def scores(q, k, tables):
            (q_slot, q_place), (k_slot, k_place) = _places(*tables[:2], q.shape[1]), _places(*tables[2:], k.shape[1])
            visible = spoil(q_slot[:, :, None] == k_slot[:, None]) & (q_slot >= 0)[:, :, None]
            behind = q_place[:, :, None] - k_place[:, None]
            if "CAUSAL" in mask_type.name:
                visible &= (behind >= 0) & (behind < (window or q.shape[1]))
            products = jnp.einsum("bqhd,bkhd->bqhk", q, _repeated(k, q)) * scale * scale_by
            return products, visible[:, :, None], q_slot, q_place, k_slot

        def forward(q, k, v, tables):
            products, visible, slot, place, _ = scores(q, k, tables)
            totals = jax.nn.logsumexp(products, axis=-1, where=visible)
            weights = jnp.where(visible, jnp.exp(products - totals[..., None]), 0)
            out = _written(slot, jnp.einsum("bqhk,bkhd->bqhd", weights, _repeated(v, q)))
            statistics = jnp.full((tables[1].size, q.shape[2], q.shape[1]), jnp.nan)
            statistics = statistics.at[slot, :, place].set(totals, mode="drop", wrap_negative_indices=False)
            return (out, statistics), (q, k, v, tables, out, statistics)

        def backward(kept, pulls):
            q, k, v, tables, out, statistics = kept
            products, visible, slot, place, k_slot = scores(q, k, tables)
            d_out, out = (jnp.where((slot >= 0)[..., None, None], x, 0) for x in (pulls[0], out))
            weights = jnp.where(visible, jnp.exp(products - statistics[slot, :, place][..., None]), 0)
            d_weights = jnp.einsum("bqhd,bkhd->bqhk", d_out, _repeated(v, q)) - (d_out * out).sum(-1, keepdims=True)
            d_products = weights * d_weights * scale * scale_by
            d_k, d_v = (
                jnp.einsum("bqhk,bqhd->bkhd", a, b).reshape(*k.shape[:3], -1, k.shape[3]).sum(3)
                for a, b in ((d_products, q), (weights, d_out))
            )
            d_q = jnp.einsum("bqhk,bkhd->bqhd", d_products, _repeated(k, q))
            return _written(slot, d_q), _written(k_slot, d_k), _written(k_slot, d_v), None

        kernel = jax.custom_vjp(lambda *arguments: forward(*arguments)[0])
        kernel.defvjp(forward, backward)
        results = kernel(q, k, v, tables)
        return results if return_residual else results[0]

    return attention


def _places(offsets, lengths, length):
    """Each position's slot, counting only those that are used, as JAX does; or -1. And its place in the segment."""
    place = jnp.arange(length)[:, None] - offsets[:, None, :-1]
    inside = (place >= 0) & (place < lengths[:, None])
    slots = jnp.cumsum(lengths.ravel() >= 0).reshape(lengths.shape)
    return (inside * slots[:, None]).sum(-1) - 1, (inside * place).sum(-1)


def _repeated(keys, q):
    return jnp.repeat(keys, q.shape[2] // keys.shape[2], axis=2)


def _written(slot, x):
    return jnp.where((slot >= 0)[..., None, None], x, jnp.nan)
