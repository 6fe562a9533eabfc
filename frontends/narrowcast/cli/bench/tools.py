"""Transformer layers in a CUDA graph, and with each way of saving memory."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import narrowcast.torch as te
from narrowcast.cli.bench.llama import FusedBlock
from narrowcast.cli.bench.training import built, randn, training, under, wait
from narrowcast.cli.bench.workload import Block, Variant, Workload, for_each, titled
from narrowcast.recipe import Recipe

LAYERS = 4


def graphs(block: Block, dtype: str, recipes: Mapping[str, Recipe]) -> Workload:
    x, g = randn(block.batch, dtype, grad=True), randn(block.batch, dtype)

    def variant(recipe: Recipe | None) -> Variant:
        options: Any = {"enabled": recipe is not None, "recipe": recipe, "emulate": True}
        layer = built(functools.partial(FusedBlock, block), dtype)
        return Variant(
            training(te.make_graphed_callables(layer, (x,), **options), x, g, recipe).step
        )

    name = titled("graphed TransformerLayer", block.rows, block.hidden)
    return Workload(name, for_each(variant, {dtype: None, **recipes}), wait)


class _Stack(torch.nn.Module):
    def __init__(self, block: Block, tool: str) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(FusedBlock(block) for _ in range(LAYERS))
        self._recomputes = tool == "checkpoint"
        self._context, self._sync = te.get_cpu_offload_context(tool == "offload", 2, LAYERS)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            with self._context:
                x = te.checkpoint(layer, x, use_reentrant=False) if self._recomputes else layer(x)
            x = self._sync(x)
        return x


def _left_on_cpu(stack: torch.nn.Module, x: Tensor, recipe: Recipe) -> dict[str, float]:
    """What a forward pass leaves allocated, by the profiler's count."""
    with torch.profiler.profile(profile_memory=True) as profile, under(recipe):
        y = stack(x)
    del y
    live = sum(event.self_cpu_memory_usage for event in profile.key_averages())
    return {"mebibytes_after_forward": live / 2**20}


def memory(block: Block, dtype: str, recipes: Mapping[str, Recipe]) -> Workload:
    x, g = randn(block.batch, dtype, grad=True), randn(block.batch, dtype)
    name, recipe = next(iter(recipes.items()))

    def variant(tool: str) -> Variant:
        stack = built(functools.partial(_Stack, block, tool), dtype)
        step, on_gpu = training(stack, x, g, recipe)
        return Variant(step, on_gpu if x.is_cuda else lambda: _left_on_cpu(stack, x, recipe))

    variants = for_each(variant, {tool: tool for tool in ("plain", "checkpoint", "offload")})
    return Workload(f"{LAYERS} layers {block.rows} x {block.hidden}, {name}", variants, wait)
