"""Matrix products: operands in the compute dtype, sums in float32, and a weight's gradient left in float32."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax


@dataclass(frozen=True)
class Precision:
    operands: str
    activations: str
    """What lies between products."""

    def einsum(self, formula: str, a: Array, b: Array, result: str = "float32") -> Array:
        exact = lax.Precision.HIGHEST if self.operands == "float32" else None  # A GPU would otherwise use TF32.
        a, b = a.astype(self.operands), b.astype(self.operands)
        return jnp.einsum(formula, a, b, precision=exact, preferred_element_type=result)

    def weight_gradient(self, x: Array, dy: Array) -> Array:
        return self.einsum("ti,to->io", x, dy)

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
    return precision.einsum("to,io->ti", dy, weight, precision.activations), precision.weight_gradient(x, dy)


_linear.defvjp(_linear_forward, _linear_backward)
