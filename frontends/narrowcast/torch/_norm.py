"""A norm on its own, wired to autograd."""

import functools
from typing import Any

import torch
from torch import Tensor

from narrowcast.torch._host import dtype_name
from narrowcast.torch._layer_host import LAYER_HOST, as_rows, own, refuse_second_derivative, shaped
from narrowcast_core.host import Arrays
from narrowcast_core.numerics.norms import Norm
from narrowcast_core.ops.norm import Normalize, NormGradient


@functools.lru_cache(maxsize=256)
def _ops(
    norm: tuple[str, float, bool], dtype: torch.dtype, *gradients: torch.dtype | None
) -> tuple[Normalize, NormGradient]:
    dtypes = tuple(None if wanted is None else dtype_name(wanted) for wanted in gradients)
    return Normalize(Norm.of(*norm), dtype_name(dtype)), NormGradient(Norm.of(*norm), dtypes)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Any, shift: Any, ops: Any) -> Tensor:
        forward, ctx.op = ops
        y, statistics = LAYER_HOST.run(forward, x, gain, shift)
        ctx.save_for_backward(x, statistics, gain)
        return own(y)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Arrays:
        refuse_second_derivative()
        return *LAYER_HOST.run(ctx.op, g, *ctx.saved_tensors, None), None


@torch.compiler.allow_in_graph
def normalize(
    x: Tensor,
    gain: Tensor | None,
    shift: Tensor | None,
    norm: tuple[str, float, bool],
    dtype: torch.dtype,
) -> Tensor:
    """Over the last axis. `norm` holds the arguments of `Norm.of`."""
    wanted = (t.dtype if t is not None and t.requires_grad else None for t in (x, gain, shift))
    ops = _ops((norm[0], float(norm[1]), norm[2]), dtype, *wanted)
    rows = as_rows(x)
    y: Tensor = _Norm.apply(rows, gain, shift, ops)  # type: ignore[no-untyped-call]
    return y if x.dim() == 2 else shaped(y, *x.shape)
