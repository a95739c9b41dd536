"""Sketches a step's schedule from the config alone, on the same timeline that `compile` uses for XLA's schedule.

It needs no compiler, so `plan` can estimate a speed with it and `--suggest` can try thousands of layouts. The counts of
bytes and kernels come from XLA's programs, and `make gpu-compile` checks that the two estimates agree.
"""

import itertools
import math
from typing import NamedTuple

from longstride.tools.compile.rates import Rates, Transfer
from longstride.tools.compile.timeline import Timeline
from longstride.trainer.config import Config
from longstride.trainer.config.model import ModelConfig
from longstride.trainer.costs import size
from longstride.trainer.costs.expert_load import expert_work
from longstride.trainer.costs.memory import Remat, StepMemory, width_of
from longstride.trainer.costs.weight_groups import muon_flops
from longstride.trainer.kernels.cudnn_limits import Call
from longstride.trainer.kernels.kept import ATTENDED, DELTA_RESULT, DELTA_STATES
from longstride.trainer.model import slots
from longstride.trainer.model.layer_kinds import visible_scores
from longstride.trainer.model.weight import Activation
from longstride.trainer.parallel.axes import GATHERED_AXES, devices_along

_ACTIVATION_PASSES = 5
"""How often the kernels between the matmuls read or write each activation, over both passes."""
_FP8_PASSES, _LOGIT_PASSES = 5, 5
"""The same count for casts to fp8, and for each logit."""
_ROUTED_PASSES = (3.1, 5.2)
"""The same count for a token on its way to an expert and back, in the forward and the backward pass."""
_GATHERED_COST = 1.5
"""The factor on those passes if the tokens were all-gathered. An all-to-all doubles them."""
_UPDATE_BYTES = 40
"""Bytes of memory traffic for each weight in the optimizer's update."""
_SCORE_BYTES = (28, 44)
"""Bytes of traffic for each attention score in the forward and the backward pass, without cuDNN."""
_CHUNK_BYTES = 12
"""Bytes of traffic for each input element of a chunk of attention's backward pass."""
_KERNELS = 12
"""The kernels in a sublayer's forward pass, besides its matmuls. Its backward pass has twice as many."""
_DELTA_PASSES = 140
"""The time of the delta rule's many small kernels in the forward pass, in reads of its values."""


class _Sublayer(NamedTuple):
    """A sublayer's collectives and compute, in one pass over one chunk of rows."""

    before: list[Transfer]
    seconds: dict[str, float]
    after: list[Transfer]
    weight_gradients: float
    """The seconds of matmuls that no collective waits for. XLA runs them after the collectives have started."""


class Declared(NamedTuple):
    """What a sublayer declares."""

    flops: int
    matrices: list[int]
    activations: dict[str, Activation]
    has_experts: bool
    mixes_tokens: bool


Kinds = list[tuple[float, list[Declared]]]
"""For each kind of layer, its share of the layers and its sublayers."""


def sublayer_parts(model: ModelConfig, seq_len: int) -> Kinds:
    def declared(model: ModelConfig, slot: slots.Slot) -> Declared:
        part = slot.part(model)
        named = part.activations(seq_len)
        if slot is slots.ATTENTION:
            named = named | {slots.RESIDUAL: size.activations_of_kind(model, seq_len)[slots.RESIDUAL]}
        matrices = [math.prod(weight.shape) for weight in part.weights().values() if weight.is_matrix]
        return Declared(part.flops(seq_len), matrices, named, part.idle_weights() > 0, slot.mixes_tokens(model))

    return [
        (share, [declared(kind, slot) for slot in slots.layer_slots(kind) if slot.kind != "norm"])
        for share, kind in size.main_kinds(model)
    ]


