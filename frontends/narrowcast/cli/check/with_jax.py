"""`comparing.Framework`, for JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from narrowcast.jax._host import HOST as HOST
from narrowcast.jax._host import default_device
from narrowcast.jax.dense import dense
from narrowcast.jax.quantize import QuantizerFactory
from narrowcast.recipe import Recipe
from narrowcast_core.host import Array, Arrays

UPDATES_IN_PLACE = False


def array(values: Any, dtype: str) -> Array:
    return jax.device_put(values.astype(jnp.dtype(dtype)), jax.local_devices(backend="cpu")[0])


def move(x: Array) -> Array:
    return jax.device_put(x, default_device())


def numpy(x: Array) -> Any:
    return (
        np.asarray(x).astype(np.float32) if jnp.issubdtype(x.dtype, jnp.floating) else np.asarray(x)
    )


def train(recipe: Recipe, x: Array, w: Array, bias: Array, g: Array) -> Arrays:
    @jax.jit
    def step(g: Array, *operands: Any) -> Any:
        y, pullback = jax.vjp(lambda x, w, b, q: dense(x, w.T, b, quantizer_set=q), *operands)
        return y, *pullback(g)

    with jax.default_device(next(iter(x.devices()))):
        quantizers = QuantizerFactory.create_set(fp8_recipe=recipe, emulate=True)
        for _ in range(2):
            *results, quantizers = step(g, x, w, bias, quantizers)
    return tuple(results)
