"""Dropout, from a key."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from narrowcast.jax import _partition
from narrowcast.jax._manual import own_key
from narrowcast.jax._mesh import data_axes, global_mesh_resource, names_in, tensor_axes
from narrowcast_core.host import Array


def dropout(
    x: Array,
    key: Array,
    rate: float,
    shared: Sequence[int],
    transposed: bool,
    context_axis: str = "",
    sequence_axis: str | None = None,
    inner: bool = False,
) -> Array:
    """One mask serves all of each axis in `shared`. It multiplies, so an inf or NaN stays seen.

    The other arguments say how `shard_map` may have split `x`.

    Args:
        transposed: the sequence comes before the batch.
        context_axis: the mesh axis that splits the sequence, if not the MeshResource's.
        sequence_axis: one that splits it further, for sequence parallelism.
        inner: the features are those that tensor parallelism splits.
    """
    if not all(-x.ndim <= axis < x.ndim for axis in shared):
        raise ValueError(f"the dropout dims {shared} are out of range for the shape {x.shape}")
    axes = [axis % x.ndim for axis in shared]
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    batch, sequence = (0, 0) if x.ndim < 3 else (1, 0) if transposed else (0, 1)
    context = names_in(context_axis or global_mesh_resource().cp_resource) + names_in(sequence_axis)
    split = dict.fromkeys(data_axes(), batch) | dict.fromkeys(context, sequence)
    split |= dict.fromkeys(tensor_axes() * inner, x.ndim - 1)
    key = own_key(key, x, tuple(split), tuple(name for name in split if split[name] in axes))

    def drop(x: Array, key: Array) -> Array:
        factor = jnp.where(jax.random.bernoulli(key, 1 - rate, shape), 1 / (1 - rate), 0)
        return (x.astype(jnp.float32) * factor).astype(x.dtype)

    # On Explicit axes, each device would draw the whole mask.
    return _partition.keeping_split(drop, x, key)
