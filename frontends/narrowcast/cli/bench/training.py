"""What PyTorch's workloads are made of: operands, a layer's step, and the compiled peers."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import narrowcast.torch as te
from narrowcast.cli.bench.workload import Variant, Variants, for_each
from narrowcast.recipe import Recipe
from narrowcast.torch._host import default_device


def wait(_: Any) -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def randn(shape: Sequence[int], dtype: str, grad: bool = False) -> Tensor:
    return torch.randn(
        shape, dtype=getattr(torch, dtype), device=default_device(), requires_grad=grad
    )


def built(make: Callable[[], nn.Module], dtype: str) -> nn.Module:
    with default_device():
        module: nn.Module = make().to(getattr(torch, dtype))
    return module


def under(recipe: Recipe | None) -> Any:
    """Without a recipe it does nothing, so that a baseline spends no host time on ours."""
    return te.autocast(recipe=recipe, emulate=True) if recipe else contextlib.nullcontext()


def allocated(forward: Callable[[], Any], backward: Callable[[Any], None]) -> dict[str, float]:
    """What a step adds on a GPU to its input, weights and output gradient. It must have run."""
    if not torch.cuda.is_available():
        return {}
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    y = forward()
    held = torch.cuda.memory_allocated()
    backward(y)
    return {
        "mebibytes_after_forward": (held - before) / 2**20,
        "mebibytes_at_peak": (torch.cuda.max_memory_allocated() - before) / 2**20,
    }


def _saved(step: Callable[[], None]) -> dict[str, float]:
    held: list[int] = []

    def count(saved: Tensor) -> Tensor:
        held.append(saved.nbytes)
        return saved

    with torch.autograd.graph.saved_tensors_hooks(count, lambda saved: saved):
        step()
    return {"mebibytes_held": sum(held) / 2**20}


def training(
    layer: Callable[[Tensor], Tensor],
    x: Tensor,
    g: Tensor,
    recipe: Recipe | None = None,
    *,
    weights: Sequence[Tensor] = (),
    count_saved: bool = False,
) -> Variant:
    """Forward and backward of a module, or of a function that uses `weights`."""
    leaves = [x, *(layer.parameters() if isinstance(layer, nn.Module) else weights)]

    def forward() -> Tensor:
        with under(recipe):
            return layer(x)

    def backward(y: Any) -> None:
        y.backward(g)
        for leaf in leaves:
            leaf.grad = None

    def step() -> None:
        backward(forward())

    return Variant(
        step, lambda: allocated(forward, backward) | (_saved(step) if count_saved else {})
    )


def compiles() -> bool:
    """Whether the compiled peers run. A CPU has no FP8 product for them."""
    return torch.cuda.is_available()


def compiled(function: Any) -> Any:
    """Whole, so that a peer which cannot be compiled is an error, and never a slow result."""
    return torch.compile(function, dynamic=False, fullgraph=True)


def _with_torchao(recipe: str, module: nn.Module) -> Any:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    return convert_to_float8_training(module, config=Float8LinearConfig.from_recipe_name(recipe))


def compiled_peers(build: Callable[[Any], Variant], dtype: str | None) -> Variants:
    """`build` is given a function that converts a stock module. With `dtype`, one does nothing."""
    if not compiles():
        return {}
    conversions: dict[str, Any] = {f"{dtype}, compiled": lambda module: module} if dtype else {}
    for recipe in "tensorwise", "rowwise":
        conversions[f"torchao {recipe}, compiled"] = functools.partial(_with_torchao, recipe)
    torch.compiler.reset()  # Dynamo compiles a function for only a few shapes and modules.
    return for_each(build, conversions)
