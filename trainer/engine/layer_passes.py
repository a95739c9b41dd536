"""A layer's forward and backward passes as two separate functions, joined only by a list of residual arrays."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from longstride.trainer.costs.memory import width_of
from longstride.trainer.engine.extras import accumulate, attach
from longstride.trainer.engine.interleave import OnResult, interleave
from longstride.trainer.engine.layer_weights import Arrays, LayerWeights, Operands
from longstride.trainer.kernels import cudnn, fp8
from longstride.trainer.kernels.kept import LARGEST_LOGITS, ROUTES
from longstride.trainer.model.compute_spec import ComputeSpec
from longstride.trainer.model.context import Context
from longstride.trainer.model.layer import Layer

Hidden = tuple[Array, ...]
"""The hidden states of each chunk of a microbatch's rows."""
Contexts = tuple[Context, ...]
Residuals = list[list[Array]]
"""The arrays that the backward pass needs, for each chunk."""


class LayerPasses:
    """`jax.vjp` returns a pytree of residuals. Those that are the layer's own arguments, such as its weights, are not
    stored: the backward pass is given them again. `keeps` names the activations that are stored and not recomputed."""

    def __init__(self, spec: ComputeSpec, weights: LayerWeights, keeps: frozenset[str]) -> None:
        self._spec, self._weights, self._keeps = spec, weights, keeps | {fp8.SCALE, ROUTES, LARGEST_LOGITS}
        self._rebuild: Callable[[list[Array]], Any]
        # Under `jit`, each is traced once however many layers there are.
        self._forward, self._backward = jax.jit(self._forward_chunk), jax.jit(self._backward_chunk)

    def residual_shapes(self, x: Hidden, weights: Operands, contexts: Contexts) -> Any:
        return [self._forward.eval_shape(x[0], weights, jnp.int32(0), contexts[0])[1]] * len(x)

    def forward(
        self, x: Hidden, weights: Operands, index: Array, contexts: Contexts, store: OnResult | None = None
    ) -> tuple[Hidden, Residuals]:
        """Returns the hidden states and the residuals. `store` is given each residual as soon as it is made."""

        def on_result(chunk: int, number: int, value: Array) -> Array:
            return store(chunk, number - 1, value) if store and number else value

        calls = [(x, weights, index, context) for x, context in zip(x, contexts, strict=True)]
        results, _ = _run(self._forward, calls, store and on_result)
        return tuple(y for y, _ in results), [residuals for _, residuals in results]

    def backward(
        self,
        d_y: Hidden,
        residuals: Residuals,
        weights: Operands,
        index: Array,
        contexts: Contexts,
        turnover: Any = None,
    ) -> tuple[Hidden, Arrays, Any]:
        """`turnover` holds the weights being all-gathered and the gradients to reduce-scatter next, and is returned. On
        a GPU, a barrier divides this pass between those two transfers, in proportion to their bytes."""
        spec, gathered = self._spec, 1 if self._spec.fp8 else width_of(self._spec.precision.operands)
        share = gathered / (gathered + width_of(spec.sharding.travel_dtype))
        calls = [(*each, weights, index) for each in zip(d_y, residuals, contexts, strict=True)]
        results, turnover = _run(
            self._backward, calls, None, turnover, share if turnover and not spec.precision.on_cpu else 0
        )
        gradients = reduce(accumulate, (each for _, each in results))
        return tuple(d_x for d_x, _ in results), self._weights.for_travel(gradients), turnover

    def _forward_chunk(self, x: Array, gathered: Operands, index: Array, context: Context) -> tuple[Array, list[Array]]:
        weights, operands = self._weights.for_use(gathered)

        def layer(x: Array, weights: Arrays) -> Array:
            return attach(*Layer(self._spec, weights, operands)(x, context, index), weights, context)

        policed = layer if self._spec.keeps_all else jax.checkpoint(layer, policy=self._is_kept, prevent_cse=False)
        y, pullback = jax.vjp(policed, x, weights)
        leaves, structure = jax.tree.flatten(pullback)
        given = [id(array) for array in jax.tree.leaves((weights, operands, index, context))]
        # A constant is no tracer, and is the same in every layer.
        kept = {id(leaf): leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer) and id(leaf) not in given}
        places = {key: place for place, key in enumerate([*given, *kept])}
        sources = [(places[id(leaf)], None) if id(leaf) in places else (None, leaf) for leaf in leaves]
        self._rebuild = lambda arrays: jax.tree.unflatten(
            structure, [leaf if n is None else arrays[n] for n, leaf in sources]
        )
        return y, list(kept.values())

    def _backward_chunk(
        self, d_y: Array, residuals: list[Array], context: Context, gathered: Operands, index: Array
    ) -> tuple[Array, Arrays]:
        if not (self._spec.keeps_all or self._spec.model.scans):  # Otherwise XLA would skip the recomputation.
            d_y, residuals = lax.optimization_barrier((d_y, residuals))
        pullback = self._rebuild(jax.tree.leaves((*self._weights.for_use(gathered), index, context)) + residuals)
        return pullback(d_y)  # type: ignore[no-any-return]

    def _is_kept(self, primitive: Any, *_: Any, name: str | None = None, **__: Any) -> bool:
        return (cudnn.KEPT_AS.get(primitive.name) or name) in self._keeps


def _run(
    function: Any, calls: list[Any], on_result: OnResult | None = None, arriving: Any = None, share: float = 0.0
) -> tuple[list[Any], Any]:
    if len(calls) == 1 and on_result is None and not share:
        return [function(*calls[0])], arriving
    traced = function.trace(*calls[0])
    results, arriving = interleave(traced.jaxpr, [jax.tree.leaves(call) for call in calls], on_result, arriving, share)
    return [jax.tree.unflatten(jax.tree.structure(traced.out_info), flat) for flat in results], arriving
