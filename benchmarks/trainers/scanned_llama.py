"""A Llama in plain JAX, whose layers are a `lax.scan` that JAX differentiates, on random tokens and on one device.

It differs from Longstride's step in its loops. Both have cuDNN's attention on a GPU, cuBLAS's matmuls, weights that are
cast once a step, and a backward pass that keeps the results of matmuls and attention.
"""

import os

os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")

import jax
import jax.numpy as jnp
import job
import optax

MODEL, ON_GPU = job.MODEL, jax.default_backend() == "gpu"
DIM, HEAD_DIM, MLP_DIM, VOCAB = (MODEL[key] for key in ("dim", "head_dim", "mlp_dim", "vocab_size"))
QUERIES, KEYS = MODEL["heads"] * HEAD_DIM, MODEL["kv_heads"] * HEAD_DIM
SHAPES = {"q": (DIM, QUERIES), "k": (DIM, KEYS), "v": (DIM, KEYS), "out": (QUERIES, DIM)}
SHAPES |= {"gate": (DIM, MLP_DIM), "up": (DIM, MLP_DIM), "down": (MLP_DIM, DIM)}
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(job.OPTIMIZER["lr"], b2=0.95))


def norm(x, scale):
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt((wide**2).mean(axis=-1, keepdims=True) + MODEL["norm_eps"]) * scale).astype(x.dtype)


def rotate(x):
    angles = jnp.arange(job.SEQ_LEN)[:, None, None] * MODEL["rope_theta"] ** -(jnp.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    (first, second), cos, sin = jnp.split(x, 2, axis=-1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def layer(x, weights):
    normed = norm(x, weights["attention_norm"])
    q, k, v = ((normed @ weights[name]).reshape(*x.shape[:2], -1, HEAD_DIM) for name in "qkv")
    kernel = "cudnn" if ON_GPU else "xla"
    attended = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True, implementation=kernel)
    x = x + attended.reshape(*x.shape[:2], -1) @ weights["out"]
    normed = norm(x, weights["mlp_norm"])
    return x + (jax.nn.silu(normed @ weights["gate"]) * (normed @ weights["up"])) @ weights["down"], None


def loss_of(weights, rows):
    kept = jax.checkpoint(layer, prevent_cse=False, policy=lambda primitive, *_, **__: "dot" in primitive.name)
    x, _ = jax.lax.scan(kept, weights["embedding"][rows[:, :-1]], weights["layers"])
    logits = (norm(x, weights["norm"]) @ weights["head"]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean() / job.MICROBATCHES


def step(state, number):
    masters, moments = state
    weights = optax.tree.cast(masters, MODEL["compute_dtype"])
    shape = (job.MICROBATCHES, job.BATCH_SIZE // job.MICROBATCHES, job.SEQ_LEN + 1)

    def add(sums, rows):
        return optax.tree.add(sums, jax.value_and_grad(loss_of)(weights, rows)), None

    start = jnp.float32(0), optax.tree.zeros_like(masters)
    (loss, gradients), _ = jax.lax.scan(add, start, jax.random.randint(jax.random.key(number), shape, 0, VOCAB))
    updates, moments = OPTIMIZER.update(gradients, moments, masters)
    return (optax.apply_updates(masters, updates), moments), loss


def first_state():
    keys = iter(jax.random.split(jax.random.key(0), len(SHAPES) + 2))

    def normal(*shape):
        return MODEL["init_std"] * jax.random.normal(next(keys), shape)

    layers = {name: normal(MODEL["layers"], *shape) for name, shape in SHAPES.items()}
    layers |= {name: jnp.ones((MODEL["layers"], DIM)) for name in ("attention_norm", "mlp_norm")}
    masters = {"embedding": normal(VOCAB, DIM), "layers": layers, "norm": jnp.ones(DIM), "head": normal(DIM, VOCAB)}
    return masters, OPTIMIZER.init(masters)


if __name__ == "__main__":
    compiled = jax.jit(step, donate_argnums=0, compiler_options={"xla_gpu_enable_triton_gemm": False})
    state, last_loss = jax.jit(first_state)(), None
    for number in range(job.STEPS):
        state, loss = compiled(state, number)
        if last_loss is not None:
            job.step_done(float(last_loss))
        last_loss = loss
