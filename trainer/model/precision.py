"""Matrix products: operands in the compute dtype, sums in float32, and a weight's gradient left in float32."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax


@dataclass(frozen=True)
class Precision:
    operands: str
    on_cpu: bool

    @property
    def activations(self) -> str:
        """What lies between products. A CPU's are fast only with float32 results, and so is all else that it does."""
        return "float32" if self.on_cpu else self.operands

    def einsum(self, formula: str, a: Array, b: Array, result: str = "float32") -> Array:
        exact = lax.Precision.HIGHEST if self.operands == "float32" else None  # A GPU would otherwise use TF32.
        a, b = a.astype(self.operands), b.astype(self.operands)
        return jnp.einsum(formula, a, b, precision=exact, preferred_element_type=result)

    def sum_of_outer(self, a: Array, b: Array) -> Array:
        """`a.mT @ b` in float32, the form of a weight's gradient."""
        if not self.on_cpu:
            return self.einsum("...ti,...to->...io", a, b)
        if a.shape[-1] > b.shape[-1]:
            return self.sum_of_outer(b, a).mT
        # XLA's fast CPU kernels take no transposed left operand, so the narrower one is really transposed first. The
        # barriers stop XLA from folding a transpose back in, which in bfloat16 leaves a product that it cannot run.
        turned = lax.optimization_barrier(a.astype(self.operands).mT.ravel()).reshape(a.mT.shape)
        return lax.optimization_barrier(self.einsum("...it,...to->...io", turned, b))  # type: ignore[no-any-return]

    def linear(self, x: Array, weight: Array) -> Array:
        """[tokens, in] activations times a float32 [in, out] weight."""
        return _linear(self, x, weight)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _linear(precision: Precision, x: Array, weight: Array) -> Array:
    return _linear_forward(precision, x, weight)[0]


def _linear_forward(precision: Precision, x: Array, weight: Array) -> tuple[Array, tuple[Array, Array]]:
    x, weight = x.astype(precision.operands), weight.astype(precision.operands)
    return precision.einsum("ti,io->to", x, weight, precision.activations), (x, weight)


def _linear_backward(precision: Precision, kept: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, weight = kept
    return precision.einsum("to,io->ti", dy, weight, precision.activations), precision.sum_of_outer(x, dy)


_linear.defvjp(_linear_forward, _linear_backward)
