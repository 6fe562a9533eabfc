"""Activations on their own. XLA fuses and differentiates them."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from narrowcast.jax._host import HOST
from narrowcast_core.host import Array, check_float
from narrowcast_core.numerics import activations

__all__ = ["activation"]


def activation(
    x: Array, activation_type: Sequence[str], activation_params: Mapping[str, float] | None = None
) -> Array:
    """`[..., n, F]` -> `[..., F]`: the product of `n` branches, each through its own function.

    Args:
        activation_type: one or two of gelu (the tanh form), quick_gelu, relu, squared_relu, silu,
            sigmoid, linear, clamped_silu and clamped_linear. A linear one takes the last slice.
        activation_params: for the clamped pair, any of `limit`, `alpha` and `glu_linear_offset`.
    """
    function, x = activations.from_branches(activation_type, activation_params), jnp.asarray(x)
    check_float("x", x.dtype.name)
    if x.ndim < 2 or x.shape[-2] != function.branches:
        raise ValueError(
            f"for {activation_type!r}, x must be [..., {function.branches}, F]; got {x.shape}"
        )

    @jax.checkpoint  # Backward would otherwise hold fp32 copies.
    def compute(x: Array) -> Array:
        branches = (x[..., i, :].astype(jnp.float32) for i in range(function.branches))
        return function.value(HOST, *branches).astype(x.dtype)

    return compute(x)
