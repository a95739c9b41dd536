"""What a part computes with: its weights as one device sees them, and the operations that depend on the device."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from longstride.trainer.kernels import fp8
from longstride.trainer.kernels.kept import FP8_INPUTS, LARGEST_LOGITS
from longstride.trainer.kernels.precision import Operand
from longstride.trainer.model import attention, rope
from longstride.trainer.model.compute_spec import ComputeSpec
from longstride.trainer.model.context import Context, Extras
from longstride.trainer.model.transfer import growth
from longstride.trainer.model.weight import Weight


@dataclass
class Block:
    """What `Part.apply` is given, for one call. Its mappings use the part's own names for its weights."""

    spec: ComputeSpec
    context: Context
    declared: Mapping[str, Weight]
    weights: Mapping[str, Array]
    operands: Mapping[str, Operand]
    """The weights as matmuls read them: in the compute dtype or in fp8."""
    extras: Extras = field(default_factory=Extras)
    watches_logits: bool = False
    _last_cast: tuple[Array, Operand] | None = None
    _shared_input: Array | None = None

    def weight(self, name: str) -> Array:
        """One of the part's weights in float32. If `tensor` splits the weight, this is the device's slice."""
        return self.weights[name] if self.declared[name].trained else lax.stop_gradient(self.weights[name])

    def project(self, x: Array, name: str) -> Array:
        """[tokens, in] times an [in, out] weight, in the compute dtype or fp8."""
        turned = self.spec.sharding.gathered_axis(tuple(self.declared[name].axes)) == 1
        operands = self._operand(x), self.operands[name]
        if not self.spec.precision.on_cpu:
            x = self._shared_input = _sum_in_turn(x if self._shared_input is None else self._shared_input)
        return self.spec.precision.linear(x, self.weight(name), operands, turned)

    def project_each(self, x: Array, names: Sequence[str]) -> Iterable[Array]:
        """Calls `project` with several weights that have the same axes. Along `tensor` on a GPU, a slice of a weight
        can be so narrow that its matmuls are bound by memory traffic, so there they share one backward pass."""
        spec = self.spec
        if spec.precision.on_cpu or spec.fp8 or spec.sharding.size("tensor") == 1:
            return (self.project(x, name) for name in names)
        operands = self._operand(x), [self.operands[name] for name in names]
        return spec.precision.linears(x, [*map(self.weight, names)], operands)

    def keep(self, x: Array, name: str) -> Array:
        """Marks `x` as one of the part's `activations`, which activation checkpointing may keep. Returns `x`."""
        return checkpoint_name(x, name)  # type: ignore[no-any-return]

    def recompute(self, function: Callable[..., Array], fuse: bool = False) -> Callable[..., Array]:
        """Wraps a cheap function so that it is recomputed even under `remat: none`, to save its float32 temporaries."""
        return jax.checkpoint(function, prevent_cse=not fuse) if self.spec.keeps_all else function

    def rms_norm(self, x: Array, name: str, eps: float | None = None) -> Array:
        """RMSNorm over the last axis. If `tensor` splits the weight, the mean is over all the devices' slices."""
        model = self.spec.model
        is_split = self.declared[name].splits_along_tensor and self.spec.sharding.size("tensor") > 1
        scale = 1 + self.weight(name) if model.zero_centered_norm else self.weight(name)
        return self.recompute(_split_rms_norm if is_split else _rms_norm, fuse=True)(x, scale, eps or model.norm_eps)

    def rotate(self, x: Array) -> Array:
        """This layer's RoPE, if it has any, on [rows, seq, heads, head_dim]."""
        return rope.rotate(self.spec.model, x, self.context.rotation[kind]) if (kind := self.spec.kind.rope) else x

    def scaled(self, q: Array) -> Array:
        """Rescales queries so that their scores have the model's scale. `attend` itself divides by `sqrt(width)`."""
        scale, width = self.spec.model.score_scale, q.shape[-1]
        return q if scale == width**-0.5 else (q.astype(jnp.float32) * (scale * width**0.5)).astype(q.dtype)

    def attend(self, q: Array, k: Array, v: Array, sinks: Array | None = None) -> Array:
        """Causal attention within each document and this layer's window, by the device's best kernel. `sinks` has a
        logit for each head."""
        q = divided(q, math.sqrt(growth(self.spec.model).head))
        if self.context.cache is not None:
            return self.context.cache.attend(q, k, v, self.spec.kind.window, sinks)
        sharding, segment_ids = self.spec.sharding, self.context.row_segment_ids
        is_split = not self.context.has_whole_rows
        if is_split:  # Ulysses: an all-to-all swaps each device's piece of the rows for whole rows of some heads.
            devices = sharding.size("context")
            k, v = (jnp.repeat(x, devices // math.gcd(devices, x.shape[2]), axis=2) for x in (k, v))  # If too few.
            q, k, v = (sharding.exchange(x, "context", split=2, join=1) for x in (q, k, v))
            sinks = None if sinks is None else sinks.reshape(devices, -1)[lax.axis_index("context")]
        if self.watches_logits:
            largest = attention.largest_logits(self.spec, q, k, v, segment_ids)
            largest = lax.all_gather(largest, "context", tiled=True) if is_split else largest
            self.extras.largest_logits.append(self.keep(largest, LARGEST_LOGITS))
        mixed = attention.attend(self.spec, q, k, v, segment_ids, sinks)
        return sharding.exchange(mixed, "context", split=1, join=2) if is_split else mixed

    def add_loss(self, x: Array, losses: Array) -> Array:
        """Returns `x`. The mean of the [tokens] `losses` over the global batch, without its padding, is added to what
        the step minimizes. It is not in the reported loss."""
        self.extras.losses.append(losses.sum(where=self.context.segment_ids.ravel() > 0))
        return x

    def count(self, name: str, value: Array) -> None:
        """Adds to what `Part.next_state` is given for the untrained weight `name`, whose shape `value` has."""
        self.extras.counts[name] = self.extras.counts.get(name, 0) + value

    def _operand(self, x: Array) -> Operand:
        """Matmuls that follow each other with the same input share one cast of it."""
        if self._last_cast is None or self._last_cast[0] is not x:
            plain = lax.stop_gradient(x)
            cast: Operand = plain.astype(self.spec.precision.operands)
            if self.spec.fp8:
                values, scale = fp8.quantize(plain, fp8.FORWARD)
                cast = fp8.Scaled(self.keep(values, FP8_INPUTS), scale)
            self._last_cast, self._shared_input = (x, cast), None
        return self._last_cast[1]


def divided(x: Array, by: float) -> Array:
    """`x / by`, computed in float32 because bfloat16 would round the divisor."""
    return x if by == 1 else (x.astype(jnp.float32) * (1 / by)).astype(x.dtype)


@jax.custom_vjp
def _sum_in_turn(x: Array) -> Array:
    """Makes each matmul that shares an input add its gradient to the sum so far. XLA would spend a kernel on the
    sum."""
    return x


_sum_in_turn.defvjp(lambda x: (x, None), lambda _, gradient: (lax.optimization_barrier(gradient),))


def _rms_norm(x: Array, scale: Array, eps: Any) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.mean(jnp.square(wide), axis=-1, keepdims=True) + eps) * scale).astype(x.dtype)


def _split_rms_norm(x: Array, scale: Array, eps: Any) -> Array:
    wide = x.astype(jnp.float32)
    mean_square = lax.pmean(jnp.mean(jnp.square(wide), axis=-1, keepdims=True), "tensor")
    return (wide * lax.rsqrt(mean_square + eps) * scale).astype(x.dtype)
