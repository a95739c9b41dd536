"""Restores two checkpoints a piece at a time, on one CPU, and says how they differ, part by part."""

import contextlib
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from longstride.data.base.errors import InputError
from longstride.trainer.checkpoint.format.fingerprint import add, to_hex
from longstride.trainer.checkpoint.format.pieces import PieceReader, check_fingerprint, piece_fingerprint
from longstride.trainer.checkpoint.format.stored import (
    BEGINNING_ITEM,
    CODE_ITEM,
    MILESTONE_ITEM,
    SAFEGUARDS_ITEM,
    StoredStep,
)
from longstride.trainer.config import Config
from longstride.trainer.config.changes import Change, differences
from longstride.trainer.config.foreign import as_recorded
from longstride.trainer.optimizer import adamw

_PART_OF_ARRAY = {
    "params": "weights",
    **adamw.LABELS,
    "key": "random key",
    "loss_scale": "loss scale",
    "steps_at_scale": "loss scale",
}
_PART_OF_ITEM = {"progress": "step", "iterator": "data position", "recipe": "data position"}
_ORDER = ("weights", *adamw.LABELS.values(), "schedule", "random key", "loss scale", "data position")
_RECORDS = (MILESTONE_ITEM, BEGINNING_ITEM, CODE_ITEM, SAFEGUARDS_ITEM)
"""Items that record how a state came about. They are not part of the state."""
_TILE = 1 << 18
"""Elements that are widened to 64 bits at a time."""


@dataclass(frozen=True)
class ArrayDifference:
    name: str
    elements: int
    differing: int
    """Elements whose bits differ."""
    beyond_tolerance: int
    max_absolute: float
    max_relative: float
    """Relative to the larger of the two values."""


@dataclass
class ComparedPart:
    name: str
    arrays: list[ArrayDifference] = field(default_factory=list)
    values: list[Change] = field(default_factory=list)
    """Differences of shape, of type, or within a JSON item."""
    identical: bool = True
    within_tolerance: bool = True


@dataclass(frozen=True)
class Comparison:
    parts: list[ComparedPart]
    incidental: list[Change]
    """Differences that have no bearing on training, such as paths and the mesh."""

    @property
    def identical(self) -> bool:
        return all(part.identical for part in self.parts)

    @property
    def within_tolerance(self) -> bool:
        return all(part.within_tolerance for part in self.parts)

    def to_json(self) -> dict[str, Any]:
        return {"identical": self.identical, "within_tolerance": self.within_tolerance} | asdict(self)


def compare(a: StoredStep, b: StoredStep, rtol: float = 0.0, atol: float = 0.0) -> Comparison:
    """Floats x and y are within tolerance if |x - y| <= atol + rtol * max(|x|, |y|); with no tolerance, if their bits
    are equal. Both sides are checked against their fingerprints as they are read, and DamageError is raised if not."""
    parts: dict[str, ComparedPart] = {}
    incidental = []

    def part(name: str) -> ComparedPart:
        return parts.setdefault(name, ComparedPart(name))

    readers = PieceReader(a), PieceReader(b)
    for name in a.arrays | b.arrays:
        into = part(_PART_OF_ARRAY.get(top := name.partition("/")[0], top))
        layouts = [_layout(stored, name) for stored in (a, b)]
        if layouts[0] != layouts[1]:
            into.values.append(Change(name, *layouts))
            into.identical = into.within_tolerance = False
        elif (found := _compare_array(name, *readers, rtol, atol)).differing:
            into.arrays.append(found)
            into.identical = False
            into.within_tolerance &= not found.beyond_tolerance
    for name in a.item_hashes | b.item_hashes:
        into = ComparedPart(name) if name in _RECORDS else part(_PART_OF_ITEM.get(name, name))
        for change in differences(_item(a, name), _item(b, name)):
            named = Change(f"{name}.{change.key}" if name != "config" else change.key, change.before, change.after)
            if _is_incidental(name, change):
                incidental.append(named)
                continue
            into.values.append(named)
            into.identical = False
            into.within_tolerance &= name != "config" and _close(change, rtol, atol)
    order = {name: place for place, name in enumerate(_ORDER)}
    return Comparison(sorted(parts.values(), key=lambda found: order.get(found.name, len(order))), incidental)


def _item(stored: StoredStep, name: str) -> Any:
    """Reads an item. A stored config gets the defaults of the keys that were added after it was saved."""
    item = stored.item(name) if name in stored.item_hashes else None
    with contextlib.suppress(InputError):  # A user's own loop may save anything under this name.
        return as_recorded(item, stored.location).model_dump(mode="json") if name == "config" else item
    return item


def _is_incidental(item: str, change: Change) -> bool:
    """Whether a difference has no bearing on training. Data and length count through the recipe and the schedule."""
    if item == "config":
        return not change.alters_trajectory or change.key.partition(".")[0] not in Config.model_fields
    if item == "recipe":  # Where the files lay, and how they were last checked.
        return bool(re.fullmatch(r"stocks\..*\.(files\.root|(files\.(stamps|checksums)|in_text)\.\d+)", change.key))
    return item in _RECORDS or (item == "tokenizer" and change.key in ("location", "name", "file"))


def _close(change: Change, rtol: float, atol: float) -> bool:
    floats = isinstance(change.before, float) and isinstance(change.after, float)
    return floats and math.isclose(change.before, change.after, rel_tol=rtol, abs_tol=atol)


def _layout(stored: StoredStep, name: str) -> str:
    record = stored.arrays.get(name)
    return f"{record.dtype}{list(record.shape)}" if record else "absent"


def _compare_array(name: str, a: PieceReader, b: PieceReader, rtol: float, atol: float) -> ArrayDifference:
    differing = beyond = 0
    max_absolute = max_relative = 0.0
    for x, y in _differing_values(name, a, b):
        error, size = np.abs(x.astype(np.float64) - y.astype(np.float64)), np.maximum(abs(x), abs(y)).astype(np.float64)
        tolerated = (rtol or atol) and x.dtype.kind not in "iub"
        differing += x.size
        beyond += x.size - (int(np.count_nonzero(error <= atol + rtol * size)) if tolerated else 0)
        max_absolute = max(max_absolute, float(error.max()))
        max_relative = max(max_relative, float((error / np.where(size > 0, size, 1)).max()))
    return ArrayDifference(name, a.stored.arrays[name].elements, differing, beyond, max_absolute, max_relative)


def _differing_values(name: str, a: PieceReader, b: PieceReader) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    lanes: tuple[list[Sequence[int]], list[Sequence[int]]] = ([], [])
    for index in a.pieces(name):
        pieces = a.read(name, index), b.read(name, index)
        for side, piece in zip(lanes, pieces, strict=True):
            side.append(piece_fingerprint(piece, index))
        x, y = (piece.reshape(-1) for piece in pieces)
        for start in range(0, x.size, _TILE):
            some_x, some_y = x[start : start + _TILE], y[start : start + _TILE]
            if (unequal := some_x.view(f"u{x.itemsize}") != some_y.view(f"u{x.itemsize}")).any():
                yield some_x[unequal], some_y[unequal]
    for reader, side in zip((a, b), lanes, strict=True):
        check_fingerprint(reader.stored, name, to_hex(add(side)))
