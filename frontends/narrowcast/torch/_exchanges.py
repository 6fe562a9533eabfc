"""Collectives that have a gradient. A compiled graph holds a group as its name and size."""

from typing import Any, TypeAlias

import torch
from torch import Tensor

from narrowcast.torch._host import HOST
from narrowcast.torch._layer_host import own, refuse_second_derivative
from narrowcast_core.collectives import Group

Kinds: TypeAlias = tuple[str | None, str | None]
"""The collective of the forward pass, and that of the backward. None sends nothing."""

GATHER = "all_gather", "reduce_scatter"
SCATTER = "reduce_scatter", "all_gather"
"""Both go along the first axis."""
SUM = "all_reduce", None
REPLICATE = None, "all_reduce"
"""For a parameter that each rank applies to other values."""


def collective(kind: str | None, x: Tensor, group: Group) -> Tensor:
    """One pass's, with no gradient."""
    wire = HOST.collectives
    return x if kind is None else wire.wait(getattr(wire, kind)(x, group))


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kinds: Kinds, group: Group) -> Tensor:
        ctx.kind, ctx.group = kinds[1], group
        return own(collective(kinds[0], x, group)) if kinds[0] else x.view_as(x)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None, None]:
        refuse_second_derivative()
        return collective(ctx.kind, g, ctx.group), None, None


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def exchange(x: Tensor, kinds: Kinds, name: str, size: int) -> Tensor:
    return _Exchange.apply(x, kinds, Group(name, int(size)))  # type: ignore[no-any-return, no-untyped-call]
