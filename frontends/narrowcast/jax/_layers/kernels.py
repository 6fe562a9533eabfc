"""A kernel as a Parameter, with its initial values."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.nn import initializers

from narrowcast.jax._layers.base import Axes, Initializer, Parameter
from narrowcast_core.host import Array

_DEFAULT = initializers.variance_scaling(1.0, "fan_in", "truncated_normal")


def kernel_initializer(given: Initializer | None, default: Initializer = _DEFAULT) -> Initializer:
    def initialize(*arguments: Any) -> Array:
        value = (given or default)(*arguments)
        if not hasattr(value, "reshape"):
            raise TypeError(
                f"a kernel's initialiser must return a bare array; got a {type(value).__name__}. "
                "Shard the kernel through its logical axis names, such as kernel_axes"
            )
        return value

    return initialize


def kernel(
    summed: tuple[int, ...], features: tuple[int, ...], initializer: Initializer, axes: Axes
) -> Parameter:
    def as_matrix(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
        """Initialisers read the fan-in from a matrix."""
        return initializer(key, (math.prod(summed), math.prod(features)), dtype).reshape(shape)

    return Parameter(summed + features, as_matrix, axes)


def side_by_side(*initializers: Initializer) -> Initializer:
    """Fills equal runs of a matrix's columns, each as a matrix of its own."""

    def initialize(key: Array, shape: tuple[int, int], dtype: Any) -> Array:
        each, keys = (
            (shape[0], shape[1] // len(initializers)),
            jax.random.split(key, len(initializers)),
        )
        return jnp.hstack([f(k, each, dtype) for f, k in zip(initializers, keys, strict=True)])

    return initialize
