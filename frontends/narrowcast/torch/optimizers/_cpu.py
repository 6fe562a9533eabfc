"""PyTorch's own fused Adam, which on a CPU is several times as fast as the reference."""

from collections.abc import Sequence

import torch
from torch import Tensor

from narrowcast_core.numerics.adam import Settings
from narrowcast_core.ops.step import Operands, Step

_FOR_EVER = 2.0**100
"""A count at which no bias is left to correct."""


def serves(op: Step, p: Operands) -> bool:
    """Whether a parameter with these specs is fp32 throughout."""
    specs = p.grad, p.weight, p.moment, p.square
    return op.rule == "adam" and all(spec and spec.dtype == "float32" for spec in specs)


def adam(settings: Tensor, arrays: Sequence[tuple[Tensor, ...]]) -> None:
    """`arrays` are each parameter's weight, gradient and moments, all contiguous."""
    k = Settings(*settings.tolist())
    if k.skip:
        return
    weights, grads, moments, squares = map(list, zip(*arrays, strict=True))
    if k.loss_scale != 1:  # Given the scale, it would write to the gradients.
        grads = list(torch._foreach_mul(grads, 1 / k.loss_scale))
    count = settings.new_full((), _FOR_EVER if k.correction1 == k.correction2 == 1 else k.count)
    fused = torch._fused_adam_ if k.penalty else torch._fused_adamw_
    fused(
        *(weights, grads, moments, squares, [], [count] * len(grads)),
        lr=k.lr,
        beta1=1 - k.gain1,
        beta2=1 - k.gain2,
        weight_decay=k.penalty or k.decay,
        eps=k.eps,
        amsgrad=False,
        maximize=False,
    )
