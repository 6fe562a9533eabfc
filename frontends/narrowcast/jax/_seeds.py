"""The seed of a layer's stochastic rounding."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from narrowcast.jax._quantized import is_quantized
from narrowcast_core.host import Array


def seed_for(x: Any, depth: int, rng: Array) -> Array:
    """Without `rng`, one that changes whenever the data does. `depth` axes make up its rows."""
    if rng is not None:
        return jax.random.bits(rng, (2,), jnp.uint32).view(jnp.int32)
    x, depth = (x._stored[0], 1) if is_quantized(x) else (x, depth)
    x, first = lax.stop_gradient(x), (slice(1),)
    edges = x[first * depth], x[(..., *first * (x.ndim - depth))]
    bits = (lax.bitcast_convert_type(edge.astype(jnp.float32), jnp.int32) for edge in edges)
    return jnp.stack([each.sum(dtype=jnp.int32) for each in bits])


def key_from(seed: Array) -> Array:
    """The ops' key: the seed, and then a shard's origin, which starts at zero."""
    return None if seed is None else jnp.pad(seed, (0, 2))
