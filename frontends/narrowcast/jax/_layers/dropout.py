"""Dropout, from a key."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from narrowcast_core.host import Array


def dropout(x: Array, key: Array, rate: float, shared: Sequence[int]) -> Array:
    """One mask serves all of each axis in `shared`. It multiplies, so an inf or NaN stays seen."""
    if not all(-x.ndim <= axis < x.ndim for axis in shared):
        raise ValueError(f"the dropout dims {shared} are out of range for the shape {x.shape}")
    axes = [axis % x.ndim for axis in shared]
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    factor = jnp.where(jax.random.bernoulli(key, 1 - rate, shape), 1 / (1 - rate), 0)
    return (x.astype(jnp.float32) * factor).astype(x.dtype)
