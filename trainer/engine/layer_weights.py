"""The weights during one step: they are cast once and all-gathered by layer, and their gradients reduce-scattered."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from longstride.trainer.kernels import fp8
from longstride.trainer.kernels.fp8 import Scaled
from longstride.trainer.kernels.kept import LARGEST_LOGITS
from longstride.trainer.kernels.precision import Operand
from longstride.trainer.model.compute_spec import ComputeSpec
from longstride.trainer.model.params import Params, flatten
from longstride.trainer.model.slots import layer_weights, output_table, stacks, stored_axes
from longstride.trainer.model.weight import Weight
from longstride.trainer.parallel.axes import GATHERED_AXES

Arrays = dict[str, Array]
Operands = dict[str, Operand]
_TOGETHER = "*"
_PROBE = Weight({"heads": 0}, trained=False)
_IN_A_STAGE = tuple(axis for axis in GATHERED_AXES if axis != "pipeline")


class LayerWeights:
    """Collectives are contiguous only along an array's first axis. So from the cast until the gradients have been
    summed, a weight's `fsdp` axis stands first, and only matmuls see it in its place."""

    def __init__(self, spec: ComputeSpec, stacked: Arrays) -> None:
        self._spec, self._declared = spec, layer_weights(spec.model) | {LARGEST_LOGITS: _PROBE}
        self.layers = len(next(iter(stacked.values())))
        self._axis = {path: spec.sharding.gathered_axis(tuple(w.axes)) for path, w in self._declared.items()}
        self._cast = {path: self._cast_stack(path, stack) for path, stack in stacked.items()}
        self._shard_shapes = {path: jax.tree.leaves(stack)[0].shape[1:] for path, stack in self._cast.items()}

    def gather(self, index: Array | int) -> Operands:
        """All-gathers one layer's weights. Their `fsdp` axis is still first."""
        operands: Operands = {}
        for path, stack in self._cast.items():
            shard = _layer_of(stack.values if isinstance(stack, Scaled) else stack, index)
            whole = shard if self._axis[path] is None else self._spec.sharding.gather_weight(shard)
            operands[path] = Scaled(whole, _layer_of(stack.scale, index)) if isinstance(stack, Scaled) else whole
        return operands

    def for_use(self, gathered: Operands) -> tuple[Arrays, Operands]:
        """The float32 weights that get the gradients, and the operands for matmuls, both with their axes in order."""
        weights: Arrays = {}
        operands: Operands = {}
        for path, operand in gathered.items():
            values = jnp.moveaxis(operand.values if isinstance(operand, Scaled) else operand, 0, self._axis[path] or 0)
            operands[path] = Scaled(values, operand.scale) if isinstance(operand, Scaled) else values
            weights[path] = values.astype(jnp.float32) * (operand.scale if isinstance(operand, Scaled) else 1)
        return weights, operands

    def for_travel(self, gradients: Arrays) -> Arrays:
        """Prepares gradients to be sent. XLA combines reduce-scatters but not all-to-alls, so those share one array."""
        sharding = self._spec.sharding
        moved = {
            path: jnp.moveaxis(whole, axis, 0).astype(sharding.travel_dtype)
            for path, whole in gradients.items()
            if (axis := self._axis[path]) is not None
        }
        staying = {path: whole for path, whole in gradients.items() if path not in moved}
        if sharding.reduce_dtype != "mixed" or not moved:
            return staying | moved
        devices = math.prod(map(sharding.size, GATHERED_AXES))
        return staying | {_TOGETHER: jnp.concatenate([moved[path].reshape(devices, -1) for path in sorted(moved)], 1)}

    def send(self, gradients: Arrays) -> Arrays:
        """Starts the reduce-scatter of one layer's gradients along `fsdp`."""
        send = self._spec.sharding.send_gradient
        return {path: send(whole) if self._travels(path) else whole for path, whole in gradients.items()}

    def receive(self, sent: Arrays) -> Arrays:
        """This device's shards of the summed gradients."""
        sent, receive = dict(sent), self._spec.sharding.receive_gradient
        if (together := sent.pop(_TOGETHER, None)) is not None:
            shapes = {path: shape for path, shape in sorted(self._shard_shapes.items()) if self._travels(path)}
            parts = lax.split(together, [math.prod(shape) for shape in shapes.values()], axis=2)
            sent |= {path: part.reshape(-1, *shapes[path]) for path, part in zip(shapes, parts, strict=True)}
        return {path: receive(each) if self._travels(path) else each for path, each in sent.items()}

    def scatter(self, gradients: Arrays) -> Arrays:
        return self.receive(self.send(gradients))

    def _travels(self, path: str) -> bool:
        return path == _TOGETHER or self._axis[path] is not None

    def as_stored(self, stacked: Arrays) -> Arrays:
        return {path: jnp.moveaxis(stack, 1, 1 + (self._axis[path] or 0)) for path, stack in stacked.items()}

    def _cast_stack(self, path: str, stack: Array) -> Operand:
        spec, stack = self._spec, jnp.moveaxis(stack, 1 + (self._axis[path] or 0), 1)
        declared = self._declared[path]
        if spec.fp8 and declared.takes_fp8:
            largest = spec.sharding.max(jnp.abs(stack).max(range(1, stack.ndim)), GATHERED_AXES)
            return lax.optimization_barrier(fp8.scale_down(stack, largest, fp8.FORWARD))  # type: ignore[no-any-return]
        if not declared.is_cast or spec.precision.operands == "float32":
            return stack
        return lax.optimization_barrier(stack.astype(spec.precision.operands))  # type: ignore[no-any-return]


