"""An activation on its own, wired to autograd."""

import functools
from typing import Any

import torch
from torch import Tensor

from narrowcast.torch._host import dtype_name
from narrowcast.torch._layer_host import LAYER_HOST, as_rows, own, refuse_second_derivative, shaped
from narrowcast.torch._linear import concrete
from narrowcast.torch._tracing import is_tracing
from narrowcast_core.host import Arrays
from narrowcast_core.numerics import activations
from narrowcast_core.ops.apply import Apply
from narrowcast_core.ops.prologue import Activated, ActivationGradient
from narrowcast_core.ops.row_dots import RowDots


@functools.lru_cache(maxsize=256)
def _ops(
    name: str, parameters: tuple[tuple[str, float], ...], factors: torch.dtype | None
) -> tuple[Apply, Apply, RowDots | None]:
    activation = activations.from_name(name, dict(parameters))
    dots = None if factors is None else RowDots(Activated(activation), dtype_name(factors))
    return Apply(Activated(activation)), Apply(ActivationGradient(activation)), dots


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, h: Tensor, factors: Tensor | None, ops: Any) -> Tensor:
        forward, *ctx.ops = ops
        ctx.save_for_backward(h, factors)
        return own(LAYER_HOST.run(forward, h, None, factors)[0])

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Arrays:
        refuse_second_derivative()
        (h, factors), (gradient, dots), wanted = ctx.saved_tensors, ctx.ops, ctx.needs_input_grad
        dh = LAYER_HOST.run(gradient, h, g, factors)[0] if wanted[0] else None
        return dh, LAYER_HOST.run(dots, g, h)[0] if wanted[1] else None, None


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def activate(
    h: Tensor, factors: Tensor | None, activation: tuple[str, tuple[tuple[str, float], ...]]
) -> Tensor:
    """`activation` is a name and the items of its parameters. `factors` has one for each row."""
    if is_tracing():
        activation = concrete(activation)
    ops = _ops(*activation, None if factors is None else factors.dtype)
    y: Tensor = _Activation.apply(as_rows(h), factors, ops)  # type: ignore[no-untyped-call]
    return y if h.dim() == 2 else shaped(y, *h.shape[:-1], y.shape[1])
