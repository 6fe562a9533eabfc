"""A few rows times a stored weight, as in generation: the time goes to reading the weight."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

import narrowcast.torch as te
from narrowcast.cli.bench.training import built, randn, under, wait
from narrowcast.cli.bench.workload import Variant, Workload, for_each, titled
from narrowcast.recipe import Recipe
from narrowcast.torch import _capture

LAYERS = 4
"""Run in turn, so that no weight is still in the GPU's cache when it is read again."""


def _graphed(step: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    capturer = _capture.Capturer(None, device)
    with capturer.warming_up():  # On the capture's stream, whose workspaces must exist before it.
        step()
    with capturer.capturing() as graph:
        step()
    return lambda _holds_the_weights=step: graph.replay()  # type: ignore[misc]


def workload(shape: tuple[int, int, int], dtype: str, recipes: Mapping[str, Recipe]) -> Workload:
    x, linear = randn(shape[:2], dtype), functools.partial(torch.nn.Linear, *shape[1:], bias=False)

    @torch.no_grad()
    def variant(recipe: Recipe | None) -> Variant:
        layers = torch.nn.ModuleList(built(linear, dtype) for _ in range(LAYERS))
        if recipe:
            te.convert(layers, recipe, emulate=True, quantize_weights=True)

        def step() -> Any:
            with torch.no_grad(), under(recipe):
                return [layer(x) for layer in layers]

        held = sum(entry.nbytes for entry in layers[0].state_dict().values())
        timed = _graphed(step, x.device) if _capture.Capturer.available() else step
        return Variant(timed, lambda: {"mebibytes_held": held / 2**20})

    variants = for_each(variant, {dtype: None, **recipes})
    return Workload(titled(f"decode {LAYERS} of", *shape), variants, wait)
