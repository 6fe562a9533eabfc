"""Sorting tokens by expert and back, beside a plain copy of as many bytes and eager PyTorch."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import narrowcast.torch as te
from narrowcast.cli.bench.training import randn, wait
from narrowcast.cli.bench.workload import Variant, Workload, for_each
from narrowcast.torch import _routing
from narrowcast.torch._host import default_device
from narrowcast.torch.router import fused_topk_with_score_function


def _workload(name: str, moved: int, steps: dict[str, Callable[[], Any]]) -> Workload:
    """`moved` is the least that must be read and written; the copy reads half and writes half."""

    def copy() -> Variant:
        return Variant(torch.ones(moved // 2, dtype=torch.uint8, device=default_device()).clone)

    return Workload(name, for_each(Variant, steps) | {"copy": copy}, wait, moved, peers=("copy",))


def workloads(shape: tuple[int, int, int, int], dtype: str) -> Iterator[Workload]:
    """`shape` is the tokens, their width, the experts and a token's choices. Sorting is timed."""
    tokens, width, experts, k = shape
    x = randn((tokens, width), dtype)
    probs, mask = fused_topk_with_score_function(randn((tokens, experts), "float32"), k)
    weights, indices = probs.topk(k)
    y, row_map = te.moe_permute(x, mask, tokens * k)
    order = indices.flatten().argsort(stable=True)
    sources, slots = order // k, _routing.sort_by_expert(indices, experts)[0]

    def eager_permute() -> Tensor:
        return x.index_select(0, indices.flatten().argsort(stable=True) // k)

    def eager_unpermute() -> Tensor:
        terms = y * weights.flatten()[order, None].to(y.dtype)
        return torch.zeros_like(x).index_add_(0, sources, terms)

    def counted_permute() -> Any:
        return _routing.spread(x, _routing.sort_by_expert(indices, experts)[0], tokens * k)

    label, moved = f"{tokens} x {width}, {k} of {experts}", x.nbytes + y.nbytes
    there = {
        "eager PyTorch": eager_permute,
        "by a mask": lambda: te.moe_permute(x, mask, tokens * k),
        "by indices": lambda: te.moe_permute(x, indices, map_type="index"),
        "by indices, counting": counted_permute,
    }
    back = {
        "eager PyTorch": eager_unpermute,
        "by a mask": lambda: te.moe_unpermute(y, row_map, probs),
        "by indices": lambda: te.moe_unpermute(y, slots, weights, map_type="index"),
    }
    yield _workload(f"permute {label}", moved, there)
    yield _workload(f"unpermute {label}", moved, back)
