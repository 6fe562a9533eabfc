"""Runs attention on each device's part of the batch, the heads and the sequence.

XLA can split the plain form by itself. cuDNN's call and context parallelism need `shard_map`, and
so must be told how: by the query's type on Explicit mesh axes, and by the MeshResource on others.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src.mesh import thread_resources
from jax.sharding import PartitionSpec

from narrowcast.jax import _mesh, _partition
from narrowcast.jax._collectives import own_part
from narrowcast.jax._context_parallel import Context
from narrowcast.jax._mesh import Names, bound_size, data_axes, tensor_axes
from narrowcast_core.attention.call import alibi_slopes
from narrowcast_core.attention.operands import Operands
from narrowcast_core.host import Array

_CONSTANT = "queries", "keys", "hidden", "slopes"
"""The operands that have no gradient."""


class Split(NamedTuple):
    """The mesh axes that attention makes manual, and those of them that split each of its axes."""

    manual: frozenset[str]
    batch: Names
    heads: Names
    sequence: Names
    unknown: Names
    """The Auto axes of several devices that are left to XLA."""


def split_of(query: Array, context: Context | None) -> Split:
    mesh, typed = _partition.mesh_around(query), _partition.explicit_spec(query)
    resource = _mesh.global_mesh_resource()
    free = [name for name in mesh.axis_names if not bound_size(name)]
    sequence = (context.group.name,) if context and not context.local else ()
    taken = set(sequence)

    def splitting(axis: int, named: Names) -> Names:
        chosen: Names = ()
        for name in *_mesh.names_in(typed[axis]), *(n for n in named if n in mesh.auto_axes):
            fits = query.shape[axis] % _mesh.devices_along(mesh, (*chosen, name)) == 0
            if fits and name not in taken:
                chosen += (name,)
                taken.add(name)
        return chosen

    batch, heads = splitting(0, data_axes()), splitting(2, tensor_axes())
    known = {*taken, *mesh.explicit_axes, *data_axes(), *tensor_axes()}
    known |= {resource.cp_resource, resource.pp_resource}
    unknown = tuple(name for name in free if name not in known and mesh.shape[name] > 1)
    return Split(frozenset(free) - set(unknown), batch, heads, sequence, unknown)


def slopes(heads: int) -> Array:
    """ALiBi's. Inside `shard_map`, the MeshResource's tensor axis splits the model's heads."""
    names = tuple(name for name in dict.fromkeys(tensor_axes()) if bound_size(name))
    every = alibi_slopes(np.arange(heads * math.prod(map(bound_size, names))))
    every = jnp.array(every, jnp.float32).reshape(1, -1, 1, 1)
    return own_part(every, 1, names) if names else every


def per_device(split: Split, attend: Callable[..., Any], x: Operands, rng: Array) -> Any:
    """`attend(x, rng)` on each device's part. The Tokens and a mask's keys stay whole rows."""
    batch, heads, sequence = (names or None for names in (split.batch, split.heads, split.sequence))
    mesh, groups = _partition.mesh_around(x.query), x.key.shape[2]
    repeats = math.lcm(groups, _mesh.devices_along(mesh, heads)) // groups

    def local(x: Operands, rng: Array) -> Any:
        if repeats > 1:  # Several devices read the same group.
            key, value = (own_part(a.repeat(repeats, 2), 2, split.heads) for a in x[1:3])
            x = x._replace(key=key, value=value)
        for name in () if rng is None else split.batch + split.heads:
            rng = jax.random.fold_in(rng, lax.axis_index(name))
        out, largest = attend(x, rng)
        return out, lax.pmax(largest, split.batch) if batch and largest is not None else largest

    def specs(arrays: Any, *axes: Any) -> Any:
        def spec(a: Array) -> Any:
            sizes = zip(axes, a.shape, strict=False)
            return PartitionSpec(*(None if size == 1 else names for names, size in sizes))

        return jax.tree.map(spec, arrays)

    given = Operands._make(
        (
            rows := PartitionSpec(batch, sequence, heads),
            *specs((x.key, x.value), batch, sequence, heads if repeats == 1 else None),
            *specs((x.queries, x.keys), batch),
            *specs((x.hidden, x.bias, x.slopes), batch, heads, sequence),
            specs(x.sinks, heads),
        )
    )
    # Under the older `with mesh:`, nothing else may tell `jit` which devices to use.
    devices = thread_resources.env.physical_mesh
    on = devices if not devices.empty and devices.abstract_mesh == mesh else mesh
    mapped = functools.partial(jax.shard_map, mesh=on, axis_names=split.manual)
    inputs = given, PartitionSpec()
    forward = mapped(local, in_specs=inputs, out_specs=(rows, PartitionSpec(heads)))
    if not mesh.manual_axes:
        return forward(x, rng)

    # JAX cannot pass residuals out of a shard_map inside another, so backward makes them again.
    def gradients(x: Operands, rng: Array, grad: Array) -> Operands:
        def output(d: Operands) -> Array:
            return local(d._replace(**{name: getattr(x, name) for name in _CONSTANT}), rng)[0]

        return jax.vjp(output, _varied(x))[1](grad)[0]  # type: ignore[no-any-return]

    backward = mapped(gradients, in_specs=(*inputs, rows), out_specs=_varied(given))
    nested = jax.custom_vjp(forward)
    nested.defvjp(
        lambda *inputs: (forward(*inputs), inputs),
        lambda inputs, grads: (backward(*inputs, grads[0]), None),
    )
    return nested(x, rng)


def _varied(x: Operands) -> Operands:
    return x._replace(**dict.fromkeys(_CONSTANT))
