"""Start-up checks of the attention, expert and fp8 kernels. A wrong kernel would silently train a worse model."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from longstride.data.base.errors import CheckFailedError
from longstride.trainer.engine.training_spec import compiler_options
from longstride.trainer.kernels import fp8, grouped, reference
from longstride.trainer.kernels.cudnn_limits import MOST_UNROLLED
from longstride.trainer.kernels.expert_tiles import GPU_TILE, tile_count
from longstride.trainer.model import attention
from longstride.trainer.model.compute_spec import ComputeSpec
from longstride.trainer.model.layer_kinds import LayerKind, layer_kinds

SEQ = 256
WINDOW = 32
"""Replaces the model's sliding window. It is so short that one key too many or too few shows, even in bfloat16."""
TOLERANCE = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
"""The largest error that is allowed, as a share of the largest value."""
_FP8_TOLERANCES = (0.01, 0.01, 0.01, 0.04, 0.04, 0.08)
"""The relative errors allowed in the three matmuls, given their rounded operands, and in rounding each operand."""
_GROUPS = (0, 1, 129, 0, 128, 383, 77, 0)
_LINEAR = {"result": None, "gradient of the tokens": None, "gradient of the weights": "float32"}
"""What is compared, each with the dtype whose tolerance applies if that is not the compute dtype."""
_RESULTS = ("result", *(f"gradient of the {each}" for each in ("queries", "keys", "values", "sinks")))


