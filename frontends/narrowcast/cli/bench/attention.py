"""Causal, grouped-query attention's forward pass, in FP8 and on each of PyTorch's fused kernels."""

import functools
from typing import Any

from torch.nn.attention import SDPBackend, sdpa_kernel

import narrowcast.torch as te
from narrowcast.cli.bench.training import randn, under, wait
from narrowcast.cli.bench.workload import FP8_ATTENTION, Heads, Variant, Workload, for_each

_RIVALS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention": SDPBackend.FLASH_ATTENTION}


def workload(size: Heads, dtype: str) -> Workload:
    """The time of FP8 includes quantizing the operands."""
    q, k, v = (randn(shape, dtype) for shape in size.shapes)
    layer = te.DotProductAttention(size.heads, size.size, size.groups, qkv_format="bshd")

    def attend(context: Any, choice: Any) -> Variant:
        def step() -> Any:
            with context(choice):
                return layer(q, k, v)

        return Variant(step)

    variants = for_each(functools.partial(attend, under), {dtype: None, "fp8_dpa": FP8_ATTENTION})
    rivals = for_each(functools.partial(attend, sdpa_kernel), _RIVALS if q.is_cuda else {})
    return Workload(size.name, variants | rivals, wait, rivals=tuple(rivals))
