"""Attention on PyTorch's variable-length FlashAttention.

These are the two ops behind `torch.nn.attention.varlen.varlen_attn`. That wrapper has no dropout,
and would not let a sink into the backward pass.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from narrowcast.torch.attention._arithmetic import widened
from narrowcast.torch.attention._sequences import Side, Sides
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


def attend(call: Call, x: Operands, sides: Sides | None) -> Tensor:
    queries, keys = sides or (_whole(x.query), _whole(x.key))
    size = -(-max(call.key_size, call.value_size) // 8) * 8
    q_order = _order(queries)
    k_order = q_order if keys is queries else _order(keys)

    def rows(a: Tensor, order: Tensor | None) -> Tensor:
        a = a.flatten(0, 1)
        return widened(a if order is None else a.index_select(0, order), size)

    q, k, v = rows(x.query, q_order), rows(x.key, k_order), rows(x.value, k_order)
    # With `max_q` of 1 the kernel takes its fast path for decoding, which assumes one row for each
    # sequence and lays out `lse` differently.
    decoding = keys.used is not None and not queries.gaps and not call.sinks
    max_q = queries.longest if decoding else max(queries.longest, 2)
    # It drops a window that is as wide as `max_k`, which is wrong if there are more queries.
    max_k = max(keys.longest, max_q) if call.banded and not call.causal else keys.longest
    q_bounds, k_bounds = queries.bounds, keys.bounds
    if torch.compiler.is_compiling():  # Dynamo refuses one tensor as two arguments.
        k, v, k_bounds = k.view_as(k), v.view_as(v), k_bounds.view_as(k_bounds)
    operands = q, k, v, x.sinks, q_bounds, k_bounds, keys.used
    out: Tensor = _Flash.apply(*operands, max_q, max_k, call)  # type: ignore[no-untyped-call]
    out = out[:, :, : call.value_size]
    if q_order is not None:
        out = torch.empty_like(out).index_copy_(0, q_order, out)
    return out.view(*x.query.shape[:3], call.value_size)
