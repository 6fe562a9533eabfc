"""The norms that attention may apply to each head of its queries and keys."""

import torch
from torch import Tensor

from narrowcast.torch._functional import Norm, normalize
from narrowcast.torch.module._composite import NORMS
from narrowcast.torch.module.base import Leaf
from narrowcast_core.checks import check_choice


def l2_normalize(x: Tensor, eps: float) -> Tensor:
    size = x.shape[-1]
    return normalize(x, Norm("rmsnorm", x.new_full((size,), size**-0.5), None, eps / size))


class L2Normalization(Leaf):
    """`x / sqrt(sum(x ** 2) + eps)`, over the last axis."""

    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return l2_normalize(x, self.eps)


def make_qk_norms(
    kind: str | None, size: int, eps: float, dtype: torch.dtype | None, device: torch.device
) -> tuple[torch.nn.Module | None, ...]:
    check_choice("qk_norm_type", kind, (None, "L2Normalization", *NORMS))
    if kind in NORMS:
        return tuple(NORMS[kind](size, eps, params_dtype=dtype, device=device) for _ in "qk")
    return (None if kind is None else L2Normalization(eps),) * 2
