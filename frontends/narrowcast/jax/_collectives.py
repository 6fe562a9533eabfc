"""The core's collectives, inside `shard_map`. XLA decides what overlaps them."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from narrowcast.jax._mesh import Names
from narrowcast_core.collectives import Group


def _as_bytes(x: Array, move: Callable[[Array], Array]) -> Array:
    """XLA may widen FP8 for a collective."""
    if not x.dtype.name.startswith("float8"):
        return move(x)
    return lax.bitcast_convert_type(move(lax.bitcast_convert_type(x, jnp.uint8)), x.dtype)


def largest(x: Array, names: Names) -> Array:
    """Of fp32 magnitudes, over these mesh axes. As integers, a NaN is the largest."""
    if not names:
        return x
    bits = lax.bitcast_convert_type(x, jnp.int32) & 0x7FFFFFFF  # A NaN may have its sign set.
    return lax.bitcast_convert_type(lax.pmax(bits, names), x.dtype)


def own_part(x: Array, axis: int, names: str | Names) -> Array:
    """This device's part of an axis, of which those along these mesh axes each hold the whole."""
    size = x.shape[axis] // lax.axis_size(names)
    return lax.dynamic_slice_in_dim(x, lax.axis_index(names) * size, size, axis)


class JaxCollectives:
    def index(self, group: Group) -> Array:
        return lax.axis_index(group.name)

    def all_reduce(self, x: Array, group: Group) -> Array:
        return lax.psum(x, group.name)  # type: ignore[no-any-return]

    def all_max(self, x: Array, group: Group) -> Array:
        return largest(x, (group.name,))

    def all_gather(self, x: Array, group: Group) -> Array:
        if not x.size:  # JAX's check of the program would fail, and hang as it reports that.
            return jnp.concatenate([x] * group.size)
        return _as_bytes(x, lambda x: lax.all_gather(x, group.name, tiled=True))

    def reduce_scatter(self, x: Array, group: Group) -> Array:
        if not x.size:
            return x[: len(x) // group.size]
        return lax.psum_scatter(x, group.name, tiled=True)  # type: ignore[no-any-return]

    def all_to_all(self, x: Array, group: Group) -> Array:
        return _as_bytes(x, lambda x: lax.all_to_all(x, group.name, 0, 0, tiled=True))

    def shift(self, x: Array, group: Group, by: int = 1) -> Array:
        ring = [(rank, (rank + by) % group.size) for rank in range(group.size)]
        return _as_bytes(x, lambda x: lax.ppermute(x, group.name, ring))

    def wait(self, started: Array) -> Array:
        return started
