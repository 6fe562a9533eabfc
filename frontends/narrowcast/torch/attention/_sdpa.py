"""Attention on `scaled_dot_product_attention`."""

import torch
from torch import Tensor

from narrowcast.torch.attention._arithmetic import ARITHMETIC, widened
from narrowcast_core.attention.call import Call
from narrowcast_core.attention.operands import Operands
from narrowcast_core.attention.visibility import as_addend, located

_CPU_VECTOR = 64
"""With fewer keys than fill a vector, the CPU's kernel turns a row of NaN logits into zeros."""


def _run(call: Call, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, grouped: bool) -> Tensor:
    return torch.nn.functional.scaled_dot_product_attention(
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        mask,
        call.dropout,
        is_causal=call.causal and mask is None,
        scale=call.scale,
        enable_gqa=grouped,
    ).transpose(1, 2)


def direct(call: Call, x: Operands) -> Tensor:
    q, k, v = (widened(a, 0) for a in (x.query, x.key, x.value))
    out = _run(call, q, k, v, None, call.heads != call.groups)
    if q.device.type == "cpu" and k.shape[1] < _CPU_VECTOR:
        # The first key is the one that every query sees.
        first = k.detach()[:, :1].repeat_interleave(call.heads // call.groups, 2)
        out = out + (q.detach() * 0 + first * 0).sum(3, keepdim=True)
    return out


def expanded(call: Call, x: Operands) -> Tensor:
    """Shapes the operands for the memory-efficient kernel, which takes any dtype, and a mask."""
    mask = blind = None
    if call.masked or call.bias_array:
        x = located(ARITHMETIC, call, x)
        mask, blind = as_addend(ARITHMETIC, call, x, x.query.new_zeros((1, 1, 1, x.key.shape[1])))
        mask = widened(mask, 0)
    q, k, v = (widened(a, -(-a.shape[3] // 8) * 8) for a in (x.query, x.key, x.value))
    if (copies := call.heads // call.groups) > 1:
        k, v = (a[:, :, :, None].expand(-1, -1, -1, copies, -1).flatten(2, 3) for a in (k, v))
    out = _run(call, q, k, v, mask, False)[..., : call.value_size]
    return out if blind is None else out.masked_fill(blind.transpose(1, 2), 0)
