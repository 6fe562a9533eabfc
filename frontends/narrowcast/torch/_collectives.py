"""The core's collectives, on PyTorch's functional ones, which compilers trace."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from narrowcast_core.collectives import Group


def as_group(group: dist.ProcessGroup) -> Group:
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"expected a process group that this rank belongs to, such as dist.group.WORLD or "
            f"mesh.get_group(); got {group!r}"
        )
    return Group(group.group_name, group.size())


def process_group(group: Group) -> dist.ProcessGroup:
    return dist.distributed_c10d._resolve_process_group(group.name)  # type: ignore[attr-defined, arg-type]


class _Started(NamedTuple):
    result: Tensor
    dtype: torch.dtype


def _sendable(x: Tensor) -> Tensor:
    """Not every backend knows the FP8 dtypes."""
    x = x.contiguous()
    return x.view(torch.uint8) if x.element_size() == 1 else x


def _whole(x: Tensor, size: int, name: str) -> Tensor:
    return x.new_empty((size * x.shape[0], *x.shape[1:]))


@torch.library.custom_op("narrowcast::gather_on_cpu", mutates_args=())
def _gather_on_cpu(x: Tensor, size: int, name: str) -> Tensor:
    """The functional all-gather, but not coalesced: those corrupt the heap under gloo.

    Each of gloo's two workers stores the name of the collective that it has finished in one
    `std::string`, with no lock (`ProcessGroupGloo::runLoop`). "ALLGATHER_COALESCED" is too long to
    be held inline, so two that end together free one buffer twice. Our other names are short.
    """
    whole, group = _whole(x, size, name), process_group(Group(name, size))
    part = x.clone()  # A compiler does not know that it is still being read, and would reuse it.
    work = dist.all_gather(list(whole.tensor_split(size)), part, group, async_op=True)
    torch._C._distributed_c10d._register_work(whole, work)
    return whole


_gather_on_cpu.register_fake(_whole)


class TorchCollectives:
    def index(self, group: Group) -> int:
        return process_group(group).rank()

    def all_reduce(self, x: Tensor, group: Group) -> _Started:
        summed = torch.ops._c10d_functional.all_reduce(x.contiguous(), "sum", group.name)
        return _Started(summed, x.dtype)

    def all_max(self, x: Tensor, group: Group) -> _Started:
        bits = x.contiguous().view(torch.int32) & 0x7FFFFFFF  # A NaN may have its sign set.
        return _Started(torch.ops._c10d_functional.all_reduce(bits, "max", group.name), x.dtype)

    def all_gather(self, x: Tensor, group: Group) -> _Started:
        gather = _gather_on_cpu if x.is_cpu else torch.ops._c10d_functional.all_gather_into_tensor
        return _Started(gather(_sendable(x), group.size, group.name), x.dtype)

    def reduce_scatter(self, x: Tensor, group: Group) -> _Started:
        scatter = torch.ops._c10d_functional.reduce_scatter_tensor
        return _Started(scatter(x.contiguous(), "sum", group.size, group.name), x.dtype)

    def all_to_all(self, x: Tensor, group: Group) -> _Started:
        parts = [x.shape[0] // group.size] * group.size
        return self.exchange(x, parts, parts, group)

    def shift(self, x: Tensor, group: Group, by: int = 1) -> _Started:
        rank, size = self.index(group), group.size
        received, sent = (
            [x.shape[0] if other == peer % size else 0 for other in range(size)]
            for peer in (rank - by, rank + by)
        )
        return self.exchange(x, received, sent, group)

    def exchange(self, x: Tensor, received: list[int], sent: list[int], group: Group) -> _Started:
        """`all_to_all`, with so many rows from and to each rank."""
        exchange = torch.ops._c10d_functional.all_to_all_single
        return _Started(exchange(_sendable(x), received, sent, group.name), x.dtype)

    def wait(self, started: _Started) -> Tensor:
        x: Tensor = torch.ops._c10d_functional.wait_tensor(started.result)
        return x if x.dtype is started.dtype else x.view(started.dtype)
