"""Finds the longest sequence that a checkpoint's weights are known to have been trained on. Imports no JAX."""

from longstride.data.base.errors import InputError
from longstride.data.sampling.recipe import Recipe
from longstride.trainer.checkpoint.format.stored import StoredStep
from longstride.trainer.config.model import ModelConfig

CONTEXT_ITEM = "context"
"""In a run that began from other weights, the item that holds their context length as `max_length`."""


def context_length(stored: StoredStep) -> int:
    lengths = [stored.item(name)["max_length"] for name in ("origin", CONTEXT_ITEM) if name in stored.item_hashes]
    if "recipe" in stored.item_hashes:
        phases = Recipe.from_json(stored.item("recipe")).stretches(max(stored.step, 1))
        lengths += [phase.settings.seq_len for phase, _ in phases]
    return int(max(lengths, default=1))


def check_rope_length(weights: StoredStep, model: ModelConfig) -> None:
    """Refuses a RoPE scaling whose `original_length` was left at a default that is wrong for these weights."""
    if (scaling := model.rope_scaling) is None or not scaling.assumes_its_length:
        return
    theirs = weights.item("config")["model"].get("rope_scaling")
    length = theirs["original_length"] if theirs and theirs.get("kind") != "linear" else context_length(weights)
    if length != scaling.original_length:
        raise InputError(
            f"model.rope_scaling needs the context that {weights.location} had before it was stretched, which was "
            f"{length:,} and not the default of {scaling.original_length:,}.\n"
            f"Set model.rope_scaling.original_length={length}."
        )
