"""Tiny models and packed batches."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from longstride.data.batch import Batch
from longstride.trainer.config import Config
from longstride.trainer.config.loader import with_overrides
from longstride.trainer.engine.gradients import loss_and_gradients
from longstride.trainer.model.params import flatten, nest
from longstride.trainer.model.slots import layer_slots, mtp_slots, stacks, stored_shapes, stored_weights, tables
from longstride.trainer.model.transformer import Transformer
from longstride.trainer.parallel.mesh import build_mesh

TINY = Config.model_validate(
    {"model": {"layers": 2, "dim": 16, "heads": 4, "kv_heads": 2, "mlp_dim": 24, "vocab_size": 203}}
)
LATENT = (
    *("model.parts.attention=latent", "model.kv_heads=4", "model.head_dim=10"),
    *("model.rope_dim=4", "model.rope_interleaved=true"),
    "model.latent={q_rank: 12, kv_rank: 8, value_dim: 6}",
    "model.rope_scaling={kind: yarn, original_length: 8, mscale: 0.7, mscale_all_dim: 1}",
)
GATED = (
    *(f"model.{key}=true" for key in ("attention_gate", "attention_sinks", "output_bias", "qkv_bias")),
    *("model.head_dim=6", "model.rope_dim=4", "model.window=5", "model.window_pattern=LG"),
)


def tiny(*overrides):
    """The config, and a mesh that has one device unless the overrides say otherwise."""
    defaults = ["model.compute_dtype=float32", "model.scan=true", "model.init_std=0.2", "mesh.data=1", "mesh.fsdp=1"]
    config = with_overrides(TINY, [*defaults, *overrides])
    return config, build_mesh(config.mesh, jax.devices()[: config.mesh.least_devices])


def packed_batch(rows=8, seq=13, vocab=203, seed=0):
    """Documents of random lengths, and a mask that leaves each row another number of targets."""
    random = np.random.default_rng(seed)
    tokens = random.integers(vocab, size=(rows, seq + 1), dtype=np.int32)
    starts = random.random((rows, seq)) < 0.2
    starts[:, 0] = True
    index = np.arange(seq, dtype=np.int32)
    return Batch(
        tokens=tokens[:, :-1],
        labels=tokens[:, 1:],
        positions=index - np.maximum.accumulate(np.where(starts, index, 0), axis=1),
        segment_ids=np.cumsum(starts, axis=1, dtype=np.int32),
        loss_mask=random.random((rows, seq)) < np.linspace(0.2, 1, rows)[:, None],
    )


def random_params(model, seed=0):
    """Nothing is 0 or 1, not even the norms or the rows that pad the vocabulary, so that every mistake shows."""
    random, params = np.random.default_rng(seed), {}
    for name, shape in stored_shapes(model).items():
        *folders, last = name.split("/")[1:]
        values = 1 + 0.2 * random.standard_normal(shape) if "norm" in last else random.normal(0, model.dim**-0.5, shape)
        functools.reduce(lambda tree, key: tree.setdefault(key, {}), folders, params)[last] = values.astype(np.float32)
    return params


def gradients(config, mesh, params, batch, key=(1, 2)):
    run = jax.jit(functools.partial(loss_and_gradients, config, mesh))
    return jax.device_get(run(params, batch, np.array(key, np.uint32))[:2])


def defined_gradients(model, params, batch):
    """`nnx.grad` of the module, laid out like `params`."""
    module = Transformer(model, params=params)
    nnx.update(module, nnx.jit(nnx.grad(Transformer.loss))(module, batch))
    return jax.device_get(_as_stored(module))


def _as_stored(module):
    """A `Transformer`'s weights as a checkpoint holds them."""

    def by_path(parts):
        return {part._slot.paths(part._spec.model)[name]: x for part in parts for name, x in part._values().items()}

    config, layers = module.config, [*module.layers, *(each.layer for each in module.mtp)]
    stored = {name: getattr(module, name)[...] for name in tables(config)}
    stored |= by_path(filter(None, [module.final_norm, module.output]))
    for slots, each in zip(mtp_slots(config), module.mtp, strict=True):
        stored |= by_path([each.join.embedding_norm, each.join.hidden_norm, each.final_norm])
        stored[slots.projection_path] = each.join.projection[...]
    for name, stack in stacks(config).items():
        found = [by_path(getattr(layers[n], slot.name) for slot in layer_slots(stack.model)) for n in stack.layers]
        stored |= {f"{name}/{path}": jnp.stack([layer[path] for layer in found]) for path in found[0]}
    return nest(stored)


def assert_engine_follows_definition(config, mesh, batch):
    model, params = config.model, random_params(config.model)
    logits = nnx.jit(Transformer.__call__)(Transformer(model, params=params), batch.tokens, batch.segment_ids)
    loss, found = gradients(config, mesh, params, batch)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels)
    assert_close(loss, losses.mean(where=batch.loss_mask), 1e-5)
    trained = [path for path, weight in stored_weights(model).items() if weight.trained]
    found, wanted = flatten(found), flatten(defined_gradients(model, params, batch))
    assert_close(*({path: each[path] for path in trained} for each in (found, wanted)), 5e-5)


