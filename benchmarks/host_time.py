"""Host time of one eager step on the CUDA path, measured without a GPU.

All of narrowcast's own code runs, on CPU tensors, but each launch and cuBLASLt call returns at
once. The baseline is `nn.Linear` at a size whose arithmetic is negligible. On a GPU both also pay
for their launches, and for the hand-over to autograd's thread.
"""

import functools
from typing import Any

import torch

import narrowcast.torch as te
from narrowcast.cli.bench.workload import Variant, Workload, race
from narrowcast.recipe import Recipe
from narrowcast_backends import dispatch
from narrowcast_core.recipes import RECIPES

launches: list[object] = []


def training(layer: Any, size: int, recipe: Recipe | None = None) -> Variant:
    x, g = torch.randn(size, size, requires_grad=True), torch.randn(size, size)

    def step() -> None:
        launches.clear()
        x.grad = layer.weight.grad = None
        if recipe is None:
            y = layer(x)
        else:
            with te.autocast(recipe=recipe):
                y = layer(x)
        y.backward(g)

    return Variant(step, lambda: {"launches": len(launches)})


def main() -> None:
    torch.set_num_threads(1)
    dispatcher: Any = dispatch.Dispatcher("cuda", "sm90")
    dispatcher.backend.runtime.bind = lambda step, device: lambda *_: launches.append(step)
    variants = {"nn.Linear": lambda: training(torch.nn.Linear(4, 4, bias=False), 4)}
    for name in "delayed", "current", "row", "block":
        layer = te.Linear(512, 512, bias=False, device="cpu")
        variants[name] = functools.partial(training, layer, 512, RECIPES[name])
    with dispatch.using(dispatcher):
        for name, result in race(Workload("host", variants, lambda _: None)).items():
            print(f"{name:10} {result['microseconds']:4.0f} us, {result['launches']:2} launches")


if __name__ == "__main__":
    main()
