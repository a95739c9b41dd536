"""Estimates a compiled step's time, by running through XLA's schedule on a simulated timeline."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from longstride.tools.compile.collectives import launched_by
from longstride.tools.compile.hlo import Instruction, Module, numbers
from longstride.tools.compile.rates import Rates
from longstride.tools.compile.timeline import Timeline
from longstride.trainer.kernels.cudnn_limits import WHOLE_ROW, Call
from longstride.trainer.kernels.expert_tiles import GROUPED_CALLS, multiplications
from longstride.trainer.kernels.fp8 import CUBLAS_CALL
from longstride.trainer.model.layer_kinds import visible_scores

_FUSIONS = ("fusion", "fusion-start")
_COPIES = ("copy", "copy-start", "transpose", "slice", "dynamic-slice")


@dataclass(frozen=True)
class Kernel:
    """A step's totals for the kernels that have the same name and the same result shapes."""

    name: str
    calls: int
    bytes: int


class Attention(NamedTuple):
    """One of cuDNN's calls."""

    call: Call
    is_backward: bool
    seen: float
    """The keys that a query sees on average, if each row is one document."""
    workspace: int

    @property
    def flops(self) -> float:
        return self.call.flops(self.seen, self.is_backward)


def memory_traffic(module: Module) -> list[Kernel]:
    """The bytes moved by all kernels other than matmuls and attention, with those that move the most first."""
    calls: Counter[str] = Counter()
    moved = calls.copy()
    for instruction, times in module.executed():
        if size := _bytes_moved(module, instruction):
            results = instruction.results[-2:-1] if instruction.opcode == "fusion-start" else instruction.results[:3]
            name = " ".join([instruction.name.partition(".")[0], *map(str, results)])
            calls[name] += times
            moved[name] += times * size
    return [Kernel(name, calls[name], size) for name, size in moved.most_common()]


def product_flops(module: Module) -> Counter[str]:
    """A step's FLOPs by kind: `fp8_products`, the experts' `grouped_products`, other `products`, and `attention`."""
    total: Counter[str] = Counter()
    for instruction, times in module.executed():
        total.update({kind: times * flops for kind, flops in _flops(module, instruction).items()})
    return total


def host_waits(module: Module) -> int:
    """How often in a step the host has to wait for the GPU, to learn what to launch next."""
    return sum(times * module.host_waits(instruction) for instruction, times in module.executed())


def largest_workspace(module: Module) -> int:
    """The most scratch memory that one of cuDNN's calls needs."""
    return max((found.workspace for each, _ in module.executed() if (found := attention(module, each))), default=0)


def play(module: Module, mesh: Mapping[str, int], rates: Rates, computation: str | None = None) -> Timeline:
    """Simulates a computation. An asynchronous copy advances only during matmuls and attention, when memory is idle."""
    timeline, ends = Timeline(), defaultdict[str, float](float)
    copying: dict[str, float] = {}
    for instruction in module.body(computation or module.entry):
        inside = module.body(module.callees(instruction)[0]) if instruction.opcode == "async-start" else [instruction]
        if launched := [each for one in inside for each in launched_by(one, mesh)]:
            transfer = rates.transfer(launched[0].kind, sum(c.bytes_sent for c in launched), mesh, launched[0].axes)
            # XLA gives the collectives within an NVLink domain a stream of their own, if it was asked to.
            stream = any("DOMAIN_SCALE_UP" in each.attributes for each in (instruction, *inside))
            ends[instruction.name] = timeline.start(transfer, stream)
        else:
            for callee, times in module.calls(instruction):
                timeline.repeat(play(module, mesh, rates, callee).spent, times)
            timeline.wait(timeline.now + module.host_waits(instruction) * rates.host_wait_seconds, "host")
        moving = rates.traffic_seconds(size) if (size := _bytes_moved(module, instruction)) else 0.0
        if instruction.opcode.endswith("-start"):
            copying |= {instruction.name: moving} if moving else {}
        else:
            awaited = module.operands(instruction)[0] if instruction.opcode.endswith("-done") else instruction
            timeline.wait(ends[awaited.name])
            timeline.compute("memory", copying.pop(awaited.name, 0.0) + moving)
        part, seconds = _busy(module, instruction, rates)
        timeline.compute(part, seconds)
        for name, left in copying.items():
            copying[name], seconds = max(0.0, left - seconds), max(0.0, seconds - left)
    return timeline


