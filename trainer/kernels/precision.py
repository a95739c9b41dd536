"""Mixed-precision matmuls: operands are in the compute dtype or fp8, while sums and weights' gradients are float32."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from longstride.trainer.kernels import fp8
from longstride.trainer.kernels.fp8 import Scaled

Operand = Array | Scaled


@dataclass(frozen=True)
class Precision:
    operands: str
    on_cpu: bool

    @property
    def activations(self) -> str:
        """The dtype of the values between matmuls. A CPU is fast only with float32 there."""
        return "float32" if self.on_cpu else self.operands

    def cast(self, x: Array) -> Array:
        """Makes `x` an operand of `linear`."""
        return lax.stop_gradient(x).astype(self.operands)

    def einsum(self, formula: str, a: Operand, b: Operand, result: str = "float32") -> Array:
        if isinstance(a, Scaled) and isinstance(b, Scaled):
            if self.on_cpu:  # Every fp8 value is a bfloat16 value too.
                return self.einsum(formula, a.values, b.values, result) * (a.scale * b.scale)
            # The highest precision turns off cuBLAS's fast accumulation, which is too coarse for gradients.
            exact = lax.Precision.HIGHEST if fp8.BACKWARD in (a.values.dtype, b.values.dtype) else None
            product = _fp8_product(formula, a.values, b.values, exact, result)
            return product * (a.scale * b.scale).astype(result)
        assert not isinstance(a, Scaled) and not isinstance(b, Scaled)
        exact = lax.Precision.HIGHEST if self.operands == "float32" else None  # A GPU would otherwise use TF32.
        a, b = a.astype(self.operands), b.astype(self.operands)
        return jnp.einsum(formula, a, b, precision=exact, preferred_element_type=result)

    def sum_of_outer(self, a: Operand, b: Operand) -> Array:
        """`a.mT @ b` in float32, the form of a weight's gradient."""
        if not self.on_cpu:
            return self.einsum("...ti,...to->...io", a, b)
        if isinstance(a, Scaled) and isinstance(b, Scaled):
            return self.sum_of_outer(a.values, b.values) * (a.scale * b.scale)
        assert not isinstance(a, Scaled) and not isinstance(b, Scaled)
        if a.ndim == 3 and self.operands == "float32":  # A pair of experts is too small to repay a transpose.
            return self.einsum("eti,eto->eio", a, b)
        if a.shape[-1] > b.shape[-1]:
            return self.sum_of_outer(b, a).mT
        # XLA's fast CPU kernels take no transposed left operand, so the narrower one is really transposed first. The
        # barriers stop XLA from folding a transpose back in, which in bfloat16 leaves a matmul that it cannot run.
        turned = lax.optimization_barrier(a.astype(self.operands).mT.ravel()).reshape(a.mT.shape)
        return lax.optimization_barrier(self.einsum("...it,...to->...io", turned, b))  # type: ignore[no-any-return]

    def linear(self, x: Array, weight: Array, operands: tuple[Operand, Operand], turned: bool = False) -> Array:
        """[tokens, in] activations times an [in, out] float32 weight, or a stack of each. The matmul reads `operands`,
        which are the two after their cast. `x` and `weight` only receive the gradients. With `turned`, the weight's
        gradient is computed as [out, in], because it will be transposed to that anyway."""
        return _linear(self, turned, x, weight, operands)

    def linears(self, x: Array, weights: list[Array], operands: tuple[Operand, list[Operand]]) -> list[Array]:
        """`linear` by each of several weights that are not in fp8, with one backward pass for all."""
        return _linears(self, x, weights, operands)


def _fp8_product(formula: str, a: Array, b: Array, precision: lax.Precision | None, result: str) -> Array:
    """`jnp.einsum` refuses two kinds of fp8, and would widen them."""
    left, right = formula.replace("...", "").partition("->")[0].split(",")
    (shared,) = set(left) & set(right)
    contracted = (((left.index(shared),), (right.index(shared),)), ((), ()))
    return lax.dot_general(a, b, contracted, precision, preferred_element_type=result)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _linear(precision: Precision, turned: bool, x: Array, weight: Array, operands: tuple[Operand, Operand]) -> Array:
    return precision.einsum("...ti,...io->...to", *operands, precision.activations)


def _linear_forward(precision: Precision, turned: bool, x: Array, weight: Array, operands: Any) -> tuple[Array, Any]:
    return _linear.fun(precision, turned, x, weight, operands), operands


def _linear_backward(precision: Precision, turned: bool, operands: Any, dy: Array) -> tuple[Array, Array, None]:
    x, weight = operands
    pull = fp8.quantize(dy, fp8.BACKWARD) if isinstance(weight, Scaled) else dy
    d_weight = precision.sum_of_outer(pull, x).mT if turned else precision.sum_of_outer(x, pull)
    return precision.einsum("...to,...io->...ti", pull, weight, precision.activations), d_weight, None


_linear.defvjp(_linear_forward, _linear_backward)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _linears(precision: Precision, x: Array, weights: list[Array], operands: Any) -> list[Array]:
    return [precision.einsum("ti,io->to", operands[0], each, precision.activations) for each in operands[1]]


def _linears_backward(precision: Precision, operands: Any, d_ys: list[Array]) -> tuple[Array, list[Array], None]:
    joined = operands[0], jnp.concatenate(operands[1], axis=1)
    d_x, d_weights, _ = _linear_backward(precision, False, joined, jnp.concatenate(d_ys, axis=1))
    return d_x, list(lax.split(d_weights, [d_y.shape[1] for d_y in d_ys], axis=1)), None


_linears.defvjp(lambda precision, *given: (_linears.fun(precision, *given), given[-1]), _linears_backward)
