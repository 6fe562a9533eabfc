"""The workloads, in eager PyTorch."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

import narrowcast.torch as te
from narrowcast._extras import installed
from narrowcast.cli.bench import workload
from narrowcast.cli.bench.workload import Variant, Workload
from narrowcast.recipe import Product, Recipe
from narrowcast.torch._delayed import fresh_state
from narrowcast.torch._host import HOST, capabilities, default_device
from narrowcast_core.cast import Cast
from narrowcast_core.ops.quantize import Quantize
from narrowcast_core.plan import Plan


def _wait(_: Any) -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def _training(
    layer: Any, x: Tensor, g: Tensor, context: Callable[[], Any], eager: bool = True
) -> Variant:
    weight = next(layer.parameters())

    def step() -> None:
        x.grad = weight.grad = None
        with context():
            y = layer(x)
        y.backward(g)

    held: list[int] = []

    def count(saved: Tensor) -> Tensor:
        held.append(saved.nbytes)
        return saved

    if not eager:
        return Variant(step, {})
    with torch.autograd.graph.saved_tensors_hooks(count, lambda saved: saved):
        step()
    return Variant(step, {"mebibytes_held": sum(held) / 2**20})


def _linear(shape: tuple[int, int, int], dtype: str, recipes: Mapping[str, Recipe]) -> Workload:
    rows, inputs, outputs = shape
    like: dict[str, Any] = {"dtype": getattr(torch, dtype), "device": default_device()}
    x, g = torch.randn(rows, inputs, requires_grad=True, **like), torch.randn(rows, outputs, **like)
    stock = functools.partial(torch.nn.Linear, inputs, outputs, bias=False, **like)

    def ours(recipe: Recipe) -> Variant:
        layer = te.Linear(inputs, outputs, bias=False, params_dtype=like["dtype"])
        return _training(layer, x, g, functools.partial(te.autocast, recipe=recipe, emulate=True))

    def torchao(name: str) -> Variant:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        config = Float8LinearConfig.from_recipe_name(name)
        layer = convert_to_float8_training(torch.nn.Sequential(stock()), config=config)
        return _training(
            torch.compile(layer, dynamic=False), x, g, contextlib.nullcontext, eager=False
        )

    torch.compiler.reset()  # Past a few shapes, Dynamo would give up and leave torchao eager.
    variants: dict[str, Callable[[], Variant]] = {
        dtype: lambda: _training(stock(), x, g, contextlib.nullcontext)
    }
    variants |= {name: functools.partial(ours, recipe) for name, recipe in recipes.items()}
    theirs = ("tensorwise", "rowwise") if x.is_cuda and installed("torchao") else ()
    peers = {f"torchao {name}, compiled": functools.partial(torchao, name) for name in theirs}
    return Workload(workload.linear_name(shape), variants | peers, _wait, peers=tuple(peers))


def _quantize(shape: tuple[int, int]) -> Workload:
    """Both copies, from bfloat16: two bytes read and two written an element, as in a plain copy."""
    x = torch.randn(shape, dtype=torch.bfloat16, device=default_device())

    def ours(cast: Cast) -> Variant:
        cast = capabilities().resolve(Plan(Product(cast, cast), None, None), emulate=True).fprop.lhs
        state = fresh_state(x.device) if cast.delayed else None
        return Variant(
            functools.partial(HOST.run, Quantize(cast, cast), x, state, None, None, None), {}
        )

    variants: dict[str, Callable[[], Variant]] = {"copy": lambda: Variant(x.clone, {})}
    variants |= {name: functools.partial(ours, cast) for name, cast in workload.QUANTIZERS.items()}
    return Workload(f"quantize {shape[0]} x {shape[1]}", variants, _wait, moved=2 * x.nbytes)


def workloads(
    shapes: tuple[tuple[int, int, int], ...], dtype: str, recipes: Mapping[str, Recipe]
) -> Iterator[Workload]:
    yield from (_linear(shape, dtype, recipes) for shape in shapes)
    if torch.cuda.is_available():
        yield _quantize(workload.QUANTIZE_SHAPE)
