"""A few rows times a stored weight, as in generation: the time goes to reading the weight."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

import narrowcast.torch as te
from narrowcast.cli.bench.workload import Variant, Workload
from narrowcast.recipe import Recipe
from narrowcast.torch._host import default_device

LAYERS = 4
"""Run in turn, so that no weight is still in the GPU's cache when it is read again."""


def _graphed(step: Callable[[], Any]) -> Callable[[], Any]:
    step()  # Kernels are compiled and loaded, and cuBLASLt makes its handle.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return lambda _holds_the_weights=step: graph.replay()  # type: ignore[misc]


def workload(
    shape: tuple[int, int, int], dtype: str, recipes: Mapping[str, Recipe], wait: Callable[..., Any]
) -> Workload:
    rows, inputs, outputs = shape
    like: dict[str, Any] = {"dtype": getattr(torch, dtype), "device": default_device()}
    x = torch.randn(rows, inputs, **like)

    @torch.no_grad()
    def variant(recipe: Recipe | None) -> Variant:
        stock = [torch.nn.Linear(inputs, outputs, bias=False, **like) for _ in range(LAYERS)]
        layers = torch.nn.ModuleList(stock)
        context: Callable[[], Any] = contextlib.nullcontext
        if recipe:
            te.convert(layers, recipe, emulate=True, quantize_weights=True)
            context = functools.partial(te.autocast, recipe=recipe, emulate=True)

        def step() -> Any:
            with torch.no_grad(), context():
                return [layer(x) for layer in layers]

        held = sum(entry.nbytes for entry in stock[0].state_dict().values())
        return Variant(
            _graphed(step) if x.is_cuda else step, lambda: {"mebibytes_held": held / 2**20}
        )

    variants: dict[str, Callable[[], Variant]] = {
        name: functools.partial(variant, recipe)
        for name, recipe in {dtype: None, **recipes}.items()
    }
    return Workload(f"decode {LAYERS} of {rows} x {inputs} x {outputs}", variants, wait)
