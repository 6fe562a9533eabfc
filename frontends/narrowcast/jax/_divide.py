"""IEEE division, on devices where XLA's may be a few units off in the last place."""

import jax.numpy as jnp
from jax import lax

from narrowcast_core.host import Array

_ONE = 1 << 23


def _fields(x: Array) -> tuple[Array, Array]:
    """The exponent field, with the sign above it, and the significand as an integer."""
    bits = lax.bitcast_convert_type(x, jnp.int32)
    return bits >> 23, (bits & (_ONE - 1)) | _ONE


def corrected(a: Array, b: Array, quotient: Array) -> Array:
    """`a / b` to the nearest, from an estimate, which stands unless all are positive and normal."""
    (a_exponent, top), (b_exponent, bottom), (q_exponent, guess) = map(_fields, (a, b, quotient))
    smaller = (top < bottom).astype(jnp.int32)
    exponent = a_exponent - b_exponent + 127 - smaller
    # The estimate may have strayed into a neighbouring binade.
    guess = jnp.where(
        q_exponent > exponent, guess << 1, jnp.where(q_exponent < exponent, guess >> 1, guess)
    )
    remainder = (
        top << (23 + smaller)
    ) - guess * bottom  # Both terms wrap; the difference is small.
    guess += (2 * remainder + bottom) // (2 * bottom)
    exact = lax.bitcast_convert_type(((exponent - 1) << 23) + guess, jnp.float32)
    exponents = jnp.stack([a_exponent, b_exponent, q_exponent, exponent])
    return jnp.where(((exponents > 0) & (exponents < 255)).all(0), exact, quotient)
