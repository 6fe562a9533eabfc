"""A shard's place, from a DTensor's mesh and placements."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import Placement, Shard, _StridedShard

from narrowcast.torch._collectives import as_group
from narrowcast.torch._launch import dense_strides
from narrowcast_core.checks import UnsupportedError
from narrowcast_core.place import Place, chunks


def place_of(shape: Sequence[int], mesh: DeviceMesh, placements: Sequence[Placement]) -> Place:
    """FSDP's strided shards divide what the later axes of the mesh have left."""
    coordinate = mesh.get_coordinate()
    if coordinate is None or any(each.is_partial() for each in placements):
        raise UnsupportedError(
            f"a quantized weight must be sharded or replicated over a mesh that has this rank; "
            f"got {tuple(placements)} over {mesh}"
        )
    split = [(i, p) for i, p in enumerate(placements) if isinstance(p, Shard | _StridedShard)]
    spans: Any = [(0, size) for size in shape]
    everyones = [[span] for span in spans]
    for i, placement in sorted(split, key=lambda pair: isinstance(pair[1], _StridedShard)):
        axis, count = placement.dim, mesh.size(i)
        spans[axis] = chunks(spans[axis], count)[coordinate[i]]
        everyones[axis] = [part for span in everyones[axis] for part in chunks(span, count)]
    sharded = {placement.dim % 2 for _, placement in split}
    cuts: Any = tuple(
        tuple(sorted({stop for _, stop in everyones[axis]})) if axis in sharded else ()
        for axis in range(2)
    )
    groups = tuple(as_group(mesh.get_group(i)) for i, _ in split)
    return Place((shape[0], shape[1]), tuple(spans), cuts, groups)


def like(other: Any, part: Tensor) -> DTensor:
    """`part` as this rank's part of a tensor that is laid out as the DTensor `other`."""
    meta = TensorMeta(other.shape, dense_strides(other.shape), part.dtype)
    spec = DTensorSpec(other.device_mesh, other.placements, meta)
    return DTensor(part, spec, requires_grad=False)
