"""The prologues and the norms' ops, and the shapes of their operands."""

import itertools
from collections.abc import Iterator, Mapping
from typing import TypeAlias

from narrowcast_core.host import Spec, Specs
from narrowcast_core.numerics import activations
from narrowcast_core.numerics.delayed import GRAD, INPUT, WEIGHT
from narrowcast_core.numerics.norms import Norm
from narrowcast_core.ops.apply import Apply
from narrowcast_core.ops.norm import Normalize, NormGradient
from narrowcast_core.ops.op import Op
from narrowcast_core.ops.prologue import (
    PLAIN,
    Activated,
    ActivationGradient,
    Added,
    Normalized,
    Prologue,
    Stacked,
)
from narrowcast_core.ops.quantize import Quantize
from narrowcast_core.ops.quantize_both import QuantizeBoth
from narrowcast_core.plan import Plan

TOLERANCE = {"float32": 1e-5, "float16": 3e-4, "bfloat16": 2e-3}
"""Relative L2. A GPU's exponential is approximate, and sums have no fixed order, so now and then a
result rounds the other way. Each narrow dtype gets about a quarter of its last place."""

Source: TypeAlias = tuple[Prologue, Specs]
_LAYER, _RMS = Norm(True, 1e-5, zero_centered=True), Norm(False, 1e-6)


def _activation(name: str, rows: int, cols: int, dtype: str) -> tuple[Source, Source]:
    function = activations.from_name(name, {"limit": 1} if "clamped" in name else None)
    h, g = Spec((rows, cols * function.branches), dtype), Spec((rows, cols), dtype)
    return (Activated(function), (h,)), (ActivationGradient(function), (h, g))


def _normalized(norm: Norm, rows: int, cols: int, dtype: str) -> Source:
    x, vector = Spec((rows, cols), dtype), Spec((cols,), "float32")
    statistics = Spec((rows, 2), "float32")
    return Normalized(norm, dtype), (x, statistics, vector, vector if norm.centered else None)


def _stacked(rows: int, cols: int, dtype: str) -> Source:
    return Stacked(), tuple(Spec((part, cols), dtype) for part in (rows, 3, rows // 2))


def alone(aligned: tuple[int, int], ragged: tuple[int, int]) -> Iterator[tuple[str, Op, Specs]]:
    """Ops in high precision. Each shape is rows and columns."""
    kinds = (*ragged, "float32"), (*aligned, "bfloat16"), (*ragged, "float16")
    for name, (rows, cols, dtype) in zip(activations.NAMED, itertools.cycle(kinds)):
        forward, backward = _activation(name, rows, cols, dtype)
        yield f"{name} {rows, cols} {dtype}", Apply(forward[0]), forward[1]
        yield f"{name} gradient {rows, cols} {dtype}", Apply(backward[0], dtype), backward[1]
    matrix = Spec(ragged, "bfloat16")
    yield "residual", Apply(Added()), (matrix, matrix)
    yield "bias gradient", Apply(PLAIN, "float32"), (matrix,)
    wide = (3, 8200, "float32"), (aligned[0] // 8, 8192, "bfloat16")
    for norm, (rows, cols, dtype) in zip(itertools.cycle((_LAYER, _RMS)), (*kinds[:2], *wide)):
        x, statistics, gain, shift = _normalized(norm, rows, cols, dtype)[1]
        label = f"{'LayerNorm' if norm.centered else 'RMSNorm'} {rows, cols} {dtype}"
        yield label, Normalize(norm, dtype), (x, gain, shift)
        gradient = NormGradient(norm, (dtype, dtype, dtype if shift else None))
        yield f"{label} gradient", gradient, (x, x, statistics, gain, x)


def fused(
    plans: Mapping[str, Plan], aligned: tuple[int, int], ragged: tuple[int, int]
) -> Iterator[tuple[str, Quantize, Specs]]:
    """For each plan, the quantizers of an MLP: a copy deferred, or the bias gradient summed."""
    choices = itertools.cycle(
        ((*ragged, "bfloat16", _LAYER, "clamped_swiglu"), (*aligned, "bfloat16", _RMS, "swiglu"))
    )
    for (name, plan), (rows, cols, dtype, norm, function) in zip(
        plans.items(), choices, strict=False
    ):
        activated, gradient = _activation(function, rows, cols, dtype)
        for slot, (prologue, specs), sums, deferred in (
            (INPUT, _normalized(norm, rows, cols, dtype), None, None),
            (INPUT, activated, None, 1),
            (WEIGHT, _stacked(rows // 2, cols, dtype), None, 0),
            (GRAD, gradient, "float32", None),
        ):
            op = Quantize(*plan.pairs()[slot], slot, prologue, sums, deferred)
            yield f"quantize {name} through {type(prologue).__name__} {rows, cols}", op, specs


def joint(
    plans: Mapping[str, Plan], aligned: tuple[int, int], ragged: tuple[int, int]
) -> Iterator[tuple[str, QuantizeBoth, Specs]]:
    """An activation and its gradient from one read, under the plans that allow it."""
    for name, function, shape, dtype in (
        ("delayed", "swiglu", aligned, "bfloat16"),
        ("delayed", "glu", ragged, "float16"),
        ("current", "clamped_swiglu", ragged, "bfloat16"),
        ("current", "gelu", ragged, "float32"),
    ):
        (_, activated), _, (gradient, _) = plans[name].pairs()
        prologue, specs = _activation(function, *shape, dtype)[1]
        assert activated
        op = QuantizeBoth(gradient, None, GRAD, prologue, "float32", activated=activated)
        yield f"quantize {name} {function} and its gradient {shape}", op, specs
