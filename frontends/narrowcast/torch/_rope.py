"""The core's rotary embedding, wired to autograd."""

import functools
from typing import Any

import torch
from torch import Tensor

from narrowcast.torch._host import HOST
from narrowcast.torch._layer_host import LAYER_HOST, is_eager, own
from narrowcast_core.host import Arrays
from narrowcast_core.layers.rope import Positions
from narrowcast_core.ops.rope import Packing, Rope

_op = functools.lru_cache(maxsize=256)(Rope)
"""An op works out its name once."""


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Rope, cos: Tensor, sin: Tensor, *given: Tensor) -> Arrays:
        ctx.op = op
        ctx.save_for_backward(cos, sin)
        return tuple(map(own, LAYER_HOST.run(op, *given, cos, sin)))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Arrays:
        op = _op(ctx.op.interleaved, ctx.op.packing, not ctx.op.transposed)
        return None, None, None, *_apply(op, *ctx.saved_tensors, *gradients)


def _apply(op: Rope, cos: Tensor, sin: Tensor, *given: Tensor) -> Arrays:
    if not torch.is_grad_enabled():
        return LAYER_HOST.run(op, *given, cos, sin)
    if cos.requires_grad:  # Learned angles.
        return op.reference(HOST, (*given, cos, sin))
    return _Rotate.apply(op, cos, sin, *given)  # type: ignore[no-any-return, no-untyped-call]


def checked(positions: Positions, t: Tensor, freqs: Tensor) -> Positions:
    """On the device of `t`. Their values are checked if they come from the CPU."""
    positions.check(HOST, t, freqs)
    if not positions.on_device or positions.each is not None:
        return positions
    given = positions.starts, positions.cu_seqlens
    if all(x is None or (x.is_cpu and is_eager(x)) for x in given):
        positions.check_values(t.shape, freqs.shape[0])
    return Positions(positions.format, *(x if x is None else x.to(t.device) for x in given))


@torch.compiler.allow_in_graph
def rotate(
    t: Tensor,
    freqs: Tensor,
    tensor_format: str,
    starts: Tensor | None,
    cu_seqlens: Tensor | None,
    interleaved: bool,
    packing: tuple[int, int, int] | None = None,
    each: Tensor | None = None,
) -> Arrays:
    """`t`, rotated; or, given the fields of its `Packing`, its queries, keys and values."""
    positions = checked(Positions(tensor_format, starts, cu_seqlens, each), t, freqs)
    if freqs.device != t.device:
        raise ValueError(
            f"the tensor to rotate is on {t.device} and freqs on {freqs.device}; "
            "move one with .to()"
        )
    op = _op(interleaved, packing and Packing(*packing), False)
    return _apply(op, *positions.tables(HOST, t, freqs), t)
