"""The mean cross entropy of a batch of logits, forward and backward, beside PyTorch's."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import narrowcast.torch as te
from narrowcast.cli.bench.workload import Variant, Workload
from narrowcast.torch._host import default_device

_Function = Callable[[Tensor, Tensor], Tensor]


class _Loss(torch.nn.Module):
    def __init__(self, function: _Function, target: Tensor) -> None:
        super().__init__()
        self.function, self.target = function, target

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, self.target)


def _in_float32(x: Tensor, target: Tensor) -> Tensor:
    return functional.cross_entropy(x.float(), target)


def workload(
    shape: tuple[int, int], training: Callable[..., Variant], wait: Callable[..., Any]
) -> Workload:
    """The baseline is the stock way to a float32 loss. `training` makes a layer's variant."""
    x = torch.randn(shape, dtype=torch.bfloat16, device=default_device(), requires_grad=True)
    target = torch.randint(shape[1], shape[:1], device=x.device)
    g = torch.ones((), device=x.device)

    def variant(function: _Function) -> Callable[[], Variant]:
        return lambda: training(_Loss(function, target), x, g, contextlib.nullcontext, False)

    variants = {
        "eager, float32 loss": variant(_in_float32),
        "eager, bfloat16 loss": variant(functional.cross_entropy),
        "parallel_cross_entropy": variant(
            functools.partial(te.parallel_cross_entropy, reduce_loss=True)
        ),
    }
    peers = {"compiled": variant(torch.compile(_in_float32, dynamic=False))} if x.is_cuda else {}
    name = f"cross entropy {shape[0]} x {shape[1]}"
    return Workload(name, variants | peers, wait, 3 * x.nbytes, peers=tuple(peers))
