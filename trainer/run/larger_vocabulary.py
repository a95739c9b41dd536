"""Restores weights into a model with a larger vocabulary, at `model.init_from` or in a new stage.

The new tokenizer must keep every old id. Old rows of the embedding and the output layer keep their bits. A new token's
row, and in a stage its optimizer moments, start as the mean over the pieces that the old tokenizer cuts it into.
"""

import logging
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from longstride.data.base.errors import InputError
from longstride.data.corpus.catalog import Catalog
from longstride.data.corpus.larger_tokenizer import replaced_pieces
from longstride.trainer.checkpoint.format.device_fingerprints import named_arrays
from longstride.trainer.checkpoint.format.stored import StoredStep
from longstride.trainer.checkpoint.restore import restore_tree
from longstride.trainer.config.model import ModelConfig
from longstride.trainer.distributed.peers import Peers
from longstride.trainer.evaluation.stored_tokenizer import has_more_tokens, stored_tokenizer
from longstride.trainer.model.slots import tables

log = logging.getLogger(__name__)
T = TypeVar("T")
NewRows = list[list[int]]
"""For each new row: its number, and then the numbers of the old rows whose mean it starts as."""
_MOST_PIECES = 64


def new_rows(weights: StoredStep, model: ModelConfig, catalog: Catalog) -> NewRows:
    """The rows to initialize. There are none unless the corpus's tokenizer extends that of the weights."""
    if not has_more_tokens(weights, catalog):
        return []
    old, new, size = stored_tokenizer(weights), catalog.load_tokenizer(), weights.item("config")["model"]["vocab_size"]
    if old is None or new is None:
        raise InputError(f"{weights.location} does not hold its tokenizer, so new tokens cannot be initialized.")
    if model.vocab_size < size:
        raise InputError(f"model.vocab_size cannot be below the {size:,} of {weights.location}.")
    known = min(old.vocab_size, size)
    pieces = replaced_pieces(old, new, known)
    rows = sorted({row for row in pieces if row < size} | {*range(size, model.vocab_size)})
    # A row that no token has, or that has no pieces, starts as an average one. Zeros could outweigh every real logit.
    average = np.linspace(0, known - 1, _MOST_PIECES, dtype=int).tolist()
    return [[row, *(pieces.get(row) or average)[:_MOST_PIECES]] for row in rows]


def as_stored(target: T, weights: StoredStep, model: ModelConfig, rows: NewRows) -> T:
    """Returns `target` with the embedding, the output layer and their optimizer state sized as in `weights`."""
    if not rows:
        return target
    length = weights.arrays["params/embedding"].shape[0] if "params/embedding" in weights.arrays else 0
    shapes = [
        like.update(shape=(length, model.dim)) if _is_table(name, like, model) else like
        for name, like in named_arrays(target).items()
    ]
    tree: T = jax.tree.unflatten(jax.tree.structure(target), shapes)
    return tree


def restore_with_rows(
    weights: StoredStep, target: T, model: ModelConfig, rows: NewRows, peers: Peers, scratch: Path | None
) -> T:
    restored = restore_tree(weights, as_stored(target, weights, model, rows), peers, scratch)
    if not rows:
        return restored
    if peers.is_leader:
        log.info(f"The tokenizer has more tokens than the weights know. {len(rows):,} rows start from their pieces.")
    width = max(map(len, rows))
    columns, arrays = np.array([row + [-1] * (width - len(row)) for row in rows], np.int32).T, named_arrays(restored)
    for name, like in named_arrays(target).items():
        if _is_table(name, like, model):
            grow = jax.jit(_with_rows, static_argnums=2, out_shardings=like.sharding)
            arrays[name] = grow(arrays[name], columns, like.shape[0])
    tree: T = jax.tree.unflatten(jax.tree.structure(target), list(arrays.values()))
    return tree


def _is_table(name: str, like: Any, model: ModelConfig) -> bool:
    return name.rpartition("/")[2] in tables(model) and like.shape == (model.padded_vocab, model.dim)


def _with_rows(table: Array, columns: Array, length: int) -> Array:
    """Pads `table` and fills its new rows. Adding the pieces one at a time gives the same bits on any mesh."""

    def add(total: Array, pieces: Array) -> tuple[Array, None]:
        return total + jnp.where(pieces[:, None] >= 0, table[pieces], 0), None

    numbers, pieces = columns[0], columns[1:]
    total, _ = jax.lax.scan(add, jnp.zeros((len(numbers), table.shape[1]), jnp.float32), pieces)
    means = total / (pieces >= 0).sum(axis=0)[:, None]
    return jnp.pad(table, ((0, length - len(table)), (0, 0))).at[numbers].set(means.astype(table.dtype))
