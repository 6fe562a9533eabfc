"""JAX as attention's Arithmetic."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from narrowcast.jax._host import JaxHost
from narrowcast_core.attention.call import Call
from narrowcast_core.host import Array

Result = tuple[Array, Array]
"""The output and, if it was asked for, each head's largest logit."""


class _Arithmetic(JaxHost):
    def detach(self, x: Array) -> Array:
        return lax.stop_gradient(x)

    def einsum(self, subscripts: str, a: Array, b: Array, dtype: str) -> Array:
        exact = lax.Precision.HIGHEST if dtype == "float32" else None
        a, b = a.astype(dtype), b.astype(dtype)
        return jnp.einsum(subscripts, a, b, precision=exact, preferred_element_type=jnp.float32)

    def search(self, ordered: Array, values: Array) -> Array:
        return jax.vmap(lambda a, v: jnp.searchsorted(a, v, side="right"))(ordered, values)

    def gather(self, table: Array, index: Array) -> Array:
        return jnp.take_along_axis(table, index, 1)


ARITHMETIC = _Arithmetic()


def dropping(call: Call, rng: Array) -> Callable[[Array], Array]:
    def drop(weights: Array) -> Array:
        kept = jax.random.bernoulli(rng, 1 - call.dropout, weights.shape)
        return weights * (kept / (1 - call.dropout)).astype(weights.dtype)

    return drop
