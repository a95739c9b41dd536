"""Parses a compiled program's HLO text: its instructions, and how often one step runs each."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from longstride.trainer.costs.expert_load import ExpertWork
from longstride.trainer.kernels.expert_tiles import EXCHANGE_LOOP

_ARRAY = re.compile(r"\b(pred|[a-z]+\d+\w*)\[([\d,]*)\]")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%(\S+) = (.*?) ([\w-]+)\(([^)]*)\)(.*)")
_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_NAME = re.compile(r"%([\w.-]+)")
_CALLERS = ("while", "call", "conditional", "async-start")


@dataclass(frozen=True, order=True)
class Array:
    bytes: int
    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Instruction:
    computation: str
    is_root: bool
    name: str
    results: list[Array]
    opcode: str
    arguments: str
    attributes: str

    @property
    def bytes(self) -> int:
        return sum(array.bytes for array in self.results)


class Module:
    def __init__(self, text: str) -> None:
        self.experts = ExpertWork()
        """The expected work of the experts. It depends on the data, so the program does not show it."""
        self._bodies: dict[str, dict[str, Instruction]] = {}
        name = self.entry = ""
        for line in text.splitlines():
            if header := _COMPUTATION.match(line):
                name, self.entry = header[2], header[2] if header[1] else self.entry
            elif found := _INSTRUCTION.match(line):
                instruction = Instruction(name, bool(found[1]), found[2], _arrays(found[3]), *found.group(4, 5, 6))
                self._bodies.setdefault(name, {})[instruction.name] = instruction

    def body(self, computation: str) -> list[Instruction]:
        """A computation's instructions, in the order in which XLA has scheduled them."""
        return list(self._bodies[computation].values())

    def operands(self, instruction: Instruction) -> list[Instruction]:
        return [self._bodies[instruction.computation][name] for name in _NAME.findall(instruction.arguments)]

    def callees(self, instruction: Instruction) -> list[str]:
        return [name for name in _NAME.findall(instruction.attributes) if name in self._bodies]

    def calls(self, instruction: Instruction) -> list[tuple[str, int]]:
        """The unfused computations that an instruction runs, and how often. Both sides of a conditional count."""
        times = self._trips(instruction) if instruction.opcode == "while" else int(instruction.opcode in _CALLERS)
        return [(callee, times) for callee in self.callees(instruction) if times]

    def executed(self, computation: str | None = None, times: int = 1) -> Iterator[tuple[Instruction, int]]:
        """Each instruction outside fusions, and how often a step runs it."""
        for instruction in self.body(computation or self.entry):
            yield instruction, times
            for callee, trips in self.calls(instruction):
                yield from self.executed(callee, times * trips)

    def host_waits(self, instruction: Instruction) -> int:
        """The host waits to read a conditional's choice, and the condition of a loop of unknown length."""
        if instruction.opcode == "while" and "known_trip_count" not in instruction.attributes:
            return self._trips(instruction) + 1
        return int(instruction.opcode == "conditional")

    def arrays_in_memory(self) -> list[Array]:
        """Each distinct shape that a device stores, largest first. What lives only inside a fusion is left out."""
        return sorted({array for instruction, _ in self.executed() for array in instruction.results}, reverse=True)

    def _trips(self, loop: Instruction) -> int:
        if re.search(rf'{EXCHANGE_LOOP}\)*/while"', loop.attributes):
            return self.experts.rounds - 1
        if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.attributes):
            return int(known[1])
        # XLA loses the count of some loops that it pipelines. They run from 0 to the bound in their condition.
        return max(self._constants(_NAME.findall(loop.attributes.partition("condition=")[2])[0]))

    def _constants(self, computation: str) -> Iterator[int]:
        for instruction in self.body(computation):
            if instruction.opcode == "constant":
                yield int(instruction.arguments)
            for callee in self.callees(instruction):
                yield from self._constants(callee)


def numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _arrays(result: str) -> list[Array]:
    arrays = []
    for dtype, sizes in _ARRAY.findall(result):
        shape = tuple(numbers(sizes))
        bits = 8 if dtype == "pred" else numbers(dtype)[0]
        arrays.append(Array(math.prod(shape) * bits // 8, dtype, shape))
    return arrays
