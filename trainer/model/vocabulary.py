"""The two ends of the model: from token ids to hidden states, and from hidden states to logits and a loss."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from longstride.data.base.errors import InputError
from longstride.trainer.config.model import ModelConfig
from longstride.trainer.model.compute_spec import ComputeSpec
from longstride.trainer.model.part_module import PartModule
from longstride.trainer.model.parts import PARTS


def embed(spec: ComputeSpec, table: Array, tokens: Array) -> Array:
    """[tokens, dim]. Along `tensor`, each device looks up the tokens whose rows it holds, and adds zeros for others."""
    found = table.at[_rows(spec, table, tokens)].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    embedded = _scaled(spec, found.astype(spec.precision.operands))
    return spec.sharding.scatter_tokens(embedded.astype(spec.precision.activations))


def add_embedding_gradient(spec: ComputeSpec, total: Array, tokens: Array, d_x: Array) -> Array:
    """Adds the embedding's gradient to `total` in place. JAX's own gradient of `embed` would allocate a new matrix."""
    d_rows = _scaled(spec, spec.sharding.gather_tokens(d_x)).astype(total.dtype)
    return total.at[_rows(spec, total, tokens)].add(d_rows, mode="drop", wrap_negative_indices=False)


def head_logits(spec: ComputeSpec, output: PartModule | None, hidden: Array, table: Array) -> Array:
    """Float32 [tokens, vocab_size] logits from the whole output matrix. `output` is any `model.parts.head` module."""
    precision, table = spec.precision, table[: spec.model.vocab_size].astype(jnp.float32)
    if output is None:
        operands = precision.cast(hidden), precision.cast(table.T)
        return precision.linear(hidden, table.T, operands).astype(jnp.float32)
    return output.logits(hidden, table).astype(jnp.float32)


def objective(model: ModelConfig) -> Callable[[Array, Array], Array]:
    """What training minimizes for each token, from [tokens, vocab_size] logits and their labels."""
    if model.loss == "cross_entropy":
        chosen = cross_entropy
    else:
        options = model.options.get(model.loss, {})
        chosen = PARTS["loss"].find(model.loss, options, "model.loss")(model)

    def with_z_loss(logits: Array, labels: Array) -> Array:
        if (losses := chosen(logits, labels)).shape != labels.shape:
            raise InputError(f"The loss {model.loss} must return one number for each token, not {losses.shape}.")
        return losses + model.z_loss * jnp.square(jax.nn.logsumexp(logits, axis=-1))

    return with_z_loss


def cross_entropy(logits: Array, labels: Array) -> Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1)[:, 0]


def _scaled(spec: ComputeSpec, embedded: Array) -> Array:
    return embedded.astype(jnp.float32) * math.sqrt(spec.model.dim) if spec.model.scale_embeddings else embedded


def _rows(spec: ComputeSpec, table: Array, tokens: Array) -> Array:
    return tokens.ravel() - spec.sharding.tensor_index() * len(table)
