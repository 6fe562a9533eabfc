"""The workloads, in jitted JAX. A first call's time is mostly the time to compile."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
from flax import linen as nn

import narrowcast.jax as te
from narrowcast.cli.bench.workload import (
    FP8_ATTENTION,
    HEADS,
    Heads,
    Sizes,
    Variant,
    Workload,
    linear_name,
)
from narrowcast.recipe import Recipe

_MLP_ROWS = 4096
"""At most: the size at which Transformer Engine's and Flax's MLPs were timed."""


def _stock_linear(outputs: int, dtype: str, **options: Any) -> nn.Module:
    return nn.Dense(outputs, use_bias=False, dtype=dtype, param_dtype=dtype, **options)


class _StockMLP(nn.Module):
    inner: int
    dtype: str
    dot_general_cls: Any = None

    @nn.compact
    def __call__(self, x: jax.Array) -> Any:
        dense = functools.partial(
            _stock_linear, dtype=self.dtype, dot_general_cls=self.dot_general_cls
        )
        normed = nn.RMSNorm(dtype=self.dtype, param_dtype=self.dtype)(x)
        return dense(x.shape[-1])(nn.silu(dense(self.inner)(normed)) * dense(self.inner)(normed))


def _versus(
    name: str,
    stock: Callable[..., nn.Module],
    ours: nn.Module,
    shape: tuple[int, int, int],
    dtype: str,
    recipes: Mapping[str, Recipe],
) -> Workload:
    (rows, inputs, outputs), keys = shape, jax.random.split(jax.random.key(0), 3)
    x = jax.random.normal(keys[0], (rows, inputs), dtype)
    g = jax.random.normal(keys[1], (rows, outputs), dtype)

    def training(layer: nn.Module, recipe: Recipe | None = None) -> Variant:
        quantized = functools.partial(te.autocast, recipe is not None, recipe, emulate=True)

        @jax.jit
        def step(variables: Any, x: jax.Array, g: jax.Array) -> Any:
            with quantized():
                y, pullback = jax.vjp(lambda *a: jax.tree.leaves(layer.apply(*a))[0], variables, x)
            return y, pullback(g)

        with quantized():  # Under jit the layer's own result is dropped, and so never computed.
            variables = jax.jit(layer.init)(keys[2], x)
        return Variant(functools.partial(step, variables, x, g))

    variants: dict[str, Callable[[], Variant]] = {dtype: lambda: training(stock())}
    variants |= {
        name: functools.partial(training, ours, recipe) for name, recipe in recipes.items()
    }
    variants["Flax FP8"] = lambda: training(stock(dot_general_cls=nn.Fp8DotGeneral))
    return Workload(name, variants, jax.block_until_ready, peers=("Flax FP8",))


def _attention(size: Heads, dtype: str) -> Workload:
    """The baseline is cuDNN's where there is one. The time of FP8 includes quantizing."""
    keys = jax.random.split(jax.random.key(0), 3)
    operands = [jax.random.normal(*each, dtype) for each in zip(keys, size.shapes, strict=True)]

    def forward(quantized: bool) -> Variant:
        @jax.jit
        def step(*operands: jax.Array) -> Any:
            with te.autocast(quantized, FP8_ATTENTION, emulate=True):
                return te.attention.dot_product_attention(*operands)

        return Variant(functools.partial(step, *operands))

    variants = {dtype: lambda: forward(False), "fp8_dpa": lambda: forward(True)}
    return Workload(size.name, variants, jax.block_until_ready)


def workloads(
    kinds: Collection[str], sizes: Sizes, dtype: str, recipes: Mapping[str, Recipe]
) -> Iterator[Workload]:
    for shape in sizes.linear if "linear" in kinds else ():
        stock = functools.partial(_stock_linear, shape[2], dtype)
        ours = te.flax.DenseGeneral(shape[2], use_bias=False, dtype=dtype)
        yield _versus(linear_name(shape), stock, ours, shape, dtype, recipes)
    if "attention" in kinds:
        yield _attention(HEADS[sizes], dtype)
    if "mlp" in kinds:
        block = sizes.block._replace(sequences=1, length=min(sizes.block.rows, _MLP_ROWS))
        fused = te.flax.LayerNormMLP(
            block.inner, layernorm_type="rmsnorm", activations=("silu", "linear"), dtype=dtype
        )
        plain = functools.partial(_StockMLP, block.inner, dtype)
        shape = block.rows, block.hidden, block.hidden
        yield _versus(block.mlp_name, plain, fused, shape, dtype, recipes)
