"""Causal, grouped-query attention's forward pass, in FP8 and on each of PyTorch's fused kernels."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import narrowcast.torch as te
from narrowcast.cli.bench.workload import FP8_ATTENTION, Heads, Variant, Workload
from narrowcast.torch._host import default_device

_RIVALS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention": SDPBackend.FLASH_ATTENTION}


def workload(size: Heads, dtype: str, wait: Callable[[Any], Any]) -> Workload:
    """The time of FP8 includes quantizing the operands."""
    like: dict[str, Any] = {"dtype": getattr(torch, dtype), "device": default_device()}
    q, k, v = (torch.randn(shape, **like) for shape in size.shapes)
    layer = te.DotProductAttention(size.heads, size.size, size.groups, qkv_format="bshd")

    def stock(backend: SDPBackend) -> Tensor:
        with sdpa_kernel(backend):
            return layer(q, k, v)  # type: ignore[no-any-return]

    def ours() -> Tensor:
        with te.autocast(recipe=FP8_ATTENTION, emulate=True):
            return layer(q, k, v)  # type: ignore[no-any-return]

    steps: dict[str, Callable[[], Any]] = {dtype: lambda: layer(q, k, v), "fp8_dpa": ours}
    rivals = {name: functools.partial(stock, how) for name, how in _RIVALS.items() if q.is_cuda}
    variants: dict[str, Callable[[], Variant]] = {
        name: functools.partial(Variant, step) for name, step in (steps | rivals).items()
    }
    return Workload(size.name, variants, wait, peers=tuple(rivals), rivals=tuple(rivals))