class StageWeights(LayerWeights):
    """The weights of one pipeline stage, by a layer's place in the stage. All are gathered when the step begins.

    They are stored as on any mesh, with a shard of every layer on every stage. So the stages first swap shards by an
    all-to-all. Each stage takes `in_a_row` consecutive layers of the stack at a time.
    """

    def __init__(self, spec: ComputeSpec, stacked: Arrays, in_a_row: int) -> None:
        super().__init__(spec, stacked)
        self._stages, self._in_a_row = spec.sharding.size("pipeline"), in_a_row
        self._own: Operands = {
            path: Scaled(self._collect(stack.values, path), self._collect(stack.scale))
            if isinstance(stack, Scaled)
            else self._collect(stack, path)
            for path, stack in self._cast.items()
        }

    def gather(self, index: Array | int) -> Operands:
        return jax.tree.map(lambda stack: _layer_of(stack, index), self._own)  # type: ignore[no-any-return]

    def for_travel(self, gradients: Arrays) -> Arrays:
        return {path: jnp.moveaxis(whole, self._axis[path] or 0, 0) for path, whole in gradients.items()}

    def zero_gradients(self) -> Arrays:
        return {path: jnp.zeros((x.values if isinstance(x, Scaled) else x).shape) for path, x in self._own.items()}

    def as_stored(self, stacked: Arrays) -> Arrays:
        """Turns the stage's whole gradients into this device's shards, in the stored layout."""
        return super().as_stored({path: self._deal_out(stack, path) for path, stack in stacked.items()})

    def _collect(self, stack: Array, path: str | None = None) -> Array:
        sharding, each_round = self._spec.sharding, (self._stages, self._in_a_row)
        padded = jnp.pad(stack, [(0, -self.layers % math.prod(each_round))] + [(0, 0)] * (stack.ndim - 1))
        by_stage = lax.collapse(padded.reshape(-1, *each_round, *stack.shape[1:]).swapaxes(1, 2), 0, 2)
        if path is None or self._axis[path] is None:
            return by_stage[:, lax.axis_index("pipeline")]

        def whole(shards: Array) -> Array:
            return sharding.gather_weight(lax.collapse(sharding.exchange(shards, "pipeline"), 0, 2), 0, _IN_A_STAGE)

        return lax.map(whole, by_stage)  # type: ignore[no-any-return]

    def _deal_out(self, stack: Array, path: str) -> Array:
        sharding = self._spec.sharding

        def by_stage(whole: Array) -> Array:
            if self._axis[path] is None:  # The stages hold copies of it, whose gradients are summed later.
                return jnp.zeros((self._stages, *whole.shape)).at[lax.axis_index("pipeline")].set(whole)
            shards = sharding.exchange(sharding.scatter_gradient(whole, 0, _IN_A_STAGE), "pipeline")
            return shards.reshape(self._stages, -1, *whole.shape[1:])

        dealt = lax.map(by_stage, stack)
        return lax.collapse(dealt.reshape(-1, self._in_a_row, *dealt.shape[1:]).swapaxes(1, 2), 0, 3)[: self.layers]


def gather_outer(spec: ComputeSpec, params: Params) -> Arrays:
    """The weights outside the layers. They are gathered once for all microbatches."""
    outer = flatten({name: value for name, value in params.items() if name not in stacks(spec.model)})
    for path, axis in _gathered_axes(spec, outer).items():
        if path == output_table(spec.model) or (path == "embedding" and axis is not None):
            outer[path] = outer[path].astype(spec.precision.operands)
        if axis is not None:
            outer[path] = spec.sharding.gather_weight(outer[path], axis)
    return outer


def scatter_outer(spec: ComputeSpec, gradients: Arrays) -> Arrays:
    return {
        path: gradients[path] if axis is None else spec.sharding.scatter_gradient(gradients[path], axis)
        for path, axis in _gathered_axes(spec, gradients).items()
    }


def _gathered_axes(spec: ComputeSpec, arrays: Arrays) -> dict[str, int | None]:
    axes = stored_axes(spec.model)
    return {path: spec.sharding.gathered_axis(tuple(axes[path])) for path in arrays}


def _layer_of(stack: Array, index: Array | int) -> Array:
    return lax.dynamic_index_in_dim(stack, index, keepdims=False, allow_negative_indices=False)  # type: ignore[no-any-return]