def assert_close(found, wanted, tolerance):
    """Each array, to a share of its largest value."""

    def check(path, a, b):
        a, b = np.asarray(a, np.float32), np.asarray(b, np.float32)
        assert np.abs(a - b).max() <= tolerance * np.abs(b).max(), jax.tree_util.keystr(path)

    jax.tree.map_with_path(check, found, wanted)


def plain_logits(model, params, batch):
    return plain_model(model, params, batch)[0]


def plain_mixture(config, h, mlp, is_token):
    """Every expert computes every token. Also returns the router's losses, plus each load times its expert's tokens."""
    logits = h @ mlp["router"] + mlp.get("router_bias", 0)
    scores = jax.nn.softmax(logits) if config.score == "softmax" else jax.nn.sigmoid(logits)
    biased = scores + mlp["bias"]
    of_group = jnp.sort(biased.reshape(*h.shape[:-1], config.groups, -1))[..., -2:].sum(-1)
    is_closed = jnp.argsort(jnp.argsort(-of_group)) >= config.active_groups
    ranks = jnp.argsort(jnp.argsort(1e3 * is_closed.repeat(config.count // config.groups, -1) - biased))
    is_chosen = (ranks < config.active) & is_token[..., None]
    gates = scores * is_chosen
    if config.normalize:
        total = jnp.where(is_token[..., None], gates.sum(-1, keepdims=True), 1)
        gates /= jax.lax.stop_gradient(total) if config.active == 1 and config.straight_through else total
    names = [name + kind for kind in ("", "_bias") for name in ("gate", "up", "down") if name + kind in mlp]
    y = config.scale * sum(gates[..., e, None] * _gated(h, *(mlp[n][e] for n in names)) for e in range(config.count))
    if config.shared:
        gate = jax.nn.sigmoid(h @ mlp["shared_router"]) if config.gate_shared else 1
        y += gate * _gated(h, mlp["shared_gate"], mlp["shared_up"], mlp["shared_down"])
    balance = scores / scores.sum(-1, keepdims=True) @ jax.lax.stop_gradient(mlp["load"])
    losses = config.balance_weight * balance + config.z_loss * jax.nn.logsumexp(logits, -1) ** 2
    return y, losses.mean(where=is_token) + mlp["load"] @ is_chosen.sum((0, 1))


def _gated(h, gate, up, down, gate_bias=0, up_bias=0, down_bias=0):
    return (jax.nn.silu(h @ gate + gate_bias) * (h @ up + up_bias)) @ down + down_bias


def plain_model(model, params, batch):
    """Llama as the papers give it, sharing no code with the product, for JAX to differentiate."""
    half = model.head_dim // 2
    turn = jnp.exp(1j * batch.positions[..., None, None] * model.rope_theta ** (-np.arange(half) / half))
    same = batch.segment_ids[:, :, None] == batch.segment_ids[:, None]
    visible = (same & np.tri(same.shape[-1], dtype=bool))[:, None]

    def norm(x, scale):
        return x / jnp.sqrt((x**2).mean(-1, keepdims=True) + model.norm_eps) * scale

    def rope(x):
        turned = (x[..., :half] + 1j * x[..., half:]) * turn
        return jnp.concatenate([turned.real, turned.imag], -1)

    def layer(x, weights):
        a, mlp, h = weights["attention"], weights["mlp"], norm(x, weights["attention_norm"])
        q, k, v = ((h @ a[name]).reshape(*h.shape[:2], -1, model.head_dim) for name in "qkv")
        if model.qk_norm:
            q, k = norm(q, a["q_norm"]), norm(k, a["k_norm"])
        x = x + jax.nn.dot_product_attention(rope(q), rope(k), v, mask=visible).reshape(*h.shape[:2], -1) @ a["o"]
        h = norm(x, weights["mlp_norm"])
        if "router" in mlp:
            y, extra = plain_mixture(model.experts, h, mlp, batch.segment_ids > 0)
            return x + y, extra
        return x + _gated(h, mlp["gate"], mlp["up"], mlp["down"]), 0.0

    x = jnp.asarray(params["embedding"])[batch.tokens]
    for stack in filter(None, map(params.get, ("dense_layers", "layers"))):
        x, extra = jax.lax.scan(layer, x, stack)
    return norm(x, params["final_norm"]) @ params.get("head", params["embedding"])[: model.vocab_size].T, extra.sum()


def plain_gradients(model, params, batch):
    def objective(params):
        logits, extra = plain_model(model, params, batch)
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels).mean(where=batch.loss_mask)
        return loss + extra + model.z_loss * (jax.nn.logsumexp(logits, -1) ** 2).mean(where=batch.loss_mask), loss

    with jax.default_matmul_precision("highest"):
        (_, loss), found = jax.jit(jax.value_and_grad(objective, has_aux=True))(params)
    return jax.device_get((loss, found))
