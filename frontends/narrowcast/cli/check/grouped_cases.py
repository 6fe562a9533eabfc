"""The grouped ops, on groups that are uneven, empty, and leave rows over."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from narrowcast_core.host import Array, Arrays, Host
from narrowcast_core.layers.experts import Experts, Wanted
from narrowcast_core.layers.operands import Held
from narrowcast_core.layout import Layout
from narrowcast_core.numerics.activations import from_name
from narrowcast_core.numerics.delayed import GRAD, MULTIPLIER, TENSORS
from narrowcast_core.ops.grouped.quantize import GroupedQuantize
from narrowcast_core.ops.grouped.slabs import SLAB, Slabs
from narrowcast_core.ops.quantize import STATE, Quantize
from narrowcast_core.plan import Plan

Make: TypeAlias = Callable[[Any, str], Array]
"""An array of that dtype: random, given a shape, or of the given values."""
Run: TypeAlias = Callable[[Host, Make], Arrays]
Shape: TypeAlias = tuple[int, int, int]

TOLERANCE = 2e-2
"""Relative L2. An MLP quantizes a product's result, where a last bit can flip a code."""
_GROUPS = 3


def _sizes(make: Make, rows: int) -> Array:
    return make(np.array([SLAB + 1, 0, rows - SLAB - 2], np.int32), "int32")


def _state_and_key(make: Make) -> Arrays:
    state = np.zeros((2 * TENSORS * _GROUPS, 4), np.float32)
    state[:, MULTIPLIER] = np.arange(1, len(state) + 1)
    return make(state, "float32"), make(np.array([7, -3, 32, 64], np.int32), "int32")


def _slabs(rows: int, host: Host, make: Make) -> Arrays:
    """Sizes that are negative, and that run past the rows."""
    sizes = make(np.array([3, -7, SLAB, 2**31 - 1, 5], np.int32), "int32")
    return host.run(Slabs(), sizes, make((rows, 1), "float32"))


def _codes(op: Quantize, shape: Shape, host: Host, make: Make) -> Arrays:
    x = make(shape[:2], "bfloat16")
    tables = host.run(Slabs(), _sizes(make, shape[0]), x)[:2]
    out = host.run(GroupedQuantize(op, _GROUPS), x, *_state_and_key(make), None, None, *tables)
    used = int(tables[1][-1, 1])
    return *(None if each is None else each[:used] for each in out[:STATE]), out[STATE]


def _layer(layer: Experts, shape: Shape, parts: bool, host: Host, make: Make) -> Arrays:
    (rows, k, n), (state, key), dtype = shape, _state_and_key(make), layer.dtype
    sides = [(2 * n, k), (k, n)] if layer.activation else [(n, k)]
    shapes = [(_GROUPS, *side[:: -1 if layer.input_major else 1]) for side in sides]

    def stack(*arrays: Array) -> Arrays:
        members = (None if x is None else x[i] for i in range(_GROUPS) for x in arrays)
        return tuple(members) if parts else arrays

    weights = [stack(make(each, dtype)) for each in shapes]
    if held := layer.held[0]:
        op = GroupedQuantize(Quantize(held.first, held.second), _GROUPS)
        codes = host.run(op, make(shapes[0], dtype), *[None] * 6)
        weights = [stack(*codes[:3]) + stack(*codes[3:STATE])]
    into = [stack(make(each, "float32")) if parts else () for each in shapes]
    bias = None if layer.activation else make((_GROUPS, n), dtype)
    probs = make((rows,), "float32") if layer.activation else None
    operands = make((rows, k), dtype), bias, probs, _sizes(make, rows)
    y, saved, state = layer.forward(host, operands, weights, state, key)
    features = [side[1] for side in sides]
    g = make((rows, sides[-1][0]), dtype)
    gradients, dws, state = layer.backward(host, g, saved, weights, features, state, key, into)
    return y, *gradients, *(dw for each in dws for dw in each), state


def exact(plans: Mapping[str, Plan], shape: Shape) -> Iterator[tuple[str, Run]]:
    yield "slabs of wrong sizes", partial(_slabs, shape[0])
    for name, plan in plans.items():
        yield (
            f"grouped quantize {name}",
            partial(_codes, Quantize(*plan.pairs()[GRAD], GRAD), shape),
        )


def close(plans: Mapping[str, Plan], shape: Shape, parts: bool) -> Iterator[tuple[str, Run]]:
    """With `parts`, some have a matrix for each group, and add their gradients into others."""
    shape = shape[0], shape[1] // 4, shape[2] // 2
    dtype = "bfloat16"
    linear = Experts((), dtype, _GROUPS, Wanted(dtype, "float32", None, "float32"))
    gated = Wanted(dtype, None, "float32", "float32", "float32")
    mlp = replace(linear, wanted=gated, activation=from_name("swiglu"))
    dequantized = Plan(plans["mxfp4"].fprop, None, None, dequantize_saved=True)

    def holding(name: str, training: bool) -> Experts:
        layout = Layout.of_weight(plans[name], training)
        held = Held(layout.first, layout.second, shape[1])
        return replace(linear, plans=(plans[name],), held=(held, None))

    layers = {
        "plain": linear,
        "delayed MLP": replace(mlp, plans=(plans["delayed"],), keep_weight=True),
        "current": replace(linear, plans=(plans["current"],), input_major=True),
        "row": replace(linear, plans=(plans["row"],), keep_input=True, keep_weight=True),
        "block, held": holding("block", True),
        "mxfp8, one copy held": holding("mxfp8", False),
        "nvfp4, held": holding("nvfp4", True),
        "mxfp4, dequantized": replace(linear, plans=(dequantized,)),
    }
    for i, (name, layer) in enumerate(layers.items()):
        yield f"grouped {name}", partial(_layer, layer, shape, parts and i % 2 == 0)
