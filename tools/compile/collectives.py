"""Which collectives a compiled step runs, how often, and among which devices."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from longstride.tools.compile.hlo import Instruction, Module, numbers

RINGS = ("all-gather", "reduce-scatter", "all-reduce")
_KINDS = (*RINGS, "all-to-all", "collective-permute", "collective-broadcast")


@dataclass(frozen=True)
class Collective:
    """Collectives of one kind and dtype along the same axes."""

    kind: str
    dtype: str
    axes: tuple[str, ...]
    devices: int
    calls: int
    bytes: int
    """The size of the whole arrays: after an all-gather, or before a reduce-scatter."""
    largest: int
    """The bytes of the largest of those arrays."""

    @property
    def bytes_sent(self) -> int:
        """What each device sends."""
        if self.kind == "collective-permute":
            return self.bytes
        return (2 if self.kind == "all-reduce" else 1) * self.bytes * (self.devices - 1) // self.devices


def launched_by(instruction: Instruction, mesh: Mapping[str, int]) -> list[Collective]:
    """The collectives that an instruction launches, if any: one for each dtype that it moves."""
    if (kind := instruction.opcode.removesuffix("-start")) not in _KINDS:
        return []
    group = _first_group(instruction.attributes, math.prod(mesh.values()))
    places = np.unravel_index(group, tuple(mesh.values()))
    axes = tuple(axis for axis, place in zip(mesh, places, strict=True) if len(set(place)) > 1)
    sizes: dict[str, list[int]] = {}
    # An asynchronous collective's result lists its operands first.
    for array in instruction.results[-instruction.arguments.count("%") :]:
        sizes.setdefault(array.dtype, []).append(array.bytes * (len(group) if kind == "reduce-scatter" else 1))
    return [Collective(kind, dtype, axes, len(group), 1, sum(each), max(each)) for dtype, each in sizes.items()]


def collectives(module: Module, mesh: Mapping[str, int]) -> list[Collective]:
    """All the collectives of a step, with those that move the most bytes first."""
    calls: Counter[tuple[str, str, tuple[str, ...], int]] = Counter()
    moved, largest = calls.copy(), calls.copy()
    for instruction, times in module.executed():
        for each in launched_by(instruction, mesh):
            key = (each.kind, each.dtype, each.axes, each.devices)
            calls[key] += times
            moved[key] += times * each.bytes
            largest[key] = max(largest[key], each.largest)
    return [Collective(*key, calls[key], size, largest[key]) for key, size in moved.most_common()]


def _first_group(attributes: str, devices: int) -> list[int]:
    """The devices that device 0 works with. XLA writes groups as lists, as a transposed range, or as a mesh's axes."""
    if listed := re.search(r"(?:replica_groups|source_target_pairs)=\{\{([\d,]+)\}", attributes):
        return numbers(listed[1])
    if ranged := re.search(r"replica_groups=\[\d+,(\d+)\]<=(\[[\d,]+\](?:T\([\d,]+\))?)", attributes):
        return [int(device) for device in _transposed_range(ranged[2])[: int(ranged[1])]]
    if meshed := re.search(r"replica_groups=mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{([^:]*?)\}", attributes):
        axes = re.findall(r"('\w+')=(\d+)", meshed[1])
        order = _transposed_range(meshed[2] or f"[{devices}]").reshape([int(size) for _, size in axes])
        return [int(device) for device in order[tuple(slice(None) if a in meshed[3] else 0 for a, _ in axes)].ravel()]
    if "replica_groups={}" in attributes:
        return list(range(devices))
    raise ValueError(f"this version of XLA writes device groups in a new way: {attributes[:200]}")


def _transposed_range(text: str) -> np.ndarray:
    """`[4,2]T(1,0)` is 0 to 7 as a 4 x 2 matrix, read by columns."""
    shape, _, order = map(numbers, text.partition("T"))
    return np.arange(math.prod(shape)).reshape(shape).transpose(order or range(len(shape))).ravel()
