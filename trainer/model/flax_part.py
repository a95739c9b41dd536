"""Any `nnx.Module` as a part. What a `Part` would declare is read off the module, with no array behind it."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.extend.core import Jaxpr, jaxprs_in_params

from longstride.data.base.errors import InputError
from longstride.trainer.model.block import Block
from longstride.trainer.model.part import Part
from longstride.trainer.model.random import Key
from longstride.trainer.model.weight import Activation, Weight


@dataclass(frozen=True)
class FlaxPart(Part):
    kind: str
    module: Callable[..., nnx.Module]
    options: Mapping[str, Any]

    @property
    def mixes_tokens(self) -> bool | None:  # type: ignore[override]
        return getattr(self.module, "mixes_tokens", None)

    def weights(self) -> dict[str, Weight]:
        """`mesh.fsdp` splits a matrix along its first axis that is a multiple of `model.dim`."""

        def declared(shape: tuple[int, ...]) -> Weight:
            split = next((n for n, size in enumerate(shape) if len(shape) > 1 and size % self.model.dim == 0), None)
            axes = {"dim" if n == split else f"axis{n}": size for n, size in enumerate(shape)}
            return Weight(axes, takes_muon=len(shape) == 2, exact=True)

        return {name: declared(param.shape or (1,)) for name, param in _abstract_params(self).items()}

    def initial_weights(self, key: Key) -> dict[str, Array]:
        """From the module's own initializers."""
        module = self._construct(jax.random.wrap_key_data(jnp.stack(key), impl="threefry2x32"))
        return {name: jnp.atleast_1d(param[...]).astype(jnp.float32) for name, param in params_of(module).items()}

    def build(self, weights: Mapping[str, Array]) -> nnx.Module:
        """The module with these weights. XLA drops the work of initializing those that they replace."""
        module = self._construct(jax.random.key(0))
        for name, param in params_of(module).items():
            param.set_value(weights[name].reshape(param.shape).astype(param.dtype))
        return module

    def apply(self, block: Block, x: Array) -> Array:
        return self.call(self.build(block.weights), block, x)

    def call(self, module: Any, block: Block, x: Array) -> Array:
        segment_ids = block.context.segment_ids
        rows = x.reshape(*segment_ids.shape, -1)
        result = self._run(module, rows, segment_ids)
        y, losses = result if isinstance(result, tuple) else (result, None)
        if y.shape != rows.shape or (losses is not None and losses.shape != segment_ids.shape):
            raise InputError(
                f"{self._name} must return an array of its input's shape, {rows.shape}, or that and a loss for each "
                f"token, {segment_ids.shape}. It returned {jax.tree.map(jnp.shape, result)}."
            )
        y = y.reshape(x.shape).astype(x.dtype)
        return y if losses is None else block.add_loss(y, losses.ravel())

    def activations(self, seq_len: int) -> dict[str, Activation]:
        width, flops = _matmuls_a_token(self, seq_len)
        return {f"{self.kind}_module": Activation(max(width, 1), flops, "unnamed")}

    def flops(self, seq_len: int) -> int:
        return _matmuls_a_token(self, seq_len)[1]

    @property
    def _name(self) -> str:
        return f"The {self.kind} {getattr(self.model.parts, self.kind)}"

    def _construct(self, key: Array) -> nnx.Module:
        return self.module(self.model, rngs=nnx.Rngs(key), **self.options)

    def _run(self, module: Any, rows: Array, segment_ids: Array) -> Any:
        """A change to the module's own variables would be lost, so it is refused."""
        module = nnx.clone(module)
        before = jax.tree.leaves(nnx.state(module, nnx.Not(nnx.RngState)))
        result = module(rows, segment_ids) if self.kind in ("attention", "layer") else module(rows)
        if list(map(id, jax.tree.leaves(nnx.state(module, nnx.Not(nnx.RngState))))) != list(map(id, before)):
            raise InputError(
                f"{self._name} changes its own variables when it is called, as nnx.BatchNorm does. Only its nnx.Params "
                "are saved. For state that lasts, write a Part with `next_state`."
            )
        return result


def params_of(module: nnx.Module) -> dict[str, Any]:
    """By path."""
    return {"/".join(map(str, path)): each for path, each in nnx.iter_graph(module) if isinstance(each, nnx.Param)}


@functools.cache
def _abstract_params(part: FlaxPart) -> dict[str, jax.ShapeDtypeStruct]:
    def params() -> dict[str, Array]:
        module = part._construct(jax.random.key(0))
        if any(isinstance(each, nnx.Dropout) and each.rate for _, each in nnx.iter_graph(module)):
            raise InputError(
                f"{part._name} has an nnx.Dropout, whose masks would depend on the mesh. Use model.dropout."
            )
        return {name: param[...] for name, param in params_of(module).items()}

    found: dict[str, jax.ShapeDtypeStruct] = jax.eval_shape(params)
    if wrong := [name for name, param in found.items() if not jnp.issubdtype(param.dtype, jnp.floating)]:
        raise InputError(f"{part._name} has the parameter {wrong[0]}, of {found[wrong[0]].dtype}. It must be real.")
    return found


@functools.cache
def _matmuls_a_token(part: FlaxPart, seq_len: int) -> tuple[int, int]:
    """The numbers that the forward pass's matmuls and convolutions produce for each token, and their FLOPs."""

    def forward(rows: Array, segment_ids: Array) -> Any:
        module: Any = part._construct(jax.random.key(0))
        if part.kind == "head":
            return module(rows, jnp.zeros((part.model.vocab_size, part.model.dim)))
        return part._run(module, rows, segment_ids)

    rows = jax.ShapeDtypeStruct((1, seq_len, part.model.dim), "float32")
    numbers, flops = _matmuls(jax.make_jaxpr(forward)(rows, jax.ShapeDtypeStruct((1, seq_len), "int32")).jaxpr)
    return numbers // seq_len, flops // seq_len


def _matmuls(jaxpr: Jaxpr) -> tuple[int, int]:
    numbers = flops = 0
    for equation in jaxpr.eqns:
        shapes = [getattr(each.aval, "shape", ()) for each in (*equation.invars, *equation.outvars)]
        if equation.primitive.name == "dot_general":
            depth = math.prod(shapes[0][axis] for axis in equation.params["dimension_numbers"][0][0])
        elif equation.primitive.name == "conv_general_dilated":
            depth = math.prod(shapes[1]) // shapes[1][equation.params["dimension_numbers"].rhs_spec[0]]
        else:
            times = equation.params["length"] if equation.primitive.name == "scan" else 1
            for inner_numbers, inner_flops in map(_matmuls, jaxprs_in_params(equation.params)):
                numbers, flops = numbers + times * inner_numbers, flops + times * inner_flops
            continue
        numbers, flops = numbers + math.prod(shapes[-1]), flops + 2 * depth * math.prod(shapes[-1])
    return numbers, flops
