"""What a training script needs around tensor-parallel layers."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from narrowcast.torch._checks import check_model
from narrowcast.torch._collectives import as_group
from narrowcast.torch.tensor._tensor import local, plain


def get_distributed_world_size(group: dist.ProcessGroup | None = None) -> int:
    """The number of ranks in `group`; 1 if `torch.distributed` has not been initialised."""
    return dist.get_world_size(group) if dist.is_initialized() else 1


def get_distributed_rank(group: dist.ProcessGroup | None = None) -> int:
    """This rank in `group`; 0 if `torch.distributed` has not been initialised."""
    return dist.get_rank(group) if dist.is_initialized() else 0


def allreduce(
    inp: Tensor, tp_group: dist.ProcessGroup | None = None, async_op: bool = False
) -> tuple[Tensor, Any]:
    """Sums `inp` in place, with no gradient. Returns it, and the handle of an `async_op`."""
    if get_distributed_world_size(tp_group) == 1:
        return inp, None
    return inp, dist.all_reduce(inp, group=tp_group, async_op=async_op)


def gather_along_first_dim(
    inp: Tensor,
    process_group: dist.ProcessGroup | None,
    async_op: bool = False,
    quantizer: Callable[[Tensor], Tensor] | None = None,
) -> tuple[Tensor, Any]:
    """The ranks' inputs, joined in high precision with no gradient; and any handle.

    With a `quantizer`, it waits and then quantizes the whole.
    """
    whole, handle, size = inp, None, get_distributed_world_size(process_group)
    if size > 1:
        part = plain(inp).detach().contiguous()
        whole = part.new_empty(len(part) * size, *part.shape[1:])
        later = async_op and quantizer is None
        handle = dist.all_gather(list(whole.tensor_split(size)), part, process_group, later)
    return whole if quantizer is None else quantizer(whole), handle


def reduce_scatter_along_first_dim(
    inp: Tensor, tp_group: dist.ProcessGroup | None, async_op: bool = False
) -> tuple[Tensor, Any]:
    """This rank's rows of the sum of the ranks' inputs, with no gradient; and any handle."""
    if (size := get_distributed_world_size(tp_group)) == 1:
        return inp, None
    if len(inp) % size:
        raise ValueError(f"the first axis of {tuple(inp.shape)} must be a multiple of {size} ranks")
    parts = list(inp.detach().contiguous().tensor_split(size))
    own = torch.empty_like(parts[0])
    return own, dist.reduce_scatter(own, parts, group=tp_group, async_op=async_op)


def _spans(parameter: Tensor, group: dist.ProcessGroup) -> bool:
    """Whether it is a DTensor over these ranks, which sums its own gradient."""
    if not isinstance(parameter, DTensor):
        return False
    members = dist.get_process_group_ranks
    return any(members(axis) == members(group) for axis in parameter.device_mesh.get_all_groups())


@torch.no_grad()
def sum_sequence_parallel_grads(model: torch.nn.Module, tp_group: dist.ProcessGroup) -> None:
    """Completes the gradients of the parameters that are marked `sequence_parallel`.

    Each rank has only its own tokens' part of them. Call this once a step, after the last backward
    pass and before clipping. It sums `.grad` and `.main_grad`, in one collective for each dtype.
    """
    check_model(model)
    as_group(tp_group)
    for module in model.modules():  # Sharding a model replaces its parameters with unmarked ones.
        if mark := getattr(module, "_mark_parameters", None):
            mark()
    alike = defaultdict(list)
    for parameter in model.parameters():
        if getattr(parameter, "sequence_parallel", False) and not _spans(parameter, tp_group):
            both = parameter.grad, getattr(parameter, "main_grad", None)
            present = (local(g) for g in both if g is not None)
            for grad in {g.data_ptr(): g for g in present}.values():  # One may be the other.
                alike[grad.device, grad.dtype].append(grad)
    for grads in alike.values():
        joined = torch.cat([grad.reshape(-1) for grad in grads])
        dist.all_reduce(joined, group=tp_group)
        parts = joined.split([grad.numel() for grad in grads])
        torch._foreach_copy_(grads, [x.view_as(g) for x, g in zip(parts, grads, strict=True)])
