"""An estimate of what a device holds during a step, and what its layers keep for the backward pass. Imports no JAX."""

import copy
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from longstride.data.packing import Packing
from longstride.trainer.config import Config
from longstride.trainer.costs.size import flops_per_token, layer_activations, main_kinds
from longstride.trainer.costs.weight_groups import optimizer_bytes
from longstride.trainer.kernels.cudnn_limits import Call, obstacle, row_slots
from longstride.trainer.kernels.kept import ATTENDED
from longstride.trainer.model.layer_kinds import layer_kinds, pipeline_block
from longstride.trainer.model.slots import all_slots, layer_weights, stored_weights, tables
from longstride.trainer.model.weight import Weight
from longstride.trainer.parallel.axes import GATHERED_AXES, MESH_AXES, Sizes, batch_parts, devices_along, passes
from longstride.trainer.parallel.gpu_specs import GPU_LOGITS
from longstride.trainer.parallel.setup import GPU_MEMORY_FRACTION


class LayerGroup(NamedTuple):
    """Neighbouring layers that keep the same activations."""

    layers: range
    keeps: frozenset[str]


Remat = tuple[LayerGroup, ...]
"""What each layer keeps. Layers are counted after any leading dense ones, which keep what the first group keeps."""


@dataclass(frozen=True)
class Memory:
    """What one device holds during a step, in bytes."""

    state: float
    gradients: float
    gathered_weights: float
    """This includes the copy of the device's own shards in the compute dtype."""
    activations: float
    logits: float
    workspace: float
    """The scratch memory of cuDNN's backward pass."""
    total: float
    available: float | None
    fits: bool | None


def checkpoint_bytes(config: Config) -> int:
    """Master weights and the optimizer's state. Low-precision weights are a cast of the masters, and are not saved."""
    weights = sum(math.prod(weight.shape) for weight in stored_weights(config.model).values())
    return 4 * weights + optimizer_bytes(config)


def estimate_memory(
    config: Config,
    sizes: Sizes,
    shapes: Sequence[tuple[int, int]],
    device_memory: float | None,
    generation: int | None = None,
) -> Memory:
    """The memory for whichever of a run's batch shapes needs the most."""
    available = device_memory and GPU_MEMORY_FRACTION * device_memory
    steps = (StepMemory(config, sizes, shape, generation) for shape in shapes)
    return max((step.estimate(step.remat(available), available) for step in steps), key=lambda memory: memory.total)


def row_chunks(sizes: Sizes, rows: int) -> int:
    """2 if layers send activations between devices: one half of the rows computes while the other half is sent."""
    return 2 if devices_along(sizes, ("tensor", "context", "expert", "pipeline")) > 1 and rows % 2 == 0 else 1


def width_of(dtype: str) -> int:
    return 4 if dtype == "float32" else 2


