"""Attention on PyTorch's variable-length FlashAttention.

These are the two ops behind `torch.nn.attention.varlen.varlen_attn`. That wrapper has no dropout,
and would not let a sink into the backward pass.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from narrowcast.torch._tracing import is_tracing
from narrowcast.torch.attention._arithmetic import widened
from narrowcast.torch.attention._sequences import Side, Sides
from narrowcast_core.attention.blocks import Partial
from narrowcast_core.attention.call import Call
from narrowcast_core.attention.operands import PADDING, Operands, Tokens

_forward = torch.ops.aten._flash_attention_forward
_backward = torch.ops.aten._flash_attention_backward


def _band(call: Call) -> dict[str, Any]:
    left, right = (None, None) if call.causal or not call.banded else (call.left, call.right)
    return {"scale": call.scale, "window_size_left": left, "window_size_right": right}


def _spare(x: Tensor, bounds: Tensor) -> Tensor:
    """The rows after the last sequence, which the kernels leave unwritten."""
    return (torch.arange(x.shape[0], device=x.device) >= bounds[-1])[:, None, None]


class _Flash(torch.autograd.Function):
    """Operands are `[tokens, heads, size]`.

    A sink only adds to the softmax's denominator. So the kernel's output is rescaled, and its
    backward pass, given that output and the larger log-sum-exp, finds the right weights.
    """

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        q_bounds: Tensor,
        k_bounds: Tensor,
        used: Tensor | None,
        max_q: int,
        max_k: int,
        call: Call,
    ) -> Tensor:
        ctx.call, ctx.static = call, (max_q, max_k, call.dropout, call.causal)
        out, lse, seed, offset, _ = _forward(
            q, k, v, q_bounds, k_bounds, *ctx.static, False, seqused_k=used, **_band(call)
        )
        if sinks is not None:  # `lse` is [heads, tokens], and infinite where nothing is seen.
            total = torch.logaddexp(lse, sinks[:, None])
            share = torch.where(lse.isinf(), 1, (lse - total).exp())
            out, lse = (out * share.T[:, :, None]).to(q.dtype), total
        # Not in place: compiled by PyTorch 2.11, the gradients would be zero.
        out = out.masked_fill(_spare(q, q_bounds), 0)
        ctx.save_for_backward(q, k, v, sinks, out, lse, q_bounds, k_bounds, seed, offset)
        return out  # type: ignore[no-any-return]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse, q_bounds, k_bounds, seed, offset = ctx.saved_tensors
        operands = grad.contiguous(), q, k, v, out, lse, q_bounds, k_bounds
        dq, dk, dv = _backward(*operands, *ctx.static, seed, offset, **_band(ctx.call))
        spare_q, spare_k = _spare(q, q_bounds), _spare(k, k_bounds)
        d_sinks = None
        if ctx.needs_input_grad[3]:
            terms = (sinks - lse.T).exp() * (grad.float() * out).sum(2)
            d_sinks = -terms.masked_fill(spare_q[:, 0], 0).sum(0)
        dk, dv = dk.masked_fill_(spare_k, 0), dv.masked_fill_(spare_k, 0)
        return dq.masked_fill_(spare_q, 0), dk, dv, d_sinks, *[None] * 6


def _whole(x: Tensor) -> Side:
    b, s = x.shape[:2]
    bounds = torch.arange(b + 1, dtype=torch.int32, device=x.device) * s
    return Side(Tokens(None), bounds, s, False)


def _order(side: Side) -> Tensor | None:
    """The tokens, those of the sequences first. Padding goes last, so no size depends on data."""
    if not side.gaps:
        return None
    return torch.argsort((side.tokens.segment == PADDING).flatten().to(torch.uint8), stable=True)


def _rows(call: Call, x: Tensor, order: Tensor | None) -> Tensor:
    """`[b, s, heads, size]` as the kernel takes it."""
    x, size = x.flatten(0, 1), -(-max(call.key_size, call.value_size) // 8) * 8
    return widened(x if order is None else x.index_select(0, order), size)


def _restored(rows: Tensor, order: Tensor | None, like: Tensor) -> Tensor:
    """With the batch and the tokens of `like`."""
    if order is not None:
        rows = torch.empty_like(rows).index_copy_(0, order, rows)
    return rows.view(*like.shape[:2], *rows.shape[1:])


def _limits(call: Call, queries: Side, keys: Side) -> tuple[int, int]:
    # With `max_q` of 1 the kernel takes its fast path for decoding, which assumes one row for each
    # sequence and lays out `lse` differently.
    decoding = keys.used is not None and not queries.gaps and not call.sinks
    max_q = queries.longest if decoding else max(queries.longest, 2)
    # It drops a window that is as wide as `max_k`, which is wrong if there are more queries.
    return max_q, max(keys.longest, max_q) if call.banded and not call.causal else keys.longest


def _operands(call: Call, x: Operands, sides: Sides) -> tuple[list[Tensor], list[Tensor | None]]:
    """The rows of the query, the key and the value, and the order of each."""
    q_order = _order(sides[0])
    k_order = q_order if sides[1] is sides[0] else _order(sides[1])
    rows = _rows(call, x.query, q_order), _rows(call, x.key, k_order), _rows(call, x.value, k_order)
    return list(rows), [q_order, k_order, k_order]


def attend(call: Call, x: Operands, sides: Sides | None) -> Tensor:
    queries, keys = sides = sides or (_whole(x.query), _whole(x.key))
    (q, k, v), orders = _operands(call, x, sides)
    q_bounds, k_bounds = queries.bounds, keys.bounds
    if is_tracing():  # Dynamo refuses one tensor as two arguments.
        k, v, k_bounds = k.view_as(k), v.view_as(v), k_bounds.view_as(k_bounds)
    operands = q, k, v, x.sinks, q_bounds, k_bounds, keys.used
    out = _Flash.apply(*operands, *_limits(call, *sides), call)  # type: ignore[no-untyped-call]
    return _restored(out[:, :, : call.value_size], orders[0], x.query)


def _written(call: Call, rows: Tensor, bounds: Tensor, fill: float = 0) -> Tensor:
    return rows if call.sequences == "whole" else rows.masked_fill(_spare(rows, bounds), fill)


def block(call: Call, x: Operands, sides: Sides) -> Partial:
    """One block of the keys, with no gradient."""
    (q, k, v), orders = _operands(call, x, sides)
    bounds, static = sides[0].bounds, (*_limits(call, *sides), call.dropout, call.causal)
    out, lse, *_ = _forward(q, k, v, bounds, sides[1].bounds, *static, False, **_band(call))
    if lse.ndim == 3:  # On ROCm, PyTorch 2.11 gives `[sequences, heads, max_q]`.
        row = torch.arange(len(q), dtype=torch.int32, device=q.device)
        sequence = torch.searchsorted(bounds[1:-1], row, right=True)
        lse = lse[sequence, :, (row - bounds[sequence]).clamp(max=lse.shape[2] - 1)].T
    lse = lse.masked_fill(lse == math.inf, -math.inf).T[:, :, None]
    out, lse = (
        _written(call, out[:, :, : call.value_size], bounds),
        _written(call, lse, bounds, -math.inf),
    )
    return Partial(_restored(out, orders[0], x.query), _restored(lse, orders[0], x.query)[..., 0])


def block_gradients(
    call: Call, x: Operands, sides: Sides, merged: Partial, grad: Tensor
) -> list[Tensor]:
    """Its terms of the gradients of the query, the key and the value.

    The generator must be as it was for `block`. A pass over one token then gives the same state
    for dropout, in whatever form this build has it, and shows how it lays out the log-sum-exp.
    """
    (q, k, v), orders = _operands(call, x, sides)
    bounds = [sides[0].bounds, sides[1].bounds, sides[1].bounds]
    static = *_limits(call, *sides), call.dropout, call.causal
    one = torch.arange(2, dtype=torch.int32, device=q.device)
    _, sample, *state, _ = _forward(
        q[:1], k[:1], v[:1], one, one, 2, 2, call.dropout, False, False, scale=call.scale
    )
    lse = merged.lse.flatten(0, 1) if orders[0] is None else merged.lse.flatten(0, 1)[orders[0]]
    lse = lse.masked_fill(lse == -math.inf, math.inf)
    if sample.ndim == 3:
        row = bounds[0][:-1, None] + torch.arange(static[0], device=q.device)
        lse = lse[row.clamp(max=len(q) - 1)]
    out, grad = (_rows(call, a, orders[0]) for a in (merged.out, grad))
    operands = grad.contiguous(), q, k, v, out.contiguous(), lse.mT.contiguous(), *bounds[:2]
    grads = _backward(*operands, *static, *state, **_band(call))
    return [
        _restored(_written(call, found[:, :, : like.shape[3]], ends), order, like)
        for found, like, ends, order in zip(grads, x[:3], bounds, orders, strict=True)
    ]
