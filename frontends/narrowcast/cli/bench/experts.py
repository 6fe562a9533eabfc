"""A product for each expert, beside PyTorch's two ways: a loop, and its grouped product."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import narrowcast.torch as te
from narrowcast.cli.bench.workload import Variant, Workload
from narrowcast.recipe import Recipe
from narrowcast.torch._host import default_device


class _Experts(torch.nn.Module):
    def __init__(self, parameters: Any, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.weights, self.forward = torch.nn.ParameterList(parameters), function


def _sizes(experts: int, rows: int, even: bool) -> list[int]:
    """Uneven ones follow a seeded log-normal, so the largest of 128 has about 4 times the mean."""
    spread = torch.randn(experts, generator=torch.Generator().manual_seed(0), device="cpu")
    ends = (spread * (0 if even else 0.6)).exp().cumsum(0)
    return (ends / ends[-1] * rows).round().long().diff(prepend=ends.new_zeros(1).long()).tolist()


def workload(
    shape: tuple[int, int, int, int, bool],
    dtype: str,
    recipes: Mapping[str, Recipe],
    training: Callable[..., Variant],
    wait: Callable[..., Any],
) -> Workload:
    """Only the loop is given the sizes on the host."""
    experts, rows, inputs, outputs, even = shape
    like: dict[str, Any] = {"dtype": getattr(torch, dtype), "device": default_device()}
    x, g = torch.randn(rows, inputs, requires_grad=True, **like), torch.randn(rows, outputs, **like)
    listed = _sizes(experts, rows, even)
    sizes = torch.tensor(listed, dtype=torch.int32, device=x.device)

    def layer(stacked: bool) -> te.GroupedLinear:
        options: Any = {"params_dtype": x.dtype, "single_grouped_weight": stacked}
        return te.GroupedLinear(experts, inputs, outputs, bias=False, **options)

    def loop() -> Variant:
        weights = list(layer(False).parameters())

        def run(x: Tensor) -> Tensor:
            return torch.cat(list(map(functional.linear, x.split(listed), weights)))

        return training(_Experts(weights, run), x, g, contextlib.nullcontext, False)

    def grouped() -> Variant:
        (weight,), ends = layer(True).parameters(), sizes.cumsum(0, dtype=torch.int32)
        stock = _Experts([weight], lambda x: functional.grouped_mm(x, weight.mT, offs=ends))
        return training(stock, x, g, contextlib.nullcontext, False)

    def ours(recipe: Recipe) -> Variant:
        inner = layer(True)
        context = functools.partial(te.autocast, recipe=recipe, emulate=True)
        return training(
            _Experts(inner.parameters(), lambda x: inner(x, sizes)), x, g, context, False
        )

    rival = f"{dtype}, grouped_mm"
    variants: dict[str, Callable[[], Variant]] = {f"{dtype}, a loop": loop, rival: grouped}
    variants |= {name: functools.partial(ours, recipe) for name, recipe in recipes.items()}
    name = f"{experts} {'even' if even else 'uneven'} experts {rows} x {inputs} x {outputs}"
    return Workload(name, variants, wait, peers=(rival,), rivals=(rival,))
