"""Reads and writes the RoPE settings of a config.json, in the formats of transformers 4 and 5."""

from typing import Any

from longstride.tools.hf.family import FULL, SLIDING, Settings
from longstride.trainer.config.rope import RopeScaling

SCALING_KEYS = {
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_length"),
    "yarn": (
        "factor",
        "beta_fast",
        "beta_slow",
        "attention_factor",
        "mscale",
        "mscale_all_dim",
        "truncate",
        "original_length",
    ),
    "linear": ("factor",),
}
_THEIRS = {"original_length": "original_max_position_embeddings"}


def stated_ropes(settings: Settings) -> tuple[Settings, Settings] | None:
    """Returns the RoPE settings of the global and the sliding-window layers, or None if they are malformed."""
    old, new = (settings.get(key) or {} for key in ("rope_scaling", "rope_parameters"))
    by_type = [new.get(kind) or {} for kind in (FULL, SLIDING)] if isinstance(new, dict) else []
    if not all(isinstance(each, dict) for each in (old, new, *by_type)):
        return None
    return (by_type[0] | old, by_type[1]) if any(by_type) else (old or new, {})


def rope_type(rope: Settings) -> Any:
    return rope.get("rope_type", rope.get("type", "default"))


def read_scaling(rope: Settings, max_length: int) -> dict[str, Any] | None:
    """Returns the value of `model.rope_scaling`."""
    if (kind := rope_type(rope)) == "default":
        return None
    given = {key: rope.get(_THEIRS.get(key, key)) for key in SCALING_KEYS[kind]}
    if kind == "yarn":
        stated = {key: value for key, value in given.items() if (value if "mscale" in key else value is not None)}
        given = {"factor": None, "original_length": max_length} | stated
    return {"kind": kind} | given


def written_scaling(scaling: RopeScaling | None) -> dict[str, Any] | None:
    if scaling is None:
        return None
    stated = scaling.model_dump(include=set(SCALING_KEYS[scaling.kind]), exclude_none=True)
    if scaling.truncate:  # The default. Older versions of transformers warn of the key.
        stated.pop("truncate", None)
    return {"rope_type": scaling.kind} | {_THEIRS.get(key, key): value for key, value in stated.items()}
