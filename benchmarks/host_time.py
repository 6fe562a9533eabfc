"""Host time of one eager step on the CUDA path, measured without a GPU.

All of narrowcast's own code runs, on CPU tensors, but each launch and cuBLASLt call returns at
once. The baseline is `nn.Linear` at a size whose arithmetic is negligible. On a GPU both also pay
for their launches, and for the hand-over to autograd's thread.
"""

import collections
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

import narrowcast.torch as te
from narrowcast.cli.bench.workload import Variant, Workload, race
from narrowcast.recipe import Recipe
from narrowcast_backends import dispatch
from narrowcast_core.recipes import RECIPES

COUNTED = "launches", "calls", "tensors"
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

    return Variant(step, lambda: counts(step) | {"launches": len(launches)})


def counts(step: Callable[[], None]) -> dict[str, int]:
    """In a step that is not the first: the calls of narrowcast's functions, and its tensors."""
    found = collections.Counter(calls=0, tensors=0)

    def count(frame: Any, event: str, function: Any) -> None:
        if frame.f_globals.get("__name__", "").startswith("narrowcast"):
            # From Python 3.12, a comprehension is no call.
            found["calls"] += event == "call" and not frame.f_code.co_name.endswith("comp>")
            found["tensors"] += event == "c_call" and "empty" in function.__name__

    step()
    sys.setprofile(count)
    try:
        step()
    finally:
        sys.setprofile(None)
    return dict(found)


def stubbed() -> dispatch.Dispatcher:
    dispatcher: Any = dispatch.Dispatcher("cuda", "sm90")
    dispatcher.backend.runtime.bind = lambda step, device: lambda *_: launches.append(step)
    return dispatcher  # type: ignore[no-any-return]


def main() -> None:
    torch.set_num_threads(1)
    variants = {"nn.Linear": lambda: training(torch.nn.Linear(4, 4, bias=False), 4)}
    for name in "delayed", "current", "row", "block":
        layer = te.Linear(512, 512, bias=False, device="cpu")
        variants[name] = functools.partial(training, layer, 512, RECIPES[name])
    with dispatch.using(stubbed()):
        for name, result in race(Workload("host", variants, lambda _: None)).items():
            work = ", ".join(f"{result[what]:3} {what}" for what in COUNTED)
            print(f"{name:10} {result['microseconds']:4.0f} us, {work}")


if __name__ == "__main__":
    main()
