"""Sharding constraints from logical axis names, on any kind of mesh."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from narrowcast.jax import _partition
from narrowcast.jax._logical import BATCH_AXES, Logical, resolve
from narrowcast.jax._mesh import Entry, current_mesh, devices_along, names_in
from narrowcast.jax._quantized import explicit_spec, is_quantized


def entries_for(name: str, shape: Sequence[int], axes: Logical) -> list[Entry]:
    """How the partitioner is to split each axis. `shard_map` has seen to its own mesh axes."""
    mesh, found = current_mesh(), resolve(axes)
    if len(found) > len(shape):
        raise ValueError(f"{name} has shape {tuple(shape)}, but the logical axes {axes}")
    entries: list[Entry] = [() if found else None] * len(shape)
    for i, (entry, logical) in enumerate(zip(found, axes or (), strict=False)):
        entries[i] = entry and tuple(n for n in entry if n not in mesh.manual_axes)
        devices = devices_along(mesh, entries[i])
        if shape[i] % devices and (logical == BATCH_AXES or shape[i] == 1):
            entries[i] = None  # Such as an example for `init`, or one step of decoding.
        elif shape[i] % devices:
            raise ValueError(
                f"axis {i} of {name}, of shape {tuple(shape)}, has the logical name {logical!r}, "
                f"so the {devices} devices along {entries[i]} must split it evenly. Make it a "
                f"multiple of {devices}, or change the mesh or the rule"
            )
    return entries


def overlaid(spec: Sequence[Any], entries: Sequence[Entry], mesh: Any) -> PartitionSpec:
    """A spec of Explicit axes, changed wherever `entries` have a say."""
    taken = {name for entry in entries for name in entry or ()}
    each = (
        [n for n in names_in(old) if n not in taken] if new is None else new
        for old, new in zip(spec, entries, strict=True)
    )
    kept = (tuple(n for n in names if n in mesh.explicit_axes) for names in each)
    return PartitionSpec(*(names or None for names in kept))


def constrained(name: str, x: Any, axes: Logical) -> Any:
    """`x`, split as these logical names say. Without a mesh, or a rule for any, it is as it was."""
    if x is None or not resolve(axes):
        return x
    entries, mesh = entries_for(name, x.shape, axes), current_mesh()
    if not is_quantized(x):
        return split_as(x, entries)

    def leaf(array: Any, spec: PartitionSpec) -> Any:
        return split_as(array, [names_in(entry) or None for entry in spec])

    return jax.tree.map(leaf, x, x._leaf_specs(entries, mesh))


def split_as(x: Any, entries: Sequence[Entry]) -> Any:
    mesh = current_mesh()
    if mesh.explicit_axes and any(entry is not None for entry in entries):
        with jax.sharding.use_abstract_mesh(mesh):
            x = jax.sharding.reshard(x, overlaid(explicit_spec(x), entries, mesh))
    return _partition.hinted(x, entries)
