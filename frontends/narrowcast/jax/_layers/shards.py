"""Tensor parallelism inside `shard_map`, where a layer has one device's shards.

A layer's options stay the whole model's, since NNX builds it before there is a `shard_map`. The
collectives are JAX's own, so autodiff supplies those of backward.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from narrowcast.jax import _partition
from narrowcast.jax._collectives import own_part
from narrowcast.jax._layers.base import Parameter
from narrowcast.jax._mesh import bound_size, global_mesh_resource, tensor_axes
from narrowcast_core.collectives import Group
from narrowcast_core.host import Array
from narrowcast_core.layers.transformer import Heads


def tensor_group(sharded: bool = True) -> Group | None:
    """The MeshResource's tensor axis, if it is manual and has several devices."""
    mesh = jax.sharding.get_abstract_mesh()
    names = tensor_axes() if sharded and mesh.manual_axes else ()
    groups = (Group(name, mesh.shape[name]) for name in names if name in mesh.manual_axes)
    return next((group for group in groups if group.size > 1), None)


def sequence_group(sequence_parallel: bool) -> Group | None:
    """The same, if it also splits the tokens between the products."""
    name = global_mesh_resource().tpsp_resource if sequence_parallel else None
    if bound_size(name) < 2:
        return None
    if name not in jax.sharding.get_abstract_mesh().manual_axes:
        raise ValueError(
            f"sequence parallelism runs along a mesh axis, but vmap has bound {name!r}, so each "
            "part would see only its own tokens; use shard_map, or give vmap another axis_name"
        )
    return tensor_group()


def count(group: Group | None) -> int:
    return group.size if group else 1


def share(what: str, size: int, group: Group | None) -> int:
    if group and size % group.size:
        raise ValueError(
            f"the {group.size} devices along {group.name!r} must split {what} evenly; got {size}. "
            "Inside shard_map too, a layer's sizes are those of the whole model"
        )
    return size // count(group)


def of_heads(heads: Heads, sharded: bool = True) -> Heads:
    group = tensor_group(sharded)
    queries = share("num_attention_heads", heads.queries, group)
    return heads._replace(queries=queries, groups=share("num_gqa_groups", heads.groups, group))


def own_heads(x: Any, heads: int) -> Any:
    """Of a mask or a bias, `[..., heads, queries, keys]`, if it has all the model's heads."""
    whole = getattr(x, "ndim", 0) >= 3 and x.shape[-3] == heads
    return own_part(x, x.ndim - 3, group.name) if whole and (group := tensor_group()) else x


def cut(whole: Parameter, axis: int, group: Group | None) -> Parameter:
    """Its shard, which starts with the values that it has in the whole."""
    if group is None:
        return whole
    shape, axis = list(whole.shape), axis % len(whole.shape)
    shape[axis] = share(f"axis {axis} of a parameter of shape {whole.shape}", shape[axis], group)

    def initialize(key: Array, _: tuple[int, ...], dtype: Any) -> Array:
        return own_part(whole.initializer(key, whole.shape, dtype), axis, group.name)

    advice = (
        f"inside shard_map each device takes its shard of {whole.shape}, so in_specs must split "
        f"axis {axis} over {group.name!r}, and no other axis"
    )
    return Parameter(tuple(shape), initialize, whole.axes, advice)


def check_whole(name: str, x: Any, group: Group | None, way_out: str) -> None:
    """The devices' results are summed, so they must be of the same tokens."""
    if group and group.name in _partition.varying_axes(x):
        raise ValueError(
            f"{name} varies along {group.name!r}, but tensor parallelism needs the same on each "
            f"of those devices. If it is split by sequence, {way_out}. If it was gathered, use "
            "all_gather(to='invarying')"
        )


def once(bias: Array, group: Group | None) -> Array:
    """A bias for terms that will be summed: only the first device adds it."""
    if group is None or bias is None:
        return bias
    return jnp.where(lax.axis_index(group.name) == 0, bias, 0)


def summed(term: Array, group: Group | None) -> Array:
    return lax.psum(term, group.name) if group else term
