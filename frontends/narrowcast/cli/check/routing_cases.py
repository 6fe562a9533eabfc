"""The routing ops, with their operands. Indices and sizes are wrong at times, on purpose."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from narrowcast_core.host import Array, Arrays
from narrowcast_core.layers.routing import COLLECT, SPREAD, router
from narrowcast_core.ops.op import Op
from narrowcast_core.ops.sort import SortByExpert, SortChunks
from narrowcast_core.ops.top_k import TopK, TopKGradient

_EXACT, _FP32, _NARROW = 0, 2e-6, 1e-3
"""Relative L2. A GPU's exponential is good to two bits; a 16-bit result then differs at times."""

Made = Iterator[tuple[str, Op, Arrays, float]]


def _moves(array: Callable[[Any, str], Array], rng: Any, tokens: int, wide: int) -> Made:
    for choices, cols, dtype, weighted in (
        (3, 150, "float32", True),
        (40, wide, "bfloat16", True),
        (2, 48, "float16", False),
        (1, 21, "uint8", False),
    ):
        rows = 2 * tokens
        named = rng.permutation(max(rows + 2, tokens * choices))[: tokens * choices]
        slots = array(np.where(named < rows + 2, named, -1).reshape(tokens, -1), "int32")
        x, y = (array(rng.integers(0, 99, (n, cols)), dtype) for n in (tokens, rows))
        each, values = (array(rng.random(shape), "float32") for shape in ((tokens, choices), rows))
        weights, room = each if weighted else None, array(np.zeros(rows), "uint8")
        label = f"{tokens} x {choices} x {cols} {dtype}"
        yield f"spread {label}", SPREAD, (x, slots, room, each, None, None), _EXACT
        yield f"collect {label}", COLLECT, (y, slots, weights, values), _EXACT
        if weighted:  # Sums of small integers are exact in any order.
            yield f"collect backward {label}", SPREAD, (x, slots, room, None, each, y), _EXACT


def _sorts(array: Callable[[Any, str], Array], rng: Any, tokens: int) -> Made:
    for experts, dtype in (5, "int32"), (300, "bool"):
        mask = array(rng.random((tokens, experts)) < 0.3, dtype)
        indices = array(rng.integers(-1, experts + 1, (tokens, 3)), "int32")
        yield f"sort a mask of {experts}", SortByExpert(experts, False), (mask,), _EXACT
        yield f"sort indices of {experts}", SortByExpert(experts, True), (indices,), _EXACT
    sizes, order = rng.integers(0, tokens, 70) * (rng.random(70) < 0.1), rng.permutation(70)
    for name, given, rows in (
        ("with spare rows", (sizes, order), sizes.sum() + 3),
        ("that do not fit", ((2, 2, 3), (2, 0, 1)), 6),
        ("named twice", ((2, 2, 3), (2, 0, 0)), 7),
    ):
        operands = *(array(np.array(x), "int32") for x in given), array(np.zeros(rows), "uint8")
        yield f"sort chunks {name}", SortChunks(), operands, _EXACT


def _routers(array: Callable[[Any, str], Array], rng: Any, tokens: int) -> Made:
    for rule, experts, dtype, biased in (
        (router(2, "softmax"), 8, "bfloat16", False),
        (router(4, "softmax", True, 3, 2, None, "dense"), 18, "float32", False),
        (router(4, "sigmoid", False, 8, 4, 2.5), 64, "float32", True),
        (router(1, "sqrtsoftplus", form="dense"), 7, "float16", True),
        (router(3, "sqrtsoftplus", form="scores"), 20, "float32", False),
    ):
        x = rng.standard_normal((tokens, experts)) * 2
        x[0, 1], x[1, 2], x[2, 3] = math.nan, math.inf, -math.inf
        logits = array(x, dtype)
        bias = array(rng.random(experts), "float32") if biased else None
        label = f"{rule.k} of {experts} by {rule.function}, {rule.form}"
        tolerance = _NARROW if rule.form == "dense" and dtype != "float32" else _FP32
        yield f"top {label}", TopK(rule), (logits, bias), tolerance
        shape = (tokens, rule.k) if rule.form == "compact" else x.shape
        g = array(rng.standard_normal(shape), dtype if rule.form == "dense" else "float32")
        indices = array(np.argsort(-np.nan_to_num(x))[:, : rule.k].copy(), "int32")
        tolerance = _FP32 if dtype == "float32" else _NARROW
        yield f"top {label}, backward", TopKGradient(rule), (g, logits, indices), tolerance


def cases(array: Callable[[Any, str], Array], size: int) -> Made:
    """`size` is about 2000 on a GPU, and 5 in the interpreter."""
    rng = np.random.default_rng(size)
    yield from _moves(array, rng, size // 16 + 3, 1040 if size < 100 else 4112)
    yield from _sorts(array, rng, size + 8)
    yield from _routers(array, rng, min(size, 203))
