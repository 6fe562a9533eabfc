"""`fuse_wgrad_accumulation`: a weight's gradient goes to its `main_grad`, and not to autograd."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowcast.torch._host import write_back
from narrowcast.torch._layer_host import accumulate, is_real
from narrowcast_core.host import Arrays

TICKET = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)
"""A compiler drops work that yields no gradient, so a fused accumulation yields one for this."""


_serial = itertools.count()
"""Sets each traced accumulation apart, or a compiler would merge two that add the same values."""


class Accumulation(NamedTuple):
    """Where `fuse_wgrad_accumulation` sends a weight's gradient."""

    main_grad: Tensor | None
    """None when eager, where it is looked up in backward: some trainers attach it only then."""
    overwrite: bool
    placeholder: bool
    """Whether autograd still gets a gradient, of zeros, so that the weight's hooks fire."""


class Sum(NamedTuple):
    """A weight whose gradient is accumulated."""

    operand: int
    edge: int
    weight: Tensor
    how: Accumulation

    def buffer(self, ctx: Any, g: Tensor) -> Tensor | None:
        """None if this backward pass does not want the gradient."""
        if is_real(g) and not _is_wanted(ctx.next_functions[self.edge][0]):
            return None
        return main_grad_of(self.weight) if self.how.main_grad is None else self.how.main_grad

    def deliver(self, buffer: Tensor, gradient: Tensor, added: bool, ticket: Any) -> Arrays:
        """What autograd gets in the gradient's place, and the ticket's gradient so far.

        With `added`, the product has already summed it with the buffer.
        """
        if added:
            write_back(buffer, gradient)
        else:
            receipt = accumulate(buffer, gradient, self.how.overwrite, next(_serial))
            ticket = receipt if ticket is None else ticket + receipt
        if not self.how.placeholder:
            return None, ticket
        self.weight.grad_added_to_main_grad = True  # type: ignore[attr-defined]
        return self.weight.new_zeros(()).expand(self.weight.shape), ticket


def main_grad_of(weight: Tensor) -> Tensor:
    main_grad = getattr(weight, "main_grad", None)
    if not isinstance(main_grad, Tensor) or main_grad.shape != weight.shape:
        found = tuple(main_grad.shape) if isinstance(main_grad, Tensor) else main_grad
        raise RuntimeError(
            f"fuse_wgrad_accumulation=True needs weight.main_grad to be a tensor of shape "
            f"{tuple(weight.shape)}; got {found}"
        )
    return main_grad


def _is_wanted(node: Any) -> bool:
    """`autograd.grad`, and `backward(inputs=...)`, may want only some gradients."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # It raises for a leaf whose gradient `autograd.grad` returns.
        return True
