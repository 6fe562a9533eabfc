"""The routing ops, wired to autograd. All shapes are static, and nothing waits for the device.

`slots` say which row holds each copy of each token: see `narrowcast_core.ops.permute`.
"""

import functools
import operator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from narrowcast.torch import _gathered
from narrowcast.torch._host import dtype_name
from narrowcast.torch._layer_host import LAYER_HOST, own, refuse_second_derivative
from narrowcast.torch.tensor._tensor import QuantizedTensor, plain
from narrowcast_core.host import Arrays, check_float
from narrowcast_core.layers import routing
from narrowcast_core.layers.routing import COLLECT, SPREAD
from narrowcast_core.layout import ABSENT, Layout
from narrowcast_core.ops.top_k import Router, TopK, TopKGradient


def room(rows: int, like: Tensor) -> Tensor:
    """Tells an op a number of rows, which may be symbolic. Nothing reads it."""
    return like.new_empty((rows,), dtype=torch.uint8)


def _owned(results: Arrays) -> Arrays:
    return tuple(None if x is None else own(x) for x in results)


@functools.lru_cache(maxsize=256)
def _ops(router: Router) -> tuple[TopK, TopKGradient]:
    return TopK(router), TopKGradient(router)


class _TopK(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, bias: Tensor | None, ops: Any) -> Arrays:
        forward, ctx.op = ops
        results = _owned(LAYER_HOST.run(forward, logits, bias))
        ctx.save_for_backward(logits, results[1])
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, g: Tensor | None, *_: Any) -> Arrays:
        refuse_second_derivative()
        return g if g is None else LAYER_HOST.run(ctx.op, g, *ctx.saved_tensors)[0], None, None


def _spread_codes(x: QuantizedTensor, slots: Tensor, rows: Tensor, values: Any) -> Arrays | None:
    q = None if x._stands_in else x._resolve()
    if q is None or q._layout.transposed or not routing.rows_stand_alone(q.cast):
        return None
    _gathered.supply(q._stored[:3], product=False)
    stored, values = routing.spread_codes(LAYER_HOST, q.cast, q._stored[:3], slots, rows, values)
    kept = zip(stored, q._stored[:3], strict=True)
    stored = tuple(new.clone() if new is old and old is not None else new for new, old in kept)
    spec = q._spec._replace(shape=(rows.shape[0], x.shape[1]))
    q = replace(q, _layout=Layout(q.cast), _spec=spec, _stored=(*stored, *ABSENT))
    return x._wrap(q), values


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, values: Tensor | None, slots: Tensor, rows: Tensor) -> Arrays:
        ctx.save_for_backward(slots)
        if isinstance(x, QuantizedTensor) and (moved := _spread_codes(x, slots, rows, values)):
            return _owned(moved)
        return _owned(LAYER_HOST.run(SPREAD, plain(x), slots, rows, values, None, None)[:2])

    @staticmethod
    def backward(ctx: Any, g: Tensor, to_values: Tensor | None) -> Arrays:
        refuse_second_derivative()
        return *LAYER_HOST.run(COLLECT, plain(g), *ctx.saved_tensors, None, to_values), None, None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, values: Any, weights: Any, slots: Tensor) -> Arrays:
        ctx.rows = y.shape[0]
        ctx.save_for_backward(
            slots, weights, y if weights is not None and weights.requires_grad else None
        )
        return _owned(LAYER_HOST.run(COLLECT, y, slots, weights, values))

    @staticmethod
    def backward(ctx: Any, g: Tensor, to_values: Tensor | None) -> Arrays:
        refuse_second_derivative()
        slots, weights, y = ctx.saved_tensors
        rows = room(ctx.rows, slots)
        return *LAYER_HOST.run(SPREAD, plain(g), slots, rows, to_values, weights, y), None


@torch.compiler.allow_in_graph
def top_k(logits: Tensor, bias: Tensor | None, router: tuple[Any, ...]) -> Arrays:
    """The results of `TopK`, given the fields of a `Router`. The bias gets no gradient."""
    fields = zip(Router.__annotations__.values(), router, strict=True)
    rule = Router._make(operator.index(x) if kind is int else kind(x) for kind, x in fields)
    return _TopK.apply(plain(logits), bias if bias is None else bias.detach(), _ops(rule))  # type: ignore[no-any-return, no-untyped-call]


@torch.compiler.allow_in_graph
def sort_by_expert(indices: Tensor, experts: int) -> Arrays:
    """From `[tokens, k]`, the slots, and int32 `[experts]`: the rows of each. -1 is no expert."""
    return routing.sort_indices(LAYER_HOST, indices, experts)


@torch.compiler.allow_in_graph
def spread(x: Tensor, slots: Tensor, rows: int, probs: Tensor | None = None) -> Arrays:
    """The tokens in so many rows, and each row's entry of `probs`, which is shaped as `slots`.

    A quantized `x` stays so if its rows stand alone.
    """
    check_float("inp", dtype_name(x.dtype))
    return _Spread.apply(x, probs, slots, room(rows, slots))  # type: ignore[no-any-return, no-untyped-call]


@torch.compiler.allow_in_graph
def collect(
    y: Tensor, slots: Tensor, weights: Tensor | None = None, values: Tensor | None = None
) -> Arrays:
    """Each token's sum of its rows, weighted or not; and `values`, one a row, shaped as `slots`."""
    check_float("inp", dtype_name(y.dtype))
    return _Collect.apply(plain(y), values, weights, slots)  # type: ignore[no-any-return, no-untyped-call]
