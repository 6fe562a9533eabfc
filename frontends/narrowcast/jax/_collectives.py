"""The core's collectives, inside `shard_map`. XLA decides what overlaps them."""

import jax.numpy as jnp
from jax import Array, lax

from narrowcast_core.collectives import Group


class JaxCollectives:
    def index(self, group: Group) -> Array:
        return lax.axis_index(group.name)

    def all_reduce(self, x: Array, group: Group) -> Array:
        return lax.psum(x, group.name)  # type: ignore[no-any-return]

    def all_max(self, x: Array, group: Group) -> Array:
        bits = lax.bitcast_convert_type(x, jnp.int32) & 0x7FFFFFFF  # A NaN may have its sign set.
        return lax.bitcast_convert_type(lax.pmax(bits, group.name), x.dtype)

    def all_gather(self, x: Array, group: Group) -> Array:
        return lax.all_gather(x, group.name, tiled=True)  # type: ignore[no-any-return]

    def reduce_scatter(self, x: Array, group: Group) -> Array:
        return lax.psum_scatter(x, group.name, tiled=True)  # type: ignore[no-any-return]

    def all_to_all(self, x: Array, group: Group) -> Array:
        return lax.all_to_all(x, group.name, 0, 0, tiled=True)  # type: ignore[no-any-return]

    def shift(self, x: Array, group: Group, by: int = 1) -> Array:
        ring = [(rank, (rank + by) % group.size) for rank in range(group.size)]
        return lax.ppermute(x, group.name, ring)  # type: ignore[no-any-return]

    def wait(self, started: Array) -> Array:
        return started
