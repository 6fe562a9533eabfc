"""A user's Triton kernel under `torch.func`, whose tensors have no memory of their own."""

from typing import Any

import torch
from torch import Tensor

from narrowcast.torch._layer_host import LAYER_HOST, LayerHost
from narrowcast_core.host import Arrays
from narrowcast_core.ops.op import Op


class _Launch(torch.autograd.Function):
    @staticmethod
    def forward(op: Op, *arrays: Tensor) -> Arrays:
        return LAYER_HOST.run(op, *arrays)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Arrays) -> None:
        ctx.mark_non_differentiable(*output)

    @staticmethod
    def vmap(info: Any, axes: Any, op: Any, *arrays: Tensor) -> tuple[Arrays, int]:
        """A launch for each member of the batch, since the kernel knows nothing of one."""
        if not info.batch_size:
            shapes = (((0, *shape), getattr(torch, dtype)) for _, (shape, dtype) in op.outputs)
            return tuple(arrays[0].new_empty(shape, dtype=dtype) for shape, dtype in shapes), 0
        pairs = list(zip(arrays, axes[1:], strict=True))
        members = (
            HOST.run(op, *(x if axis is None else x.select(axis, i) for x, axis in pairs))
            for i in range(info.batch_size)
        )
        return tuple(map(torch.stack, zip(*members, strict=True))), 0


class _Host(LayerHost):
    def run(self, op: Op, *arrays: Any) -> Arrays:
        if torch._C._are_functorch_transforms_active():
            return _Launch.apply(op, *arrays)  # type: ignore[no-any-return, no-untyped-call]
        return super().run(op, *arrays)


HOST = _Host()