def verify_attention(spec: ComputeSpec) -> float:
    """The kernel's largest error against the reference. Raises CheckFailedError if it is wrong or if it leaks."""
    windows = dict.fromkeys(kind.window and min(kind.window, WINDOW) for kind in layer_kinds(spec.model))
    cuts_backward = spec.attention == "cudnn" and spec.deterministic and spec.generation == 9
    chunks = (None, SEQ // 2, SEQ // (2 * MOST_UNROLLED)) if cuts_backward else (None,)
    variants = (replace(spec, kind=LayerKind(window), backward_chunk=chunk) for window in windows for chunk in chunks)
    return max(map(_verify_kernel, variants))


def _verify_kernel(spec: ComputeSpec) -> float:
    subject = f"The {spec.attention} attention kernel{' with a window' if spec.kind.window else ''}"
    inputs, others, worst = _inputs(spec, seed=0), _inputs(spec, seed=1), 0.0
    sinks = np.linspace(0, 4, inputs[0].shape[2], dtype=np.float32) if spec.model.attention_sinks else None
    plain = _with_gradients(partial(reference.attend, window=spec.kind.window), sinks)
    for segment_ids in _layouts(spec):
        crowded = bool(attention.crowded_rows(spec, segment_ids))
        kernel = _with_gradients(partial(attention.attend, replace(spec, crowded=crowded)), sinks)
        results = kernel(segment_ids, *inputs)
        if _leaks(kernel, segment_ids, inputs, others, results[0]):
            raise refusal(f"{subject} leaks across documents", "another model.attention")
        for name, found, wanted in zip(_RESULTS, results, plain(segment_ids, *inputs), strict=False):
            error = float(np.abs(found - wanted).max() / (np.abs(wanted).max() or 1))
            if not error <= TOLERANCE[spec.model.compute_dtype]:
                raise refusal(f"{subject} is off by {error:.2%} in the {name}", "another model.attention")
            worst = max(worst, error)
        if spec.watches_logits:
            _verify_largest_logits(replace(spec, crowded=crowded), segment_ids, *inputs[:3])
    return worst


def _verify_largest_logits(spec: ComputeSpec, segment_ids: Any, q: Any, k: Any, v: Any) -> None:
    found = jax.jit(partial(attention.largest_logits, spec))(q, k, v, segment_ids)
    logits = np.asarray(jax.jit(reference.logits, static_argnums=3)(q, k, segment_ids, spec.kind.window))
    wanted = logits.max(axis=(0, 3, 4), where=segment_ids[:, None, None, :, None] > 0, initial=0).ravel()
    if not np.allclose(found, wanted, rtol=0.02):
        raise refusal(f"The {spec.attention} attention kernel gives wrong largest logits", "no optimizer.qk_clip")


def verify_grouped(spec: ComputeSpec) -> float:
    """Compares the experts' matmuls and gradients with NumPy's, at the model's widths. Returns the largest error."""
    model, random, kernel = spec.model, np.random.default_rng(0), spec.grouped_kernel
    assert model.experts is not None
    tiles = grouped.Tiles.of(jax.numpy.array(_GROUPS), GPU_TILE, tile_count(sum(_GROUPS), len(_GROUPS), GPU_TILE))
    groups = [
        slice(start, start + size) for start, size in zip(GPU_TILE * np.array(tiles.first), _GROUPS, strict=False)
    ]
    rows, in_use = GPU_TILE * len(tiles.group), GPU_TILE * int(tiles.first[-1])

    def normal(*shape: int) -> np.ndarray:
        return random.standard_normal(shape, np.float32).astype(model.compute_dtype).astype(np.float32)

    @partial(jax.jit, static_argnums=0)
    def run(outward: bool, x: Array, weight: Array, pull: Array) -> tuple[Array, ...]:
        def linear(x: Array, weight: Array) -> Array:
            return grouped.linears(kernel, x, [weight], [spec.precision.cast(weight)], tiles, outward)[0]

        y, backward = jax.vjp(linear, x.astype(spec.precision.activations), weight)
        d_x, d_weight = backward(pull.astype(y.dtype))
        return y[:in_use], d_x[:in_use], d_weight

    errors, sides = [], (model.dim, model.experts.mlp_dim // spec.sharding.size("tensor"))
    for outward, shape in ((False, sides), (True, sides[::-1])):
        (x, pull), weight = (np.zeros((rows, side), np.float32) for side in shape), normal(len(groups), *shape)
        y, d_x, d_weight = np.zeros_like(pull[:in_use]), np.zeros_like(x[:in_use]), np.zeros_like(weight)
        for number, own in enumerate(groups):
            x[own], pull[own] = normal(*x[own].shape), normal(*pull[own].shape)
            y[own], d_x[own] = x[own] @ weight[number], pull[own] @ weight[number].T
            d_weight[number] = x[own].T @ pull[own]
        for (name, dtype), found, wanted in zip(
            _LINEAR.items(), run(outward, x, weight, pull), (y, d_x, d_weight), strict=True
        ):
            errors.append(float(np.abs(np.float32(found) - wanted).max() / np.abs(wanted).max()))
            if not errors[-1] <= TOLERANCE[dtype or model.compute_dtype]:
                raise refusal(
                    f"The experts' matmul is off by {errors[-1]:.2%} in the {name}", "model.experts.kernel=loop"
                )
    return max(errors)


def verify_fp8(spec: ComputeSpec) -> float:
    """Checks that a matmul and its two gradients are cuBLAS's fp8 calls, and are right. Returns the largest error."""
    random, dtype = np.random.default_rng(0), spec.precision.activations
    x, weight, pull = (random.standard_normal(shape, np.float32) for shape in [(SEQ, 128), (128, 64), (SEQ, 64)])
    inputs = (30 * x).astype(dtype), weight / 50, (pull / 1e4).astype(dtype)
    compiled = jax.jit(partial(fp8_products, spec)).lower(*inputs).compile(compiler_options(spec))
    if not spec.precision.on_cpu and (calls := fp8_calls(compiled)) != 3:
        raise refusal(f"XLA runs only {calls} of 3 fp8 matmuls in fp8", "model.fp8=false")
    results, rounded = compiled(*inputs)
    x, weight, pull = (np.asarray(values, np.float32) * np.asarray(scale) for values, scale in rounded)
    pairs = zip((*results, x, weight, pull), (x @ weight, pull @ weight.T, x.T @ pull, *inputs), strict=True)
    errors = [
        np.linalg.norm(np.float32(found) - np.float32(wanted)) / np.linalg.norm(np.float32(wanted))
        for found, wanted in pairs
    ]
    if not (np.array(errors) <= _FP8_TOLERANCES).all():
        raise refusal(f"An fp8 matmul or its operand is off by {np.max(errors):.2%}", "model.fp8=false")
    return float(max(errors[:3]))


def fp8_products(spec: ComputeSpec, x: Array, weight: Array, pull: Array) -> tuple[Any, ...]:
    """Returns an fp8 matmul with its two gradients, and their three rounded operands."""
    operands = fp8.quantize(x, fp8.FORWARD), fp8.quantize(weight, fp8.FORWARD)
    y, backward = jax.vjp(lambda x, weight: spec.precision.linear(x, weight, operands), x, weight)
    return (y, *backward(pull)), (*operands, fp8.quantize(pull, fp8.BACKWARD))


def fp8_calls(compiled: jax.stages.Compiled) -> int:
    return (compiled.as_text() or "").count(f'custom_call_target="{fp8.CUBLAS_CALL}"')


def refusal(fault: str, instead: str) -> CheckFailedError:
    return CheckFailedError(
        f"{fault} on {jax.local_devices()[0].device_kind} with jax {jax.__version__}, so it is refused.\n"
        f"Try other versions of JAX and NVIDIA's libraries, or {instead}."
    )


def _leaks(
    kernel: Callable[..., list[np.ndarray]],
    segment_ids: np.ndarray,
    inputs: list[np.ndarray],
    others: list[np.ndarray],
    result: np.ndarray,
) -> bool:
    """Whether changing each row's first document changes the others' results, or their gradients reach it."""
    first = segment_ids == 1
    *changed, pull = (np.where(first[..., None, None], other, own) for own, other in zip(inputs, others, strict=True))
    pull[first] = 0
    moved, *gradients = kernel(segment_ids, *changed, pull)[:4]
    return bool((np.abs(moved - result)[~first] > 0).any() or any((np.abs(g[first]) > 0).any() for g in gradients))


def _layouts(spec: ComputeSpec) -> list[np.ndarray]:
    """Segment ids to test: uneven documents with padding, and then more documents than one call of cuDNN takes."""
    if not spec.documents:
        return [np.ones((2, SEQ), np.int32)]
    packed = [np.repeat([1, 2, 3, 4], [37, 1, 130, 88]), np.repeat([1, 2, 0], [129, 100, 27])]
    return [np.array(packed, np.int32), np.array([packed[0], np.arange(1, SEQ + 1)], np.int32)]


def _inputs(spec: ComputeSpec, seed: int) -> list[np.ndarray]:
    """q, k, v, and the gradient that reaches the result."""
    model, random = spec.model, np.random.default_rng(seed)
    heads, kv_heads = (count // spec.sharding.size("tensor") for count in (model.heads, model.kv_heads))
    shapes = [
        (heads, model.head_dim),
        (kv_heads, model.head_dim),
        (kv_heads, model.value_dim),
        (heads, model.value_dim),
    ]
    return [random.standard_normal((2, SEQ, *shape)).astype(spec.precision.activations) for shape in shapes]


def _with_gradients(function: Callable[..., Array], sinks: np.ndarray | None = None) -> Callable[..., list[np.ndarray]]:
    @jax.jit
    def run(segment_ids: Array, q: Array, k: Array, v: Array, pull: Array) -> tuple[Array, ...]:
        named = {} if sinks is None else {"sinks": sinks}
        result, backward = jax.vjp(lambda q, k, v, named: function(q, k, v, segment_ids, **named), q, k, v, named)
        return result, *jax.tree.leaves(backward(pull))

    return lambda *arguments: [np.asarray(array, np.float32) for array in run(*arguments)]
