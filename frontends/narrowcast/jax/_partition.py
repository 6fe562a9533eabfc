"""What an array's type says of the mesh: its Explicit axes, and the manual ones where it varies."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from narrowcast.jax._mesh import Entry, current_mesh, names_in
from narrowcast_core.host import Array, Arrays


def mesh_of(arrays: Arrays) -> Any:
    """The abstract mesh that they are on. It is empty if their shardings are not yet known."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays))
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def mesh_around(x: Array) -> Any:
    """The abstract mesh that is in force, or else the one that `x` is on. It may be empty."""
    mesh = current_mesh()
    return mesh_of((x,)) if mesh.empty else mesh


def varying_axes(*arrays: Array) -> frozenset[str]:
    """Under `shard_map`, the mesh axes along which any of these differs from device to device."""
    return frozenset().union(
        *(jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(arrays))
    )


def vary(x: Array, axes: frozenset[str]) -> Array:
    missing = () if x is None else tuple(sorted(axes - varying_axes(x)))
    return jax.lax.pcast(x, missing, to="varying") if missing else x


def alike(tree: Any, *others: Any) -> Any:
    """Marks its arrays as varying wherever one of them, or of `others`, does.

    Under `shard_map`, that is what sums an operand's gradient over the devices that share it.
    """
    axes = varying_axes(tree, *others)
    return jax.tree.map(lambda x: vary(x, axes), tree)


def explicit_spec(x: Array) -> tuple[Any, ...]:
    """The Explicit mesh axes of each axis of `x`, which are part of its type."""
    spec = jax.typeof(x).sharding.spec
    return *spec, *[None] * (x.ndim - len(spec))


def product_spec(
    x: Sequence[Any], x_kept: Iterable[int], w: Sequence[Any], w_kept: Iterable[int]
) -> Any:
    """How a product is split over Explicit axes, from its operands' specs. `x` chooses first."""
    out = [x[axis] for axis in x_kept]
    taken = {name for entry in out for name in names_in(entry)}
    out += [None if taken.intersection(names_in(w[axis])) else w[axis] for axis in w_kept]
    return PartitionSpec(*out)


def automatically(function: Callable[..., Any], arguments: Sequence[Any], out: Any) -> Any:
    """Calls `function` with any Explicit mesh axes left to the partitioner.

    `out` is the PartitionSpec of the result, or of each of them.
    """
    mesh = mesh_of(tuple(jax.tree.leaves(arguments)))
    if not mesh.explicit_axes:
        return function(*arguments)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=out)(
            *arguments
        )


def keeping_split(function: Callable[..., Array], x: Array, *rest: Any) -> Array:
    """`automatically`, for a function whose result is split as its first argument is."""
    return automatically(function, (x, *rest), PartitionSpec(*explicit_spec(x)))


def hinted(x: Array, entries: Sequence[Entry]) -> Array:
    """`x`, under a constraint on the mesh's Auto axes."""
    auto = current_mesh().auto_axes
    if not auto or all(entry is None for entry in entries):
        return x
    spec = (
        PartitionSpec.UNCONSTRAINED
        if entry is None
        else tuple(n for n in entry if n in auto) or None
        for entry in entries
    )
    return jax.lax.with_sharding_constraint(x, PartitionSpec(*spec))