class StepMemory:
    """Estimates memory for a (rows, seq_len) `shape` on a mesh of `sizes`. `generation` is the compute capability."""

    def __init__(self, config: Config, sizes: Sizes, shape: tuple[int, ...], generation: int | None = None) -> None:
        model = config.model
        self._config, self._model, self.generation = config, model, generation or 0
        self._batch, self.seq_len, self._layers = *shape, model.layers - model.leading_layers
        self.activations, self._flops = layer_activations(model, self.seq_len), flops_per_token(model, self.seq_len)
        self._weights = [list(each(model).values()) for each in (tables, stored_weights)]
        self._kinds = [(share, list(layer_weights(each).values())) for share, each in main_kinds(model)]
        self._state_bytes = checkpoint_bytes(config) / sum(math.prod(weight.shape) for weight in self._weights[-1])
        mixing = (slot.part(each) for each, slot in all_slots(model) if slot.mixes_tokens(each))
        self._of_whole_rows = {name for part in mixing for name in part.activations(self.seq_len)}
        self.windows = Counter(kind.window for kind in layer_kinds(model))
        """How many layers have each sliding window."""
        self._block = len(pipeline_block(model))
        self._lay_out(sizes, config.train.microbatches)

    def on(self, sizes: Sizes, microbatches: int) -> Self:
        """The same step on another mesh, or with other microbatches. This is much faster than making a new one."""
        other = copy.copy(self)
        other._lay_out(sizes, microbatches)
        return other

    def _lay_out(self, sizes: Sizes, microbatches: int) -> None:
        model, gathered = self._model, devices_along(sizes, GATHERED_AXES)
        self.sizes, self._tensor, self._shards = sizes, sizes["tensor"], gathered if model.splits_among(gathered) else 1
        self.passes, stages = passes(sizes, microbatches), sizes["pipeline"]
        blocks = math.ceil(self._layers / self._block)
        idle = (stages > 1) * ((blocks + stages - 1) * self._block - self._layers)
        self.turns = model.layers + model.mtp_depth + idle
        """How many layers a device computes in a pass, and keeps activations for."""
        self.stage_layers = (stages > 1) * math.ceil(blocks / stages) * self._block
        """How many layers' gathered weights a pipeline stage holds."""
        self.rows = math.ceil(self._batch / (batch_parts(sizes) * self.passes))
        self.chunks = row_chunks(sizes, self.rows)
        self.tokens = self.rows * self.seq_len / sizes["context"]
        """The tokens of a microbatch, which the devices along `tensor` share."""
        self.row_padding = (
            math.ceil(self.rows / self.chunks / sizes["context"]) * sizes["context"] * self.chunks / self.rows
        )
        """The factor by which padding inflates a part that needs whole rows, if they do not divide along `context`."""
        self.table_weights, self._all_weights = map(self._gathered, self._weights)
        self.layer_weights = sum(share * self._gathered(weights) for share, weights in self._kinds)
        documents, devices = Packing.of(self._config.data).mask_attention, devices_along(sizes, ("tensor", "context"))
        rows, slots = self.rows // self.chunks, row_slots(model, documents)
        heads, kv_heads = max(1, model.heads // devices), math.lcm(model.kv_heads, devices) // devices
        self.attention = Call(rows, slots, self.seq_len, self.seq_len, heads, kv_heads, model.head_dim)
        """One call of cuDNN, before its backward pass is cut into chunks."""
        self.workspace, generation = 0, self.generation
        self.uses_cudnn = model.attention in ("auto", "cudnn") and not obstacle(model, generation, documents)
        if self.uses_cudnn:
            windows = (window if (window or 0) < self.seq_len else None for window in self.windows)
            deterministic = self._config.xla.deterministic
            self.workspace = max(self.attention.largest_workspace(generation, deterministic, w) for w in windows)

    def remat(self, available: float | None) -> Remat:
        """What `model.remat` keeps. `auto` takes first what saves the most work for each byte, until memory is full."""
        policy, layers = self._model.remat, range(self._layers)
        if policy != "auto" or available is None:
            levels = ("attention", "dots", "none", "unnamed")[: {"full": 0, "attention": 1, "dots": 2}.get(policy)]
            return (LayerGroup(layers, frozenset(n for n, a in self.activations.items() if a.kept_by in levels)),)
        kept: frozenset[str] = frozenset()
        room = available - self.estimate((LayerGroup(layers, kept),), available).total
        work = {name: a.flops * a.slowness for name, a in self.activations.items() if a.kept_by != "unnamed"}
        for name in sorted(work, key=lambda name: -work[name] / self._bytes(name)):
            if (count := max(0, int(room // self._bytes(name)))) < self.turns:
                first = max(len(layers) - count, int(self.turns > len(layers)))
                first += -first % self._block  # A split within a hybrid's period would mean more to compile.
                groups = LayerGroup(layers[:first], kept), LayerGroup(layers[first:], kept | {name})
                return tuple(group for group in groups if group.layers)
            kept, room = kept | {name}, room - self.turns * self._bytes(name)
        return (LayerGroup(layers, kept),)

    def recomputed(self, remat: Remat) -> float:
        """The FLOPs that are done twice, as a share of the model's."""
        again = (len(g.layers) * a.flops for g in remat for name, a in self.activations.items() if name not in g.keeps)
        return sum(again) / self._flops

    def estimate(self, remat: Remat, available: float | None) -> Memory:
        model, layer, table = self._model, self.layer_weights, self.table_weights
        own = self._all_weights / self._shards
        width, columns = width_of(model.compute_dtype), model.padded_vocab / self._tensor
        operand = 1 if model.fp8 and not model.experts else width
        of_layers, of_stage = own - table / self._shards, self.stage_layers * layer
        reduced = 2 if self._config.optimizer.reduce_dtype == "bfloat16" else 4
        kept = [len(group.layers) * self._kept_bytes(group.keeps) for group in remat]
        parts = (
            self._state_bytes * own,
            # Embedding and output gradients are held whole. Two layers' gradients await their reduce-scatter.
            4 * ((of_stage or of_layers) + table) + 2 * reduced * layer * (self._shards > 1),
            operand * ((of_stage or (operand < 4) * of_layers) + 2 * layer) + width * table,
            sum(kept) + (self.turns - self._layers) * self._kept_bytes(remat[0].keeps) + self._working_bytes(),
            2 * width * min(self.tokens * columns, model.loss_chunk * columns or GPU_LOGITS),
            self.workspace,
        )
        # The logits are gone before the layers' backward pass begins.
        total = sum(parts) - min(parts[-2], parts[-1] + self._working_bytes())
        return Memory(*parts, total, available, None if available is None else total <= available)

    def _gathered(self, weights: Iterable[Weight]) -> float:
        """How many elements of these weights a device holds after the all-gather."""

        def devices(weight: Weight) -> int:
            return math.prod(self.sizes[a] for a in ("expert", "tensor") if weight.axes.keys() & MESH_AXES[a].splits)

        return sum(math.prod(weight.shape) / devices(weight) for weight in weights)

    def _kept_bytes(self, keeps: frozenset[str]) -> float:
        if self._model.remat == "none" and self._tensor == 1:
            return self._layer_bytes()
        return self._bytes_of(self._model.dim) + sum(map(self._bytes, keeps))

    def _working_bytes(self) -> float:
        """One layer's values or their gradients, and the tokens that it gathers and sends to experts."""
        sent = (1 + 3 * (self.sizes["expert"] > 1)) * self._model.experts.active if self._model.experts else 0
        return self._layer_bytes() + (2 + sent) * self._tensor * self._bytes_of(self._model.dim)

    def _layer_bytes(self) -> float:
        """All of one layer's activations. Each named one comes with about one unnamed one of the same size."""
        scores = 2 * self._model.heads * self.seq_len if self._model.attention == "reference" else 0
        return 2 * sum(map(self._bytes, self.activations)) + self._bytes_of(scores)

    def _bytes(self, name: str) -> float:
        """cuDNN keeps a float32 for each head and position, and in a packed row once for each possible document."""
        statistics = 4 * self.attention.slots * self._model.heads if name == ATTENDED else 0
        width = self.activations[name].width * (self._tensor if self.activations[name].is_whole else 1)
        padding = self.row_padding if name in self._of_whole_rows else 1
        return padding * self._bytes_of(width) + self.tokens * statistics / self._tensor

    def _bytes_of(self, width: int) -> float:
        return self.tokens * width * width_of(self._model.compute_dtype) / self._tensor
