"""The workloads, in jitted JAX. A first call's time is mostly the time to compile."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from flax import linen as nn

import narrowcast.jax as te
from narrowcast.cli.bench.workload import Variant, Workload, linear_name
from narrowcast.recipe import Recipe


def _linear(shape: tuple[int, int, int], dtype: str, recipes: Mapping[str, Recipe]) -> Workload:
    rows, inputs, outputs = shape
    keys = jax.random.split(jax.random.key(0), 3)
    x, g = (
        jax.random.normal(keys[0], (rows, inputs), dtype),
        jax.random.normal(keys[1], (rows, outputs), dtype),
    )

    def training(layer: nn.Module, recipe: Recipe | None = None) -> Variant:
        quantized = functools.partial(te.autocast, recipe is not None, recipe, emulate=True)

        @jax.jit
        def step(variables: Any, x: jax.Array, g: jax.Array) -> Any:
            with quantized():
                y, pullback = jax.vjp(layer.apply, variables, x)
            return y, pullback(g)

        with quantized():  # Under jit the layer's own result is dropped, and so never computed.
            variables = jax.jit(layer.init)(keys[2], x)
        return Variant(functools.partial(step, variables, x, g), {})

    stock = functools.partial(nn.Dense, outputs, use_bias=False, dtype=dtype, param_dtype=dtype)
    ours = te.flax.DenseGeneral(outputs, use_bias=False, dtype=dtype)
    variants: dict[str, Callable[[], Variant]] = {dtype: lambda: training(stock())}
    variants |= {
        name: functools.partial(training, ours, recipe) for name, recipe in recipes.items()
    }
    variants["Flax FP8"] = lambda: training(stock(dot_general_cls=nn.Fp8DotGeneral))
    return Workload(linear_name(shape), variants, jax.block_until_ready, peers=("Flax FP8",))


def workloads(
    shapes: tuple[tuple[int, int, int], ...], dtype: str, recipes: Mapping[str, Recipe]
) -> Iterator[Workload]:
    return (_linear(shape, dtype, recipes) for shape in shapes)
