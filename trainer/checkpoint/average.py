"""Averages the weights of several checkpoints, a piece at a time so that they need not fit in memory."""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from longstride.data.base.durable import make_folder
from longstride.data.base.errors import InputError
from longstride.data.corpus.tokenizer import TokenizerRecord
from longstride.trainer.checkpoint.format.context import CONTEXT_ITEM
from longstride.trainer.checkpoint.format.fingerprint import add, to_hex
from longstride.trainer.checkpoint.format.pieces import PieceReader, check_fingerprint, piece_fingerprint
from longstride.trainer.checkpoint.format.stored import CODE_ITEM, StoredStep
from longstride.trainer.checkpoint.save import write_checkpoint
from longstride.trainer.config.changes import code_changes, differences
from longstride.trainer.config.loader import validate_stored
from longstride.trainer.config.model import ModelConfig

_KEPT_ITEMS = ("config", "tokenizer", "recipe", "progress", "origin", CONTEXT_ITEM, CODE_ITEM)
_NOT_THE_MODEL = tuple(f"the code of {kind} " for kind in ("optimizer", "schedule", "loss", "format"))


def weight_layout(stored: StoredStep) -> dict[str, tuple[tuple[int, ...], str]]:
    return {name: (array.shape, array.dtype) for name, array in stored.arrays.items() if name.startswith("params/")}


def average(steps: Sequence[StoredStep], weights: Sequence[float], out: Path) -> StoredStep:
    """Writes the mean, with the newest input's step, config and tokenizer. The sums go to files beside `out`."""
    newest = max(steps, key=lambda stored: stored.step)
    for stored in steps:
        _check_alike(stored, newest)
    readers, shares = [PieceReader(stored) for stored in steps], [weight / math.fsum(weights) for weight in weights]
    items = {name: newest.item(name) for name in _KEPT_ITEMS if name in newest.item_hashes}
    if "tokenizer" in items and "config" in items:  # An earlier release stored the secrets of these two.
        items["config"] = {
            name: section for name, section in items["config"].items() if name not in ("log", "extensions")
        }
    items["average"] = [
        {"location": stored.location, "step": stored.step, "weight": share}
        for stored, share in zip(steps, shares, strict=True)
    ]
    make_folder(out.parent)
    means: dict[str, jax.Array] = {}
    for name, (shape, dtype) in weight_layout(newest).items():
        with tempfile.TemporaryFile(dir=out.parent) as file:  # It has no name, so a kill leaves nothing behind.
            mean = np.memmap(file, dtype, "w+", shape=shape)
        _fill(mean, name, readers, shares)
        means[name] = jax.dlpack.from_dlpack(mean, copy=False)
    return write_checkpoint(out, means, items, newest.step)


def _fill(mean: np.ndarray, name: str, readers: Sequence[PieceReader], shares: Sequence[float]) -> None:
    lanes: list[list[Sequence[int]]] = [[] for _ in readers]
    for index in readers[0].pieces(name):
        total = np.zeros(mean[index].shape, np.float64)
        for reader, share, found in zip(readers, shares, lanes, strict=True):
            piece = reader.read(name, index)
            found.append(piece_fingerprint(piece, index))
            total += share * piece.astype(np.float64)
        mean[index] = total
    for reader, found in zip(readers, lanes, strict=True):
        check_fingerprint(reader.stored, name, to_hex(add(found)))


def _check_alike(stored: StoredStep, newest: StoredStep) -> None:
    ours, theirs = weight_layout(stored), weight_layout(newest)
    if not ours:
        raise InputError(f"{stored.location} holds no model weights.")
    if name := next((name for name in ours | theirs if ours.get(name) != theirs.get(name)), None):
        raise InputError(
            f"{stored.location} and {newest.location} are different models: {name} is "
            f"{ours.get(name, 'missing')} in one, and {theirs.get(name, 'missing')} in the other."
        )
    one, other = (each.optional_item("tokenizer") for each in (stored, newest))
    if one and other and not _tokenizer(one).matches(_tokenizer(other)):
        raise InputError(f"{stored.location} and {newest.location} were trained with different tokenizers.")
    changes = [f"model.{change}" for change in differences(_architecture(stored), _architecture(newest))]
    parts, others = (each.optional_item(CODE_ITEM) for each in (stored, newest))
    changes += [str(change) for change in code_changes(parts, others) if not change.key.startswith(_NOT_THE_MODEL)]
    if changes:
        listed = "".join(f"\n  {change}" for change in changes)
        raise InputError(f"{stored.location} and {newest.location} are different models:{listed}")


def _architecture(stored: StoredStep) -> dict[str, Any]:
    """The stored model settings. They are empty for a checkpoint of a user's own loop."""
    model = (stored.optional_item("config") or {}).get("model")
    return (
        validate_stored(ModelConfig, model, stored.location).architecture()
        if "tokenizer" in stored.item_hashes and model
        else {}
    )


def _tokenizer(item: dict[str, Any]) -> TokenizerRecord:
    return TokenizerRecord(item["name"], item.get("identity"))
