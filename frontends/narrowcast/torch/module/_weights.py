"""Keeps a module's quantized weights quantized when it is moved or cast."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Parameter

from narrowcast.torch._host import device_capabilities, dtype_name
from narrowcast.torch.tensor._tensor import QuantizedTensor, is_quantized, local
from narrowcast_core.host import check_float
from narrowcast_core.quantized import recast


def become(parameter: Tensor, value: Tensor) -> None:
    """Gives a parameter the memory and the class of `value`. It keeps its attributes and hooks."""
    new = Parameter(value, parameter.requires_grad)
    kept = parameter._attributes() if isinstance(parameter, QuantizedTensor) else vars(parameter)
    vars(new).update(kept)
    torch.utils.swap_tensors(parameter, new)
    for name in "_backward_hooks", "_post_accumulate_grad_hooks":
        if (hooks := getattr(parameter, name)) is not None:
            setattr(parameter, name, hooks)  # This is what tells autograd of them.


def _moved(weight: QuantizedTensor, fn: Callable[[Tensor], Tensor]) -> QuantizedTensor:
    like = fn(weight.new_empty(0))
    check_float("a quantized weight", dtype_name(like.dtype))
    casts_codes = fn(weight.new_empty(0, dtype=torch.uint8)).is_floating_point()  # `Module.type`.
    moved = weight._map((lambda array: array.to(like.device)) if casts_codes else fn, like.dtype)
    if moved.is_cuda and moved.device != weight.device:
        layout = moved._layout.adapted(device_capabilities(moved.device)._fnuz)
        moved._hold(layout, recast(moved._whole(), layout)._stored)
    moved._initial = weight._initial
    return moved


def move(weight: Any, fn: Callable[[Tensor], Tensor]) -> None:
    """What `fn` does to a tensor's device or memory is done to the codes. A dtype is only noted."""
    held: Any = local(weight)
    moved, grad, weight.grad = _moved(held, fn), weight.grad, None
    if held is not weight:
        from narrowcast.torch.distributed._places import like

        become(weight, like(weight, moved))
    elif moved.is_meta == weight.is_meta:
        weight.data = moved
    else:
        become(weight, moved)
    weight.grad = None if grad is None else fn(grad)


class QuantizedWeights(torch.nn.Module):
    """A mixin."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        own = self._parameters
        held = {name: weight for name, weight in own.items() if is_quantized(weight)}
        with torch.no_grad():
            for weight in held.values():
                move(weight, fn)
        own.update(dict.fromkeys(held))
        try:
            return super()._apply(fn, recurse)  # type: ignore[no-any-return, no-untyped-call]
        finally:
            own.update(held)
