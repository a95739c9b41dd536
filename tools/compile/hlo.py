"""Reads the text of a compiled program: which collectives one step runs, how often, and among which devices."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

_ARRAY = re.compile(r"\b(pred|[a-z]+\d+\w*)\[([\d,]*)\]")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%\S+ = (?P<result>.*?) (?P<opcode>[\w-]+)\((?P<operands>[^)]*)\)(?P<rest>.*)")
_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_KINDS = ("all-gather", "reduce-scatter", "all-reduce", "all-to-all", "collective-permute", "collective-broadcast")
_CALLERS = ("while", "call", "conditional", "async-start")


@dataclass(frozen=True, order=True)
class Array:
    bytes: int
    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Collective:
    """All of a step's collectives of one kind and dtype along the same axes."""

    kind: str
    dtype: str
    axes: tuple[str, ...]
    devices: int
    calls: int
    bytes: int
    """Of the whole arrays: after a gather, or before a scatter."""
    largest: int
    """The bytes of the largest of those arrays."""

    @property
    def bytes_sent(self) -> int:
        """By each device, round a ring."""
        return (2 if self.kind == "all-reduce" else 1) * self.bytes * (self.devices - 1) // self.devices


def collectives(text: str, mesh: Mapping[str, int]) -> list[Collective]:
    """Those that move the most come first."""
    calls: Counter[tuple[str, str, tuple[str, ...], int]] = Counter()
    moved, largest = calls.copy(), calls.copy()
    for instruction, times in _executed(text):
        if (kind := instruction["opcode"].removesuffix("-start")) not in _KINDS:
            continue
        group = _first_group(instruction["rest"], math.prod(mesh.values()))
        places = np.unravel_index(group, tuple(mesh.values()))
        axes = tuple(axis for axis, place in zip(mesh, places, strict=True) if len(set(place)) > 1)
        # An asynchronous collective's result lists its operands first.
        results = _arrays(instruction["result"])[-instruction["operands"].count("%") :]
        for dtype in {array.dtype for array in results}:
            key = (kind, dtype, axes, len(group))
            sizes = [a.bytes * (len(group) if kind == "reduce-scatter" else 1) for a in results if a.dtype == dtype]
            calls[key] += times
            moved[key] += times * sum(sizes)
            largest[key] = max(largest[key], *sizes)
    return [Collective(*key, calls[key], size, largest[key]) for key, size in moved.most_common()]


def arrays_in_memory(text: str) -> list[Array]:
    """Each distinct shape that a device stores, largest first. What lives only inside a fused kernel is left out."""
    return sorted(
        {array for instruction, _ in _executed(text) for array in _arrays(instruction["result"])}, reverse=True
    )


def _executed(text: str) -> Iterator[tuple[re.Match[str], int]]:
    """Each instruction outside fusions, and how often a step runs it. Both sides of a conditional count."""
    bodies: dict[str, list[re.Match[str]]] = {}
    name = entry = ""
    for line in text.splitlines():
        if header := _COMPUTATION.match(line):
            name, entry = header[2], header[2] if header[1] else entry
        elif instruction := _INSTRUCTION.match(line):
            bodies.setdefault(name, []).append(instruction)

    def callees(attributes: str) -> list[str]:
        return [name for name in re.findall(r"%([\w.-]+)", attributes) if name in bodies]

    def constants(name: str) -> Iterator[int]:
        for instruction in bodies[name]:
            if instruction["opcode"] == "constant":
                yield int(instruction["operands"])
            for callee in callees(instruction["rest"]):
                yield from constants(callee)

    def trips(loop: str) -> int:
        if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop):
            return int(known[1])
        # XLA loses the count of some loops that it pipelines. They run from 0 to the bound in their condition.
        return max(constants(callees(loop.partition("condition=")[2])[0]))

    def walk(name: str, times: int) -> Iterator[tuple[re.Match[str], int]]:
        for instruction in bodies[name]:
            yield instruction, times
            opcode, rest = instruction["opcode"], instruction["rest"]
            for callee in callees(rest) if opcode in _CALLERS else ():
                yield from walk(callee, times * (trips(rest) if opcode == "while" else 1))

    return walk(entry, 1)


def _arrays(result: str) -> list[Array]:
    arrays = []
    for dtype, sizes in _ARRAY.findall(result):
        shape = tuple(_numbers(sizes))
        bits = 8 if dtype == "pred" else _numbers(dtype)[0]
        arrays.append(Array(math.prod(shape) * bits // 8, dtype, shape))
    return arrays


def _first_group(attributes: str, devices: int) -> list[int]:
    """The devices that device 0 works with. XLA writes groups as lists, as a transposed range, or as a mesh's axes."""
    if listed := re.search(r"(?:replica_groups|source_target_pairs)=\{\{([\d,]+)\}", attributes):
        return _numbers(listed[1])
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
    shape, _, order = map(_numbers, text.partition("T"))
    return np.arange(math.prod(shape)).reshape(shape).transpose(order or range(len(shape))).ravel()


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]
