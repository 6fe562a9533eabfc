"""The workloads, in jitted JAX. A first call's time is mostly the time to compile."""

import functools
import gc
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
from flax import linen as nn

import narrowcast.jax as te
from narrowcast.cli.bench import jax_llama
from narrowcast.cli.bench.workload import (
    FP8_ATTENTION,
    Heads,
    Sizes,
    Variant,
    Workload,
    for_each,
    titled,
)
from narrowcast.recipe import Recipe

_MLP_ROWS = 4096
"""The MLP is also timed with at most so many, as Transformer Engine's and Flax's were."""


def release() -> None:
    """JAX never gives memory back, but it can use a dead array's again."""
    if jax.default_backend() != "cpu":
        gc.collect()


def _under(recipe: Recipe | None) -> Any:
    return te.autocast(recipe is not None, recipe, emulate=True)


def _peak(step: Any, *operands: Any) -> dict[str, float]:
    """What XLA sets aside beyond the operands: its temporaries and the results."""
    memory = step.lower(*operands).compile().memory_analysis()  # The call has filled its cache.
    return {"mebibytes_at_peak": (memory.temp_size_in_bytes + memory.output_size_in_bytes) / 2**20}


def _versus(
    name: str,
    stock: Callable[..., nn.Module],
    ours: nn.Module,
    shapes: tuple[tuple[int, ...], tuple[int, ...]],
    dtype: str,
    recipes: Mapping[str, Recipe],
) -> Workload:
    """`shapes` are the input's and the output's."""
    keys = jax.random.split(jax.random.key(0), 3)
    x, g = (jax.random.normal(key, shape, dtype) for key, shape in zip(keys, shapes, strict=False))

    def training(layer: nn.Module, recipe: Recipe | None = None) -> Variant:
        @jax.jit
        def step(variables: Any, x: jax.Array, g: jax.Array) -> Any:
            with _under(recipe):
                y, pullback = jax.vjp(lambda *a: jax.tree.leaves(layer.apply(*a))[0], variables, x)
            return y, pullback(g)

        with _under(recipe):  # Under jit the layer's own result is dropped, and so never computed.
            operands = jax.jit(layer.init)(keys[2], x), x, g
        return Variant(lambda: step(*operands), lambda: _peak(step, *operands))

    variants = for_each(training, {dtype: stock()})
    variants |= for_each(functools.partial(training, ours), recipes)
    peers = for_each(training, {"Flax FP8": stock(nn.Fp8DotGeneral)})
    return Workload(name, variants | peers, jax.block_until_ready, peers=tuple(peers))


def _attention(size: Heads, dtype: str) -> Workload:
    """The baseline is cuDNN's where there is one. The time of FP8 includes quantizing."""
    keys = jax.random.split(jax.random.key(0), 3)
    operands = [jax.random.normal(*each, dtype) for each in zip(keys, size.shapes, strict=True)]

    def forward(recipe: Recipe | None) -> Variant:
        @jax.jit
        def step(*operands: jax.Array) -> Any:
            with _under(recipe):
                return te.attention.dot_product_attention(*operands)

        return Variant(functools.partial(step, *operands))

    variants = for_each(forward, {dtype: None, "fp8_dpa": FP8_ATTENTION})
    return Workload(size.name, variants, jax.block_until_ready)


def workloads(
    kinds: Collection[str], sizes: Sizes, dtype: str, recipes: Mapping[str, Recipe]
) -> Iterator[Workload]:
    for rows, inputs, outputs in sizes.linear if "linear" in kinds else ():
        stock = functools.partial(jax_llama.stock_linear, outputs, dtype)
        ours = te.flax.DenseGeneral(outputs, use_bias=False, dtype=dtype)
        name, shapes = titled("linear", rows, inputs, outputs), ((rows, inputs), (rows, outputs))
        yield _versus(name, stock, ours, shapes, dtype, recipes)
    whole = sizes.block
    shorter = [whole._replace(sequences=1, length=_MLP_ROWS)] * (whole.rows > _MLP_ROWS)
    mlp, layer = jax_llama.fused_mlp(whole, dtype), jax_llama.fused_block(whole, dtype)
    for kind, name, block, theirs, mine in (
        *(("mlp", each.mlp_name, each, jax_llama.StockMLP, mlp) for each in (whole, *shorter)),
        ("block", whole.name, whole, jax_llama.StockBlock, layer),
    ):
        if kind in kinds:
            plain = functools.partial(theirs, block, dtype)
            yield _versus(name, plain, mine, (block.batch,) * 2, dtype, recipes)
    if "attention" in kinds:
        yield _attention(sizes.attention, dtype)
