"""Codes that FSDP gathered in the place of a high-precision weight, as a layer takes them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from narrowcast.torch import _context
from narrowcast.torch._host import device_capabilities
from narrowcast.torch.tensor._tensor import QuantizedTensor
from narrowcast_core.layout import Layout


def is_stand_in(weight: Tensor) -> bool:
    return isinstance(weight, QuantizedTensor) and weight._stands_in


def serves(weight: QuantizedTensor, settings: tuple[str, ...], second: bool) -> bool:
    """Whether they are what the layer's first or second product would make of the weight."""
    q, (rows, cols) = weight._resolve(), weight._extent()
    if not settings or q is None or weight.numel() != rows * cols:
        return False
    setting = _context.SETTINGS[settings[-1 if second else 0]]
    plan = device_capabilities(weight.device).admit(setting)
    codes_suffice = bool(plan.fprop and (plan.dgrad or plan.dequantize_saved))
    return codes_suffice and q._layout == Layout.of_weight(plan, True)


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parts: Any) -> Tensor:
        first, ctx.rows = parts[0], [part.shape[0] for part in parts]
        shape = sum(ctx.rows), first.shape[1]
        return first._kin(first._make(first._layout, first._arrays(), first.dtype, shape))  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        return g.split(ctx.rows)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _stack(*parts: Any) -> Tensor:
    top = 0
    for part in parts:
        if not part._window or part._window.offset != top * part.shape[1]:
            break
        top += part.shape[0]
    else:
        if top == parts[0]._window.rows:
            return _Stack.apply(*parts)  # type: ignore[no-any-return, no-untyped-call]
    return torch.cat([part.dequantize() for part in parts])


def stacked(parts: Sequence[Tensor]) -> Sequence[Tensor]:
    """The parts of a weight are gathered as the rows of one matrix, which then stands for them."""
    if all(map(is_stand_in, parts)):
        return [_stack(*parts)]
    return [part.dequantize() if is_stand_in(part) else part for part in parts]