class StepSketch:
    def __init__(self, config: Config, kinds: Kinds, step: StepMemory, remat: Remat) -> None:
        self._config, self._model, self._kinds, self._step = config, config.model, kinds, step
        self._mesh, self._width = step.sizes, width_of(config.model.compute_dtype)
        self._chunks, self._tensor = step.chunks, step.sizes["tensor"]
        self._tokens, layers = step.tokens / self._chunks, sum(len(group.layers) for group in remat)
        self._again = {
            name: sum(len(group.layers) for group in remat if name not in group.keeps) / layers
            for name in step.activations
        }
        """The share of the layers that compute each activation a second time."""

    def play(self, rates: Rates) -> Timeline:
        model, step, mesh, timeline = self._model, self._step, self._mesh, Timeline()
        turns, stages = step.passes, mesh["pipeline"]
        for backward, (share, parts) in itertools.product((False, True), self._kinds):
            timeline.repeat(self._layer(rates, parts, backward).spent, share * turns * step.turns)
        logits = (1 + model.mtp_depth) * turns * step.tokens * model.padded_vocab / self._tensor
        timeline.compute("products", rates.matmul_seconds(6 * logits * model.dim, 0))
        timeline.compute("memory", rates.traffic_seconds(_LOGIT_PASSES * self._width * logits))
        own = ((model.layers + model.mtp_depth) * step.layer_weights + step.table_weights) / devices_along(
            mesh, GATHERED_AXES
        )
        summed = 2 if self._config.optimizer.reduce_dtype == "bfloat16" else 4
        once = self._collective(rates, "all-reduce", 2 * summed * own, ("data",))
        once += self._collective(rates, "all-to-all", (self._operand + 4) * own, ("pipeline",))
        # A stage gathers all its layers when the step begins. Other loops wait only for the first and the last.
        layers, axes = (step.stage_layers, ("fsdp", "context")) if stages > 1 else (1, GATHERED_AXES)
        for weights, along, calls in (
            (step.table_weights, GATHERED_AXES, 1),
            (layers * step.layer_weights, axes, layers),
        ):
            once += self._collective(rates, "all-gather", self._operand * weights, along, calls)
            once += self._scatter(rates, weights, along, calls)
        timeline.wait(timeline.now + sum(transfer.seconds for transfer in once))
        timeline.compute("memory", rates.traffic_seconds(_UPDATE_BYTES * own))
        if self._config.optimizer.kind == "muon":
            timeline.compute("products", muon_flops(self._config, math.prod(mesh.values())) / rates.products)
        return timeline

    @property
    def _operand(self) -> int:
        return 1 if self._model.fp8 and not self._model.experts else self._width

    def _layer(self, rates: Rates, parts: list[Declared], backward: bool) -> Timeline:
        """One layer in one pass. A chunk's collectives overlap the other chunk's matmuls, and FSDP's overlap both."""
        timeline, weights = Timeline(), self._step.layer_weights

        def start(transfers: list[Transfer]) -> float:
            return max((timeline.start(each, each.on_network) for each in transfers), default=0.0)

        sublayers = [self._sublayer(rates, part, backward) for part in parts[:: -1 if backward else 1]]
        if self._mesh["pipeline"] > 1:
            sent = self._tokens * self._model.dim * self._width / self._tensor
            hop = [rates.transfer("collective-permute", sent, self._mesh, ("pipeline",))]
            timeline.wait(start(hop) if self._chunks == 1 else 0)
            whole_layer = hop * 2 * (self._chunks > 1)
        else:
            whole_layer = self._collective(rates, "all-gather", self._operand * weights, GATHERED_AXES)
            if backward:
                whole_layer += self._scatter(rates, weights, GATHERED_AXES, 1)
        ready = [start(sublayers[0].before) for _ in range(self._chunks)]
        arrives = start(whole_layer)
        for sublayer, following in zip(sublayers, [*(each.before for each in sublayers[1:]), []], strict=True):
            for chunk in range(self._chunks):
                timeline.wait(ready[chunk])
                for part, seconds in sublayer.seconds.items():
                    timeline.compute(part, seconds)
                ready[chunk] = start(sublayer.after + following)
                timeline.compute("products", sublayer.weight_gradients)
        timeline.wait(max(arrives, *ready))
        return timeline

    def _sublayer(self, rates: Rates, part: Declared, backward: bool) -> _Sublayer:
        model, step, tokens, width = self._model, self._step, self._tokens / self._tensor, self._width
        named, tokens = part.activations, tokens * (step.row_padding if part.mixes_tokens else 1)
        scores = named[ATTENDED].flops if ATTENDED in named else 0
        again = sum(self._again[name] * each.flops for name, each in named.items() if name != ATTENDED)
        flops = tokens * ((1 + backward) * (part.flops - scores) + backward * again)
        weights = sum(part.matrices) / self._tensor / (self._mesh["expert"] if part.has_experts else 1)
        fp8, kernels = model.fp8 and not part.has_experts, len(part.matrices) * (1 + backward)
        work, kind = expert_work(model.experts, step, rates.expert_spread), "fp8_products" if fp8 else "products"
        if model.experts and part.has_experts:
            flops *= work.rounds * work.rows * work.in_use / (self._tokens * model.experts.active)
            kind = "grouped_products"
        products = rates.matmul_seconds(flops, weights * (self._operand + 8 * backward), kind, kernels)
        late = backward * products * (part.flops - scores) / (2 * (part.flops - scores) + again or 1)
        passed = (_ACTIVATION_PASSES + _FP8_PASSES * fp8) * sum(each.width for each in named.values())
        moved = tokens * width * passed * (1 + backward) / 3
        moved += backward * (self._tensor > 1) * self._tokens * 3 * model.dim  # Summing the gathered input's gradient.
        seconds = {"products": products - late, "memory": rates.traffic_seconds(moved, _KERNELS * (1 + backward))}
        along_tensor = self._collective(rates, "all-gather", self._tokens * model.dim * width, ("tensor",))
        before, after = along_tensor * (1 + backward), list(along_tensor)
        if part.mixes_tokens:
            rows = self._collective(rates, "all-to-all", tokens * self._tensor * model.dim * width, ("context",))
            before, after = before + rows, after + rows
        if DELTA_STATES in named:
            runs = 3 + max(self._again[DELTA_RESULT], self._again[DELTA_STATES]) if backward else 1
            seconds["memory"] += rates.traffic_seconds(runs * _DELTA_PASSES * tokens * width * named["v"].width)
            both_ways = tokens * width * sum(named[name].width for name in "qkvz")  # The result is as wide as z.
            before += self._collective(rates, "all-to-all", both_ways, ("context",), 6)
        if scores:
            seconds["attention"] = self._attention(rates, backward)
            call = step.attention
            each_head = call.rows * call.queries * call.head_dim * width
            inward = self._collective(
                rates, "all-to-all", each_head * (call.heads + 2 * call.kv_heads), ("context",), 3
            )
            outward = self._collective(rates, "all-to-all", each_head * call.heads, ("context",))
            before += inward + outward * backward
            after += inward if backward else outward
        if model.experts and part.has_experts:
            devices, size = self._mesh["expert"], self._tokens * model.dim * width
            if model.experts.dispatch_among(devices) == "all_gather":
                exchange, passes = self._collective(rates, "all-gather", devices * size, ("expert",)), _GATHERED_COST
            else:
                sent = work.rounds * model.experts.exchange_capacity * model.experts.active * size
                exchange, passes = self._collective(rates, "all-to-all", sent, ("expert",)), 2
            before, after = before + exchange * (1 + backward), after + exchange
            routed = work.rounds * work.rows * model.dim * width * (passes if exchange else 1)
            seconds["memory"] += rates.traffic_seconds(_ROUTED_PASSES[backward] * routed)
        return _Sublayer(before, seconds, after, late)

    def _attention(self, rates: Rates, backward: bool) -> float:
        call, seconds = self._step.attention, 0.0
        for window, layers in self._step.windows.items():
            seen = visible_scores(call.queries, window) / call.queries / 2
            forward = self._kernel(rates, call, seen, backward=False)
            both = self._attention_backward(rates, seen, window) + self._again[ATTENDED] * forward
            seconds += (
                (both if backward else forward * (1 + bool(self._config.optimizer.qk_clip)))
                * layers
                / self._model.layers
            )
        return seconds

    def _attention_backward(self, rates: Rates, seen: float, window: int | None) -> float:
        call, step = self._step.attention, self._step
        if not (chunk := step.uses_cudnn and call.chunk(step.generation, self._config.xla.deterministic, window)):
            return self._kernel(rates, call, seen, backward=True)
        (within, earlier), near = call.chunked(chunk, window), min(seen, chunk / 2)
        kernels = self._kernel(rates, within, near, True) + self._kernel(rates, earlier, seen - near, True)
        numbers = call.rows * call.head_dim * (earlier.keys * call.kv_heads + chunk * call.heads)
        return math.ceil(call.queries / chunk) * (kernels + rates.traffic_seconds(_CHUNK_BYTES * numbers, 2 * _KERNELS))

    def _kernel(self, rates: Rates, call: Call, seen: float, backward: bool) -> float:
        if self._step.uses_cudnn:
            return rates.attention_seconds(call, seen, backward)
        moved = _SCORE_BYTES[backward] * call.rows * call.heads * call.queries * seen
        return rates.matmul_seconds(call.flops(seen, backward), 0) + rates.traffic_seconds(moved)

    def _scatter(self, rates: Rates, weights: float, axes: tuple[str, ...], calls: int) -> list[Transfer]:
        dtype = self._config.optimizer.reduce_dtype
        kind = "all-to-all" if dtype == "mixed" else "reduce-scatter"
        return self._collective(rates, kind, width_of(dtype) * weights, axes, calls)

    def _collective(
        self, rates: Rates, kind: str, whole: float, axes: tuple[str, ...], calls: int = 1
    ) -> list[Transfer]:
        """A collective over `whole` bytes in all. Empty if there is only one device along `axes`."""
        if (devices := devices_along(self._mesh, axes)) == 1:
            return []
        return [rates.transfer(kind, whole * (1 - 1 / devices), self._mesh, axes, calls)]
