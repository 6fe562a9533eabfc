"""The mean cross entropy of a batch of logits, forward and backward, beside PyTorch's."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from narrowcast.cli.bench.llama import fused_loss, stock_loss
from narrowcast.cli.bench.training import compiled, compiles, randn, training, wait
from narrowcast.cli.bench.workload import Variant, Workload, for_each, titled


def workload(shape: tuple[int, int]) -> Workload:
    """The baseline is the stock way to a float32 loss."""
    x = randn(shape, "bfloat16", grad=True)
    targets = torch.randint(shape[1], shape[:1], device=x.device)

    def variant(loss: Callable[[Tensor, Tensor], Tensor]) -> Variant:
        return training(lambda x: loss(x, targets), x, torch.ones((), device=x.device))

    peers = {"eager, bfloat16 loss": functional.cross_entropy}
    if compiles():
        peers["compiled"] = compiled(stock_loss)
    losses = {"eager, float32 loss": stock_loss, "parallel_cross_entropy": fused_loss, **peers}
    name = titled("cross entropy", *shape)
    return Workload(name, for_each(variant, losses), wait, 3 * x.nbytes, peers=tuple(peers))
