"""The collectives, as operations. Every rank of the group must make the same call."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from narrowcast.torch._checks import check_tensors
from narrowcast.torch._host import HOST
from narrowcast.torch._layer_host import own, refuse_second_derivative
from narrowcast.torch.module._parallel import Membership
from narrowcast.torch.ops._builtin import Affine, group_or_world
from narrowcast.torch.ops.op import OperationContext
from narrowcast.torch.tensor._tensor import plain
from narrowcast_core.collectives import Group


def group_of(member: Membership | None) -> Group:
    if member is None:
        raise RuntimeError("this op was loaded without its process group; build it again")
    return Group(member.name, member.size)


def exchange(kind: str | None, x: Tensor, group: Group) -> Tensor:
    wire = HOST.collectives
    return x if kind is None else wire.wait(getattr(wire, kind)(x, group))


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kinds: tuple[str, str | None], group: Group) -> Tensor:
        ctx.kind, ctx.group = kinds[1], group
        return own(exchange(kinds[0], x, group))

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None, None]:
        refuse_second_derivative()
        return exchange(ctx.kind, g, ctx.group), None, None


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _collective(x: Tensor, kinds: tuple[str, str | None], name: str, size: int) -> Tensor:
    return _Exchange.apply(x, kinds, Group(name, int(size)))  # type: ignore[no-any-return, no-untyped-call]


class _Collective(Affine):
    _KINDS: ClassVar[tuple[str, str | None]]
    """Of the forward pass and of the backward."""

    def __init__(self, process_group: dist.ProcessGroup | None = None) -> None:
        super().__init__()
        self._membership = Membership(group_or_world("process_group", process_group))

    def _forward(self, x: Tensor, *extras: Any) -> Tensor:
        check_tensors(input=x)
        (name, size), kinds = group_of(self._membership), self._KINDS
        if kinds[1] and (x.dim() == 0 or (kinds[0] == "reduce_scatter" and x.shape[0] % size)):
            raise ValueError(
                f"{type(self).__name__} splits the first axis over {size} ranks, which an input of "
                f"shape {tuple(x.shape)} does not allow"
            )
        return _collective(plain(x), kinds, name, size)  # type: ignore[no-any-return]

    def _backward(self, ctx: OperationContext, g: Tensor, *more: Tensor) -> Sequence[Any]:
        return (exchange(self._KINDS[1], g, group_of(self._membership)),)


class AllGather(_Collective):
    """Joins the ranks' inputs along the first axis. Backward is a reduce-scatter."""

    _KINDS = "all_gather", "reduce_scatter"


class AllReduce(_Collective):
    """Sums the ranks' inputs. Backward takes their gradients to be equal, and passes them on."""

    _KINDS = "all_reduce", None


class ReduceScatter(_Collective):
    """Sums the ranks' inputs, and splits that along the first axis. Backward is a gather."""

    _KINDS = "reduce_scatter", "all_gather"
