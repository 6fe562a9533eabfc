"""A product for each expert, beside PyTorch's two ways: a loop, and its grouped product."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import narrowcast.torch as te
from narrowcast.cli.bench.training import randn, training, wait
from narrowcast.cli.bench.workload import Variant, Variants, Workload, for_each, titled
from narrowcast.recipe import Recipe


def _sizes(experts: int, rows: int, even: bool) -> list[int]:
    """Uneven ones follow a seeded log-normal, so the largest of 128 has about 4 times the mean."""
    spread = torch.randn(experts, generator=torch.Generator().manual_seed(0), device="cpu")
    ends = (spread * (0 if even else 0.6)).exp().cumsum(0)
    return (ends / ends[-1] * rows).round().long().diff(prepend=ends.new_zeros(1).long()).tolist()


def workload(
    shape: tuple[int, int, int, int, bool], dtype: str, recipes: Mapping[str, Recipe]
) -> Workload:
    """Only the loop is given the sizes on the host."""
    experts, rows, inputs, outputs, even = shape
    x, g = randn((rows, inputs), dtype, grad=True), randn((rows, outputs), dtype)
    listed = _sizes(experts, rows, even)
    sizes = torch.tensor(listed, dtype=torch.int32, device=x.device)

    def layer(stacked: bool) -> te.GroupedLinear:
        options: Any = {"params_dtype": x.dtype, "single_grouped_weight": stacked}
        return te.GroupedLinear(experts, inputs, outputs, bias=False, **options)

    def loop() -> Variant:
        weights = list(layer(False).parameters())

        def run(x: Tensor) -> Tensor:
            return torch.cat(list(map(functional.linear, x.split(listed), weights)))

        return training(run, x, g, weights=weights)

    def grouped() -> Variant:
        (weight,), ends = layer(True).parameters(), sizes.cumsum(0, dtype=torch.int32)
        return training(
            lambda x: functional.grouped_mm(x, weight.mT, offs=ends), x, g, weights=[weight]
        )

    def ours(recipe: Recipe) -> Variant:
        inner = layer(True)
        return training(lambda x: inner(x, sizes), x, g, recipe, weights=list(inner.parameters()))

    rival = f"{dtype}, grouped_mm"
    stock: Variants = {f"{dtype}, a loop": loop, rival: grouped}
    name = titled(f"{experts} {'even' if even else 'uneven'} experts", rows, inputs, outputs)
    return Workload(name, stock | for_each(ours, recipes), wait, rivals=(rival,))
