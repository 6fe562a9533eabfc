"""The mesh and the MeshResource that are in force."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
from jax._src.mesh import thread_resources

Names: TypeAlias = tuple[str, ...]
"""Of mesh axes. Where they split one axis of an array, the outermost is first."""

Entry: TypeAlias = Names | None
"""The mesh axes that split one axis of an array. None leaves that to the partitioner."""


@dataclass(frozen=True)
class MeshResource:
    """Which mesh axis serves each kind of parallelism.

    Attributes:
        dp_resource: splits the batch.
        tp_resource: splits the heads, and the MLP's inner features.
        tpsp_resource: the same, and the sequence in between. It takes the place of `tp_resource`.
        fsdp_resource: splits the batch and the weights.
        pp_resource, ep_resource: hold different layers or experts, which share no scale.
        cp_resource: splits the sequence, in attention too.
    """

    dp_resource: str | None = None
    tp_resource: str | None = None
    tpsp_resource: str | None = None
    fsdp_resource: str | None = None
    pp_resource: str | None = None
    cp_resource: str | None = None
    ep_resource: str | None = None

    def __post_init__(self) -> None:
        for kind, name in vars(self).items():
            if not isinstance(name, str | None):
                raise TypeError(f"{kind} must be the name of one mesh axis, or None; got {name!r}")


_resource = jax.make_user_context(MeshResource())  # Part of the key of every jit cache.


@contextlib.contextmanager
def global_shard_guard(resource: MeshResource | None) -> Iterator[None]:
    """Puts `resource` in force for what is traced inside; None keeps the one that is."""
    if not isinstance(resource, MeshResource | None):
        raise TypeError(f"mesh_resource must be a MeshResource or None; got {resource!r}")
    with _resource(resource or _resource.value):
        yield


def global_mesh_resource() -> MeshResource:
    """The one in force, checked against any mesh that is. By default it names no axis."""
    resource: MeshResource = _resource.value
    mesh = current_mesh()
    for kind, name in () if mesh.empty else vars(resource).items():
        check_axes(f"MeshResource's {kind}", name, mesh)
    tp, tpsp = resource.tp_resource, resource.tpsp_resource
    if tp != tpsp and is_active(tp) and is_active(tpsp):
        raise ValueError(
            f"tp_resource={tp!r} and tpsp_resource={tpsp!r} would both split the weights; give "
            "only tpsp_resource for sequence parallelism, or else only tp_resource"
        )
    return resource


def current_mesh() -> Any:
    """The abstract mesh of `shard_map`, `jax.set_mesh` or `with mesh:`. It may be empty."""
    mesh = jax.sharding.get_abstract_mesh()
    return thread_resources.env.physical_mesh.abstract_mesh if mesh.empty else mesh


def names_in(entry: Any) -> Names:
    """The mesh axes in one entry of a PartitionSpec."""
    return tuple(entry) if isinstance(entry, tuple | list) else (entry,) * isinstance(entry, str)


def devices_along(mesh: Any, entry: Any) -> int:
    return math.prod(mesh.shape[name] for name in names_in(entry))


def is_active(name: str | None) -> bool:
    """Whether this axis has several devices. Until there is a mesh, any name may."""
    return name is not None and current_mesh().shape.get(name, 2) > 1


def bound_size(name: str | None) -> int:
    """The size of an axis that `shard_map` or `vmap` has bound; 0 for any other."""
    try:
        return int(jax.lax.axis_size(name)) if name else 0
    except NameError:
        return 0


def data_axes() -> Names:
    resource = global_mesh_resource()
    return names_in(resource.dp_resource) + names_in(resource.fsdp_resource)


def token_axes() -> Names:
    """Those whose devices hold different tokens throughout a layer."""
    return data_axes() + names_in(global_mesh_resource().cp_resource)


def tensor_axes() -> Names:
    resource = global_mesh_resource()
    return names_in(resource.tpsp_resource) + names_in(resource.tp_resource)


def check_axes(what: str, entry: Any, mesh: Any) -> None:
    for name in names_in(entry):
        if name not in mesh.axis_names:
            raise ValueError(f"{what} is {name!r}, but the mesh's axes are {mesh.axis_names}")
