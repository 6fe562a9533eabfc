"""The collectives, as operations. Every rank of the group must make the same call."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch.distributed as dist
from torch import Tensor

from narrowcast.torch._checks import check_tensors
from narrowcast.torch._exchanges import GATHER, SCATTER, SUM, Kinds, collective, exchange
from narrowcast.torch.module._parallel import Membership
from narrowcast.torch.ops._builtin import Affine, group_or_world
from narrowcast.torch.ops.op import OperationContext
from narrowcast.torch.tensor._tensor import plain
from narrowcast_core.collectives import Group


def _group_of(member: Membership | None) -> Group:
    if member is None:
        raise RuntimeError("this op was loaded without its process group; build it again")
    return member.group


class _Collective(Affine):
    _KINDS: ClassVar[Kinds]

    def __init__(self, process_group: dist.ProcessGroup | None = None) -> None:
        super().__init__()
        self._membership = Membership(group_or_world("process_group", process_group))

    def _forward(self, x: Tensor, *extras: Any) -> Tensor:
        check_tensors(input=x)
        (name, size), kinds = _group_of(self._membership), self._KINDS
        if kinds[1] and (x.dim() == 0 or (kinds == SCATTER and x.shape[0] % size)):
            raise ValueError(
                f"{type(self).__name__} splits the first axis over {size} ranks, which an input of "
                f"shape {tuple(x.shape)} does not allow"
            )
        return exchange(plain(x), kinds, name, size)  # type: ignore[no-any-return]

    def _backward(self, ctx: OperationContext, g: Tensor, *more: Tensor) -> Sequence[Any]:
        return (collective(self._KINDS[1], g, _group_of(self._membership)),)


class AllGather(_Collective):
    """Joins the ranks' inputs along the first axis. Backward is a reduce-scatter."""

    _KINDS = GATHER


class AllReduce(_Collective):
    """Sums the ranks' inputs. Backward takes their gradients to be equal, and passes them on."""

    _KINDS = SUM


class ReduceScatter(_Collective):
    """Sums the ranks' inputs, and splits that along the first axis. Backward is a gather."""

    _KINDS = SCATTER
