"""The workloads, in eager PyTorch."""

import functools
import gc
from collections.abc import Callable, Collection, Iterator, Mapping

import torch
from torch import nn

import narrowcast.torch as te
from narrowcast.cli.bench import (
    attention,
    cross_entropy,
    decode,
    experts,
    llama,
    optimizer,
    permutation,
    quantize,
    step,
    tools,
)
from narrowcast.cli.bench.training import built, compiled, compiled_peers, randn, training, wait
from narrowcast.cli.bench.workload import Sizes, Variant, Workload, for_each, titled
from narrowcast.recipe import Recipe
from narrowcast.torch import _capture


def release() -> None:
    """Gives back the GPU's memory, which PyTorch would keep from JAX."""
    if torch.cuda.is_available():
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()


def _versus(
    name: str,
    stock: Callable[[], nn.Module],
    ours: Callable[[], nn.Module],
    shapes: tuple[tuple[int, ...], tuple[int, ...]],
    dtype: str,
    recipes: Mapping[str, Recipe],
    fused: bool,
) -> Workload:
    """`shapes` are the input's and the output's. A fused layer also meets the compiler alone."""
    x, g = randn(shapes[0], dtype, grad=True), randn(shapes[1], dtype)

    def eager(recipe: Recipe | None) -> Variant:
        layer = built(ours if recipe else stock, dtype)
        return training(layer, x, g, recipe, count_saved=not fused)

    def peer(convert: Callable[[nn.Module], nn.Module]) -> Variant:
        return training(compiled(convert(built(stock, dtype))), x, g)

    peers = compiled_peers(peer, dtype if fused else None)
    variants = for_each(eager, {dtype: None, **recipes}) | peers
    return Workload(name, variants, wait, peers=tuple(peers))


def workloads(
    kinds: Collection[str], sizes: Sizes, dtype: str, recipes: Mapping[str, Recipe]
) -> Iterator[Workload]:
    for rows, inputs, outputs in sizes.linear if "linear" in kinds else ():
        stock = functools.partial(nn.Linear, inputs, outputs, bias=False)
        ours = functools.partial(te.Linear, inputs, outputs, bias=False)
        name, shapes = titled("linear", rows, inputs, outputs), ((rows, inputs), (rows, outputs))
        yield _versus(name, stock, ours, shapes, dtype, recipes, fused=False)
    block = sizes.block
    for kind, name, layers in (
        ("mlp", block.mlp_name, (llama.StockMLP, llama.fused_mlp)),
        ("block", block.name, (llama.StockBlock, llama.FusedBlock)),
    ):
        if kind in kinds:
            theirs, mine = (functools.partial(layer, block) for layer in layers)
            yield _versus(name, theirs, mine, (block.batch,) * 2, dtype, recipes, fused=True)
    if "step" in kinds:
        yield step.workload(sizes.model, dtype, recipes)
    if "attention" in kinds:
        yield attention.workload(sizes.attention, dtype)
    if "decode" in kinds:
        yield decode.workload(sizes.decode, dtype, recipes)
    for size in sizes.experts if "experts" in kinds else ():
        yield experts.workload(size, dtype, recipes)
    if "graph" in kinds and _capture.Capturer.available():
        yield tools.graphs(sizes.small_block, dtype, recipes)
    if "memory" in kinds:
        yield tools.memory(sizes.small_block, dtype, recipes)
    if "optimizer" in kinds:
        yield from optimizer.workloads(block, recipes)
    if "permutation" in kinds:
        yield from permutation.workloads(sizes.permutation, dtype)
    if "cross-entropy" in kinds:
        yield cross_entropy.workload(sizes.logits)
    if "quantize" in kinds:
        yield quantize.workload(sizes.quantize)
