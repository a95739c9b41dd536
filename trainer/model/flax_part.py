"""Wraps any `nnx.Module` as a part. What a `Part` would declare is found by tracing the module with abstract arrays."""

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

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

        def declared(name: str, shape: tuple[int, ...]) -> Weight:
            split = next((n for n, size in enumerate(shape) if len(shape) > 1 and size % self.model.dim == 0), None)
            axes = {"dim" if n == split else f"axis{n}": size for n, size in enumerate(shape)}
            usual = {"decays": name.rpartition("/")[2] != "bias", "takes_muon": len(shape) == 2 and self.kind != "head"}
            said = {key: params[name].get_metadata().get(key, value) for key, value in usual.items()}
            return Weight(axes, exact=True, **said)

        params = _abstract_params(self)
        return {name: declared(name, param.shape or (1,)) for name, param in params.items()}

    def initial_weights(self, key: Key) -> dict[str, Array]:
        """The weights that the module's own initializers give."""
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
        _traced(self, segment_ids.shape[1])  # It refuses a module that draws random numbers.
        result = self._run(module, rows, segment_ids)
        y, losses = result if isinstance(result, tuple) else (result, None)
        if y.shape != rows.shape or (losses is not None and losses.shape != segment_ids.shape):
            raise InputError(
                f"{self._name} must return an array of its input's shape, {rows.shape}, or that and a loss for each "
                f"token, {segment_ids.shape}. It returned {jax.tree.map(jnp.shape, result)}."
            )
        y = y.reshape(x.shape).astype(x.dtype)
        return y if losses is None else block.add_loss(y, losses.ravel())

    def logits(self, module: Any, x: Array, table: Array) -> Array:
        _traced(self, len(x))
        logits: Array = self._run(module, x[None], table)
        if self.mixes_tokens:
            raise InputError(f"{self._name} mixes tokens, but a head is given chunks of tokens and not rows.")
        if logits.shape != (wanted := (1, len(x), len(table))):
            raise InputError(f"{self._name} must return logits of the shape {wanted}, not {logits.shape}.")
        return logits[0]

    def activations(self, seq_len: int) -> dict[str, Activation]:
        width, flops = (total // seq_len for total in _matmuls(_traced(self, seq_len)))
        return {f"{self.kind}_module": Activation(max(width, 1), flops, "unnamed")}

    def flops(self, seq_len: int) -> int:
        return _matmuls(_traced(self, seq_len))[1] // seq_len

    @property
    def _name(self) -> str:
        return f"The {self.kind} {getattr(self.model.parts, self.kind)}"

    def _construct(self, key: Array) -> nnx.Module:
        return self.module(self.model, rngs=nnx.Rngs(key), **self.options)

    def _run(self, module: Any, rows: Array, second: Array) -> Any:
        """Calls the module with the segment ids, or a head's matrix, as `second`. Refuses one that changes its
        variables."""
        module = nnx.clone(module)
        before = jax.tree.leaves(nnx.state(module, nnx.Not(nnx.RngState)))
        names = {"norm": ["x"], "mlp": ["x"], "head": ["x", "table"]}.get(self.kind, ["x", "segment_ids"])
        try:
            inspect.signature(module.__call__).bind(*names)
        except TypeError as error:
            raise InputError(f"{self._name} is called as module({', '.join(names)}), but: {error}.") from None
        result = module(*(rows, second)[: len(names)])
        if list(map(id, jax.tree.leaves(nnx.state(module, nnx.Not(nnx.RngState))))) != list(map(id, before)):
            raise InputError(
                f"{self._name} changes its own variables when it is called, as nnx.BatchNorm does. Only its nnx.Params "
                "are saved. For state that lasts, write a Part with `next_state`."
            )
        return result


def params_of(module: nnx.Module) -> dict[str, Any]:
    """The module's `nnx.Param`s, by path."""
    return {"/".join(map(str, path)): each for path, each in nnx.iter_graph(module) if isinstance(each, nnx.Param)}


@functools.cache
def _abstract_module(part: FlaxPart) -> nnx.Module:
    return nnx.eval_shape(lambda: part._construct(jax.random.key(0)))


def _abstract_params(part: FlaxPart) -> dict[str, Any]:
    found = params_of(_abstract_module(part))
    if wrong := [name for name, param in found.items() if not jnp.issubdtype(param.dtype, jnp.floating)]:
        raise InputError(f"{part._name} has the parameter {wrong[0]}, of {found[wrong[0]].dtype}. It must be real.")
    return found


@functools.cache
def _traced(part: FlaxPart, seq_len: int) -> Jaxpr:
    """The forward pass of one row."""
    model, (structure, state) = part.model, nnx.split(_abstract_module(part))
    rows = jax.ShapeDtypeStruct((1, seq_len, model.dim), "float32")
    table = jax.ShapeDtypeStruct((model.vocab_size, model.dim), "float32")
    second = table if part.kind == "head" else jax.ShapeDtypeStruct((1, seq_len), "int32")
    trace = jax.make_jaxpr(lambda state, *inputs: part._run(nnx.merge(structure, state), *inputs))
    jaxpr: Jaxpr = trace(state, rows, second).jaxpr
    if any(equation.primitive.name == "random_bits" for equation, _ in _equations(jaxpr)):
        raise InputError(
            f"{part._name} draws random numbers when it is called, as dropout does. They would be the same in every "
            "step, and depend on the mesh. Use model.dropout."
        )
    return jaxpr


def _matmuls(jaxpr: Jaxpr) -> tuple[int, int]:
    """How many elements a jaxpr's matmuls and convolutions produce, and their FLOPs."""
    numbers = flops = 0
    for equation, times in _equations(jaxpr):
        shapes = [getattr(each.aval, "shape", ()) for each in (*equation.invars, *equation.outvars)]
        if equation.primitive.name == "dot_general":
            depth = math.prod(shapes[0][axis] for axis in equation.params["dimension_numbers"][0][0])
        elif equation.primitive.name == "conv_general_dilated":
            depth = math.prod(shapes[1]) // shapes[1][equation.params["dimension_numbers"].rhs_spec[0]]
        else:
            continue
        numbers, flops = numbers + times * math.prod(shapes[-1]), flops + 2 * depth * times * math.prod(shapes[-1])
    return numbers, flops


def _equations(jaxpr: Jaxpr, times: int = 1) -> Iterator[tuple[JaxprEqn, int]]:
    """All of a jaxpr's equations, nested ones too, each with how often it runs."""
    for equation in jaxpr.eqns:
        yield equation, times
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(
                inner, times * (equation.params["length"] if equation.primitive.name == "scan" else 1)
            )
