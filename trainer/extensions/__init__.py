"""The public names for writing an extension. They keep working in every later release. Imports no JAX."""

import sys
from typing import Any

from longstride.data.base.errors import InputError
from longstride.data.base.extensions import SOURCE_HASHES
from longstride.data.formats.registry import FORMATS
from longstride.data.formats.shard import Format, Layout
from longstride.trainer.callbacks.base import Callback
from longstride.trainer.config.extensions import CALLBACKS
from longstride.trainer.config.optimizer import OPTIMIZERS, SCHEDULES
from longstride.trainer.extensions.source_hash import source_hash
from longstride.trainer.model.part import Part
from longstride.trainer.model.parts import PARTS
from longstride.trainer.model.weight import Activation, Weight
from longstride.trainer.optimizer.schedule import SchedulePoint

__all__ = ["Activation", "Callback", "Format", "InputError", "Layout", "Part", "SchedulePoint", "Weight", "register"]

_REGISTRIES = {registry.kind: registry for registry in (*PARTS.values(), OPTIMIZERS, SCHEDULES, CALLBACKS, FORMATS)}


def register(kind: str, name: str, value: Any) -> None:
    """Let configs use `value` under this name. Call it as your module is imported."""
    if kind not in _REGISTRIES:
        raise InputError(f"register: the kind {kind!r} is not one of {', '.join(_REGISTRIES)}.")
    if kind == "format" and value.name != name:
        raise InputError(f"register: the format {value.name!r} must be registered under that name, not as {name!r}.")
    _REGISTRIES[kind].add(name, value)
    if kind != "callback":  # A callback cannot change what a step computes.
        SOURCE_HASHES[kind, name] = source_hash(value, sys._getframe(1).f_code.co_filename)