def attention(module: Module, instruction: Instruction) -> Attention | None:
    if not (found := re.search(r'custom_call_target="\w*\$fmha\w*?(Backward)?"', instruction.attributes)):
        return None
    (rows, queries, heads, head_dim), keys = (each.results[0].shape for each in module.operands(instruction)[:2])
    window, slots = (
        int(setting[1]) if (setting := re.search(rf"{name}\W+(\d+)", instruction.attributes)) else 0
        for name in ("sliding_window_length", "max_seg_per_batch")
    )
    if "CAUSAL" in instruction.attributes:
        seen = visible_scores(queries, window) / 2 / queries
    else:
        seen = (keys[1] - queries) / 2 if WHOLE_ROW in instruction.attributes else keys[1]
    call = Call(rows, slots or 1, queries, keys[1], heads, keys[2], head_dim)
    return Attention(call, bool(found[1]), seen, instruction.results[-1].bytes)


def _busy(module: Module, instruction: Instruction, rates: Rates) -> tuple[str, float]:
    """For a matmul or a call of attention: which part of the timeline it counts in, and its seconds."""
    if found := attention(module, instruction):
        return "attention", rates.attention_seconds(found.call, found.seen, found.is_backward)
    if not (flops := _flops(module, instruction)):
        return "products", 0.0
    inner = module.body(module.callees(instruction)[0]) if instruction.opcode in _FUSIONS else [instruction]
    matmuls = [each for each in inner if _flops(module, each)]
    size = sum(each.results[0].bytes for matmul in matmuls for each in (matmul, *module.operands(matmul)))
    return "products", rates.matmul_seconds(flops.total(), size, next(iter(flops)))


def _flops(module: Module, instruction: Instruction) -> Counter[str]:
    if instruction.opcode in _FUSIONS:
        return sum((_flops(module, inner) for inner in module.body(module.callees(instruction)[0])), Counter())
    if instruction.opcode not in ("dot", "custom-call"):
        return Counter()
    if cudnn := attention(module, instruction):
        return Counter(attention=round(cudnn.flops))
    found = re.search(r'custom_call_target="(.*?)"', instruction.attributes)
    if found and found[1].startswith("mosaic_gpu"):
        name = next(name for name in GROUPED_CALLS if name in instruction.attributes)
        shapes = [each.results[0].shape for each in (*module.operands(instruction), instruction)]
        return Counter(
            grouped_products=round(2 * module.experts.in_use * multiplications(name, shapes[:-1], shapes[-1]))
        )
    if found and not found[1].startswith("__cublas"):
        return Counter()
    summed = re.search(r'lhs_contracting_dim\w*(?:":\[|=\{)([^\]}]*)', instruction.attributes)
    left = module.operands(instruction)[0].results[0].shape
    depth = math.prod(left[axis] for axis in numbers(summed[1] if summed else ""))
    kind = "fp8_products" if found and found[1] == CUBLAS_CALL else "products"
    return Counter({kind: 2 * depth * math.prod(instruction.results[0].shape)})


def _bytes_moved(module: Module, instruction: Instruction) -> int:
    """A fusion reads only what it slices out of an operand, and writes only what it updates in place."""
    if instruction.opcode in _COPIES:
        return 2 * instruction.results[0].bytes
    if instruction.opcode not in _FUSIONS or _flops(module, instruction):
        return 0
    body, users = module.body(module.callees(instruction)[0]), defaultdict(list)
    for inner in body:
        for place, operand in enumerate(module.operands(inner)):
            users[operand.name].append((inner, place))

    def read(value: Instruction) -> int:
        total = 0
        for user, place in users[value.name]:
            if user.opcode == "bitcast":
                total += read(user)
            elif user.opcode == "convert":
                total += read(user) * value.bytes // user.bytes
            elif place == 0 and user.opcode in ("slice", "dynamic-slice", "gather"):
                total += user.bytes
            elif place == 0 and user.opcode in ("dynamic-update-slice", "scatter"):
                total += written(user) if user.opcode == "scatter" else 0
            else:
                return value.bytes
        return value.bytes if value.is_root else min(total, value.bytes)

    def written(value: Instruction) -> int:
        operands = module.operands(value)
        if value.opcode in ("tuple", "bitcast"):
            return sum(map(written, operands))
        update = {"dynamic-update-slice": 1, "scatter": -1}.get(value.opcode)
        return value.bytes if update is None else operands[update].bytes

    return sum(read(inner) for inner in body if inner.opcode == "parameter") + sum(
        written(i) for i in body if i.is_root
    )
