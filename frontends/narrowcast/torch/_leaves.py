"""Which tensors a backward pass would give gradients to."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor


def leaves_behind(tensors: Iterable[Tensor | None]) -> Iterator[Tensor]:
    nodes: list[Any] = []
    for x in tensors:
        if x is not None and x.requires_grad:
            if x.is_leaf:
                yield x
            nodes.append(x.grad_fn)
    seen = {None}
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
            if node.name() == "torch::autograd::AccumulateGrad":
                yield node.variable
