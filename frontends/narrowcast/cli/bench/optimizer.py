"""One optimizer step on the weights of a Llama block, beside PyTorch's `fused=True`."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

import narrowcast.torch as te
from narrowcast.cli.bench import llama
from narrowcast.cli.bench.training import built, randn, wait
from narrowcast.cli.bench.workload import Block, Variant, Workload
from narrowcast.recipe import Recipe
from narrowcast.torch.optimizers import FusedAdam

_BF16 = torch.bfloat16
_MANY, _SMALL = 256, 1024
"""So many tensors, of so few values, that their step measures the host."""


def _variant(make: Callable[[], list[Tensor]], kind: Any, **options: Any) -> Callable[[], Variant]:
    def build() -> Variant:
        params = make()
        for p in params:
            p.grad = torch.randn(p.shape, dtype=p.dtype, device=p.device)
        optimizer = kind(params, weight_decay=0.1, **options)

        def held() -> dict[str, float]:
            states = optimizer.state_dict()["state"].values()
            return {"mebibytes_held": sum(x.nbytes for s in states for x in s.values()) / 2**20}

        return Variant(optimizer.step, held)

    return build


def workloads(block: Block, recipes: Mapping[str, Recipe]) -> Iterator[Workload]:
    def weights(dtype: str, recipe: Recipe | None = None) -> list[Tensor]:
        model = built(functools.partial(llama.StockBlock, block), dtype)
        if recipe:
            te.convert(model, recipe, emulate=True, quantize_weights=True)
        return list(model.parameters())

    def many() -> list[Tensor]:
        return [randn([_SMALL], "float32", grad=True) for _ in range(_MANY)]

    def beside_stock(make: Callable[[], list[Tensor]], **options: Any) -> dict[str, Any]:
        return {
            "AdamW, fused=True": _variant(make, torch.optim.AdamW, fused=True),
            "FusedAdam": _variant(make, FusedAdam, **options),
        }

    wide, half = (functools.partial(weights, dtype) for dtype in ("float32", "bfloat16"))
    # PyTorch's moments have the weights' dtype, and it has no master weights but fp32 ones.
    alike = beside_stock(half, exp_avg_dtype=_BF16, exp_avg_sq_dtype=_BF16)
    split = {"master_weights": True, "store_param_remainders": True}
    fp8 = {"exp_avg_dtype": torch.uint8, "exp_avg_sq_dtype": torch.uint8}
    exact = beside_stock(wide) | {
        "bfloat16, master weights": _variant(half, FusedAdam, master_weights=True),
        "bfloat16, remainders": _variant(half, FusedAdam, **split),
        "bfloat16, remainders, FP8 moments": _variant(half, FusedAdam, **split, **fp8),
    }
    for name, recipe in recipes.items():
        exact[f"{name} weights"] = _variant(functools.partial(half, recipe), FusedAdam)
    yield Workload(f"optimizer, Llama block of {block.hidden}, fp32", exact, wait)
    yield Workload(f"optimizer, Llama block of {block.hidden}, all bfloat16", alike, wait)
    yield Workload(f"optimizer, {_MANY} tensors of {_SMALL}", beside_stock(many), wait)
