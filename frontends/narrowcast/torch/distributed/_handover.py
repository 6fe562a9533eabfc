"""Keeps a quantized weight's codes as `fully_shard` and `distribute_tensor` cut it.

Both pad and copy with plain operators, which would dequantize it, and neither tells a tensor where
its shard lies. So the tensor reads that from their call, lets them work on the meta device, and
puts its shard in the place of their result.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.tensor import DTensor, Replicate

from narrowcast.torch._agreement import agree
from narrowcast.torch._callers import running
from narrowcast.torch._collectives import process_group
from narrowcast.torch.distributed._gather import Hooked, Stored, obstacle
from narrowcast.torch.distributed._places import place_of
from narrowcast.torch.tensor._storage import as_integers, own_memory
from narrowcast.torch.tensor._tensor import QuantizedTensor
from narrowcast_core.checks import UnsupportedError
from narrowcast_core.place import Place

_GROUP = "torch.distributed.fsdp._fully_shard._fsdp_param_group"


def _agree(what: str, weight: QuantizedTensor, place: Place) -> None:
    facts = {"shape": place.shape, "dtype": weight.dtype, "recipe": weight._layout}
    for group in place.groups:
        agree(process_group(group), what, facts)


def _is_matrix(weight: QuantizedTensor) -> bool:
    return weight.dim() == 2 and (weight._is_shard() or not (weight._window or weight._place))


class _StoredParam(Hooked):
    _handed: Tensor | None

    def to_sharded_dtensor(self, tensor: Tensor) -> DTensor:
        """The first is the parameter. The others are gradients."""
        if self._handed is not None:
            tensor, self._handed = self._handed, None
        return super().to_sharded_dtensor(tensor)

    def reset_sharded_param(self) -> None:
        """Without FSDP's padding, which the gather adds for itself."""
        new = getattr(self._module_info.module, self._module_info.param_name)
        self.sharded_param, self._sharding_spec = new, new._spec
        shard = new._local_tensor
        if self.pin_memory and not shard.is_meta and not shard.is_pinned():
            new._local_tensor = shard.cpu().pin_memory()
            new._local_tensor._initial = shard._initial


def to_fsdp(weight: QuantizedTensor, param: FSDPParam, padded: torch.Size) -> Tensor:
    """In answer to the request for the padded shard."""
    name = f"{type(param._module_info.module).__name__}.{param._module_info.param_name}"
    spec = param._sharding_spec
    if not _is_matrix(weight):
        raise UnsupportedError(
            f"fully_shard takes only whole quantized matrices; {name} is not one"
        )
    place = place_of(spec.shape, spec.mesh, spec.placements)
    _agree(f"fully_shard, for {name},", weight, place)
    if reason := obstacle(param, weight._layout, place):
        raise UnsupportedError(f"the quantized {name} cannot be gathered as codes: {reason}")
    shard = weight._cut(place)
    if param.offload_to_cpu and not shard.is_meta:
        initial, shard = shard._initial, shard._map(Tensor.cpu)
        shard._initial = initial
    hooked: Any = param
    hooked.__class__, hooked._handed = _StoredParam, shard
    hooked._together = (running(_GROUP, "__init__") or {})["self"]
    Stored([hooked])
    return torch.empty(padded, dtype=weight.dtype, device="meta")


def _from_source(weight: QuantizedTensor, mesh: Any, source: int) -> QuantizedTensor:
    """As the source rank holds it. Initial values stay only if they are those of its codes."""
    copy = weight._map(own_memory)
    for axis in range(mesh.ndim):
        for array in filter(torch.is_tensor, copy._arrays()):
            dist.broadcast(as_integers(array), group=mesh.get_group(axis), group_src=source)
    if weight._initial:
        copy._initial = type(weight._initial)()
        if weight._initial.values is not None:
            values = weight._initial.values.to(weight.device, copy=True)
            for axis in range(mesh.ndim):
                dist.broadcast(values, group=mesh.get_group(axis), group_src=source)
            copy._initial.values = values.cpu()
    return copy


def to_distribute(weight: QuantizedTensor, call: dict[str, Any]) -> Tensor:
    """In answer to the first `detach`. The result's `requires_grad_` gives the shard."""
    mesh, source = call["device_mesh"], call["src_data_rank"]
    placements = call["placements"] or [Replicate()] * mesh.ndim
    if not _is_matrix(weight) or weight._place:
        return weight._read(weight.dtype)
    place = place_of(weight.shape, mesh, placements)
    _agree("distribute_tensor", weight, place)
    whole = weight if source is None or weight.is_meta else _from_source(weight, mesh, source)
    shard = whole._cut(place)

    class Dealt(Tensor):
        def requires_grad_(self, mode: bool = True) -> Tensor:
            return shard.requires_grad_(mode)

    return torch.empty(weight.shape, dtype=weight.dtype, device="meta").as_subclass(Dealt)
