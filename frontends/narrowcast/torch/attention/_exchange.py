"""Trades a rank's tokens of every head for every token of its share of the heads, and back."""

import math
from typing import Any

import torch
from torch import Tensor

from narrowcast.torch.attention._arithmetic import ARITHMETIC
from narrowcast_core.attention.operands import Operands
from narrowcast_core.collectives import Group

_wire = ARITHMETIC.collectives


def _to_heads(group: Group, orders: list[Tensor], arrays: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """`[b, s, h, d]` to `[b, s * size, h / size, d]`, with the tokens put in their `orders`."""
    sent = [
        x.unflatten(2, (group.size, x.shape[2] // group.size)).permute(2, 1, 0, 3, 4)
        for x in arrays
    ]
    started = [_wire.all_to_all(x, group) for x in sent]
    return tuple(
        _wire.wait(each).flatten(0, 1).transpose(0, 1).index_select(1, order)
        for each, order in zip(started, orders, strict=True)
    )


def _to_tokens(
    group: Group, orders: list[Tensor], arrays: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    """The inverse, and so also the gradient."""
    started = []
    for x, order in zip(arrays, orders, strict=True):
        rows = x.transpose(0, 1)
        rows = rows.new_empty(rows.shape).index_copy_(0, order, rows)
        started.append(_wire.all_to_all(rows, group))
    received = [_wire.wait(each) for each in started]
    parts = [x.unflatten(0, (group.size, x.shape[0] // group.size)) for x in received]
    return tuple(x.permute(2, 1, 0, 3, 4).flatten(2, 3) for x in parts)


class _Trade(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, to_heads: bool, group: Group, orders: list[Tensor], *arrays: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.given = not to_heads, group, orders
        return (_to_heads if to_heads else _to_tokens)(group, orders, arrays)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        to_heads, group, orders = ctx.given
        return None, None, None, *(_to_heads if to_heads else _to_tokens)(group, orders, grads)


def _trade(to_heads: bool, group: Group, orders: list[Tensor], *arrays: Tensor) -> list[Tensor]:
    return list(_Trade.apply(to_heads, group, orders, *arrays))  # type: ignore[no-untyped-call]


def _repeated(x: Tensor, size: int) -> Tensor:
    """With each head as many times as it takes for the ranks to share them."""
    copies = size // math.gcd(x.shape[2], size)
    return x[:, :, :, None].expand(-1, -1, -1, copies, -1).flatten(2, 3)


def to_heads(
    x: Operands, group: Group, rank: int, queries: Tensor, keys: Tensor, after: Tensor | None
) -> Operands:
    """`queries` and `keys` say where each token is when the ranks' rows are joined. In a graph,
    nothing is sent before `after`, a False, is there."""

    def ready(a: Tensor) -> Tensor:
        return _repeated(a if after is None else a.masked_fill(after, 0), group.size)

    def share(a: Tensor | None, axis: int) -> Tensor | None:
        if a is None or a.shape[axis] == 1:
            return a
        count = a.shape[axis] // group.size
        return a.narrow(axis, rank * count, count)

    def rows(a: Tensor | None) -> Tensor | None:
        if a is None or a.shape[2] == 1:
            return share(a, 1)
        sent = ready(a.transpose(1, 2))
        return _trade(True, group, [queries], sent)[0].transpose(1, 2)

    arrays = (ready(a) for a in (x.query, x.key, x.value))
    q, k, v = _trade(True, group, [queries, keys, keys], *arrays)
    hidden = None if x.hidden is None else rows(x.hidden.byte())  # Inductor cannot view a bool.
    return Operands(
        *(q, k, v),
        hidden=None if hidden is None else hidden.bool(),
        bias=rows(x.bias),
        slopes=share(x.slopes, 1),
        sinks=share(x.sinks, 0),
    )


def to_tokens(out: Tensor, group: Group, queries: Tensor) -> Tensor:
    return _trade(False, group, [queries], out)[0]
