"""Transformer layers in a CUDA graph, and with each way of saving memory."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

import narrowcast.torch as te
from narrowcast.cli.bench.llama import FusedBlock
from narrowcast.cli.bench.workload import Block, Variant, Workload
from narrowcast.recipe import Recipe
from narrowcast.torch._host import default_device

LAYERS = 4


def _operands(block: Block, dtype: str) -> tuple[Tensor, Tensor]:
    like: dict[str, Any] = {"dtype": getattr(torch, dtype), "device": default_device()}
    shape = block.sequences, block.length, block.hidden
    return torch.randn(shape, requires_grad=True, **like), torch.randn(shape, **like)


def _context(recipe: Recipe | None) -> Callable[[], Any]:
    return functools.partial(te.autocast, recipe is not None, recipe=recipe, emulate=True)


def graphs(
    block: Block,
    dtype: str,
    recipes: Mapping[str, Recipe],
    training: Callable[..., Variant],
    wait: Callable[..., Any],
) -> Workload:
    x, g = _operands(block, dtype)

    def variant(recipe: Recipe | None) -> Variant:
        options: Any = {"enabled": recipe is not None, "recipe": recipe, "emulate": True}
        layer = te.make_graphed_callables(FusedBlock(block).to(x.dtype), (x,), **options)
        return Variant(training(layer, x, g, _context(recipe), False).step)

    every = {dtype: None, **recipes}
    variants: Any = {name: functools.partial(variant, recipe) for name, recipe in every.items()}
    return Workload(f"graphed TransformerLayer {block.rows} x {block.hidden}", variants, wait)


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


def _live_mebibytes(forward: Callable[[], Tensor]) -> float:
    """What a forward pass leaves allocated on the CPU, by the profiler's count."""
    with torch.profiler.profile(profile_memory=True) as profile:
        y = forward()
    del y
    return float(sum(event.self_cpu_memory_usage for event in profile.key_averages()) / 2**20)


def memory(
    block: Block,
    dtype: str,
    recipes: Mapping[str, Recipe],
    training: Callable[..., Variant],
    wait: Callable[..., Any],
) -> Workload:
    (x, g), (name, recipe) = _operands(block, dtype), next(iter(recipes.items()))

    def variant(tool: str) -> Variant:
        stack, context = _Stack(block, tool).to(x.dtype), _context(recipe)
        made = training(stack, x, g, context, False)
        if x.is_cuda:
            return made
        return Variant(
            made.step,
            lambda: {"mebibytes_after_forward": _live_mebibytes(lambda: context()(stack)(x))},
        )

    tools = "plain", "checkpoint", "offload"
    variants: Any = {tool: functools.partial(variant, tool) for tool in tools}
    return Workload(f"{LAYERS} layers {block.rows} x {block.hidden}, {name}", variants, wait)
