"""The workloads, in eager PyTorch."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

import narrowcast.torch as te
from narrowcast._extras import installed
from narrowcast.cli.bench import (
    attention,
    cross_entropy,
    decode,
    experts,
    llama,
    optimizer,
    permutation,
    tools,
    workload,
)
from narrowcast.cli.bench.workload import Sizes, Variant, Workload
from narrowcast.recipe import Product, Recipe
from narrowcast.torch import _capture
from narrowcast.torch._delayed import fresh_state
from narrowcast.torch._host import HOST, capabilities, default_device
from narrowcast_core.cast import Cast
from narrowcast_core.ops.quantize import Quantize
from narrowcast_core.plan import Plan


def _wait(_: Any) -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def _saved(step: Callable[[], None]) -> dict[str, float]:
    held: list[int] = []

    def count(saved: Tensor) -> Tensor:
        held.append(saved.nbytes)
        return saved

    with torch.autograd.graph.saved_tensors_hooks(count, lambda saved: saved):
        step()
    return {"mebibytes_held": sum(held) / 2**20}


def _allocated(forward: Callable[[], Any], backward: Callable[[Any], None]) -> dict[str, float]:
    """What a step adds to its input, weights and output gradient. It must have run once."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    y = forward()
    held = torch.cuda.memory_allocated()
    backward(y)
    return {
        "mebibytes_after_forward": (held - before) / 2**20,
        "mebibytes_at_peak": (torch.cuda.max_memory_allocated() - before) / 2**20,
    }


def _training(
    layer: Any, x: Tensor, g: Tensor, context: Callable[[], Any], count_saved: bool
) -> Variant:
    leaves = [x, *layer.parameters()]

    def forward() -> Any:
        with context():
            return layer(x)

    def backward(y: Any) -> None:
        y.backward(g)
        for leaf in leaves:
            leaf.grad = None

    def step() -> None:
        backward(forward())

    def memory() -> dict[str, float]:
        facts = _allocated(forward, backward) if x.is_cuda else {}
        return facts | (_saved(step) if count_saved else {})

    return Variant(step, memory)


def _versus(
    name: str,
    stock: Callable[[], torch.nn.Module],
    ours: Callable[[], torch.nn.Module],
    shapes: tuple[tuple[int, ...], tuple[int, ...]],
    dtype: str,
    recipes: Mapping[str, Recipe],
    fused: bool,
) -> Workload:
    """`shapes` are the input's and the output's. A fused layer also meets the compiler."""
    like: dict[str, Any] = {"dtype": getattr(torch, dtype), "device": default_device()}
    x, g = torch.randn(shapes[0], requires_grad=True, **like), torch.randn(shapes[1], **like)

    def built(make: Callable[[], torch.nn.Module]) -> torch.nn.Module:
        with x.device:
            return make().to(x.dtype)

    def quantized(recipe: Recipe) -> Variant:
        context = functools.partial(te.autocast, recipe=recipe, emulate=True)
        return _training(built(ours), x, g, context, not fused)

    def compiled(torchao: str | None) -> Variant:
        layer: Any = torch.nn.Sequential(built(stock))
        if torchao:
            from torchao.float8 import Float8LinearConfig, convert_to_float8_training

            config = Float8LinearConfig.from_recipe_name(torchao)
            layer = convert_to_float8_training(layer, config=config)
        return _training(torch.compile(layer, dynamic=False), x, g, contextlib.nullcontext, False)

    torch.compiler.reset()  # Past a few shapes, Dynamo would give up and leave the peers eager.
    variants: dict[str, Callable[[], Variant]] = {
        dtype: lambda: _training(built(stock), x, g, contextlib.nullcontext, not fused)
    }
    variants |= {name: functools.partial(quantized, recipe) for name, recipe in recipes.items()}
    theirs = ("tensorwise", "rowwise") if x.is_cuda and installed("torchao") else ()
    peers = {f"torchao {name}, compiled": functools.partial(compiled, name) for name in theirs}
    if fused and x.is_cuda:
        peers[f"{dtype}, compiled"] = functools.partial(compiled, None)
    return Workload(name, variants | peers, _wait, peers=tuple(peers))


def _quantize(shape: tuple[int, int]) -> Workload:
    """Both copies, from bfloat16: two bytes read and two written an element, as in a plain copy."""
    x = torch.randn(shape, dtype=torch.bfloat16, device=default_device())

    def ours(cast: Cast) -> Variant:
        plan = Plan(Product(cast, cast), None, None)
        cast = capabilities().resolve(plan, emulate=True)._forward.lhs
        state = fresh_state(x.device) if cast.delayed else None
        return Variant(
            functools.partial(HOST.run, Quantize(cast, cast), x, state, None, None, None)
        )

    variants: dict[str, Callable[[], Variant]] = {"copy": lambda: Variant(x.clone)}
    variants |= {name: functools.partial(ours, cast) for name, cast in workload.QUANTIZERS.items()}
    return Workload(f"quantize {shape[0]} x {shape[1]}", variants, _wait, moved=2 * x.nbytes)


def workloads(
    kinds: Collection[str], sizes: Sizes, dtype: str, recipes: Mapping[str, Recipe]
) -> Iterator[Workload]:
    for shape in sizes.linear if "linear" in kinds else ():
        rows, inputs, outputs = shape
        stock = functools.partial(torch.nn.Linear, inputs, outputs, bias=False)
        ours = functools.partial(te.Linear, inputs, outputs, bias=False)
        name, shapes = workload.linear_name(shape), ((rows, inputs), (rows, outputs))
        yield _versus(name, stock, ours, shapes, dtype, recipes, fused=False)
    block = sizes.block
    batch = block.sequences, block.length, block.hidden
    for kind, name, layers in (
        ("mlp", block.mlp_name, (llama.StockMLP, llama.fused_mlp)),
        ("block", "Llama block {} x {} x {}".format(*batch), (llama.StockBlock, llama.FusedBlock)),
    ):
        if kind in kinds:
            theirs, mine = (functools.partial(layer, block) for layer in layers)
            yield _versus(name, theirs, mine, (batch, batch), dtype, recipes, fused=True)
    if "attention" in kinds:
        yield attention.workload(workload.HEADS[sizes], dtype, _wait)
    if "decode" in kinds:
        yield decode.workload(sizes.decode, dtype, recipes, _wait)
    for size in workload.EXPERTS[sizes] if "experts" in kinds else ():
        yield experts.workload(size, dtype, recipes, _training, _wait)
    if "graph" in kinds and _capture.Capturer.available():
        yield tools.graphs(workload.SMALL_BLOCKS[sizes], dtype, recipes, _training, _wait)
    if "memory" in kinds:
        yield tools.memory(workload.SMALL_BLOCKS[sizes], dtype, recipes, _training, _wait)
    if "optimizer" in kinds:
        yield from optimizer.workloads(block, recipes, _wait)
    if "permutation" in kinds:
        yield from permutation.workloads(workload.PERMUTATIONS[sizes], dtype, _wait)
    if "cross-entropy" in kinds:
        yield cross_entropy.workload(workload.LOGITS[sizes], _training, _wait)
    if "quantize" in kinds and torch.cuda.is_available():
        yield _quantize(workload.QUANTIZE_SHAPE)
