"""Norms and scaling of many tensors at once, as gradient clipping needs them.

Each function takes a chunk size, which is only a hint, and an int32 flag of one element. It sets
the flag to 1 if it meets an inf or a NaN, and never clears it. None waits for the device.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from narrowcast.torch._host import HOST
from narrowcast.torch.optimizers._state import is_plain
from narrowcast.torch.tensor._tensor import local
from narrowcast_core.checks import UnsupportedError
from narrowcast_core.ops.rescale import Rescale

_RESCALE = Rescale()
_Lists = Sequence[Sequence[Tensor]]


class MultiTensorApply:
    """Calls a multi-tensor function with a chunk size. Of a DTensor it passes the local part."""

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size

    def __call__(
        self, op: Callable[..., Any], noop_flag_buffer: Tensor, tensor_lists: _Lists, *args: Any
    ) -> Any:
        parts = [list(map(local, tensors)) for tensors in tensor_lists]
        return op(self.chunk_size, noop_flag_buffer, parts, *args)


multi_tensor_applier = MultiTensorApply(65536)


def _check(flag: Tensor, tensor_lists: _Lists, count: int) -> None:
    if not isinstance(flag, Tensor) or (flag.numel(), flag.dtype) != (1, torch.int32):
        raise ValueError(f"the flag must be an int32 tensor of one element; got {flag!r}")
    lengths = [len(tensors) for tensors in tensor_lists]
    if len(lengths) != count or len(set(lengths)) != 1:
        raise ValueError(
            f"expected {count} list(s) of tensors, of one length; got lengths {lengths}"
        )


@torch.no_grad()
def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, per_tensor: bool | None = False
) -> tuple[Tensor, Tensor]:
    """Of one list: the float32 norm `[1]` of it all, and each tensor's if asked, else nothing."""
    _check(noop_flag, tensor_lists, 1)
    (tensors,) = tensor_lists
    kinds = defaultdict(list)  # PyTorch fuses a list only if it has one dtype.
    for i, x in enumerate(tensors):
        kinds[x.dtype if x.numel() else None].append(i)
    norms: dict[int, Tensor] = {}
    for indices in kinds.values():
        found = torch._foreach_norm([tensors[i] for i in indices], 2, dtype=torch.float32)
        norms.update(zip(indices, found, strict=True))
    none = noop_flag.new_zeros(0, dtype=torch.float32)
    each = torch.stack([norms[i] for i in range(len(tensors))]) if tensors else none
    total = torch.linalg.vector_norm(each).reshape(1)
    noop_flag.masked_fill_(~total.isfinite().reshape(noop_flag.shape), 1)
    return total, each if per_tensor else none


def multi_tensor_scale(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, scale: float
) -> None:
    """Writes the first list, times `scale`, into the second, which may be the same tensors."""
    _check(noop_flag, tensor_lists, 2)
    if not isinstance(scale, Tensor):
        scale = noop_flag.new_full((1,), scale, dtype=torch.float32)  # type: ignore[assignment]
    multi_tensor_scale_tensor(chunk_size, noop_flag, tensor_lists, scale)  # type: ignore[arg-type]


@torch.no_grad()
def multi_tensor_scale_tensor(
    chunk_size: int, is_infinite: Tensor, tensor_lists: _Lists, scale: Tensor
) -> None:
    """`multi_tensor_scale`, by a tensor of one element."""
    _check(is_infinite, tensor_lists, 2)
    if not isinstance(scale, Tensor) or scale.numel() != 1:
        raise ValueError(f"scale must be a tensor of one element; got {scale!r}")
    pairs = zip(*tensor_lists, strict=True)
    operands = [x for pair in pairs if pair[0].numel() or pair[1].numel() for x in pair]
    if strange := [x for x in operands if type(x) is not Tensor and not is_plain(x)]:
        raise UnsupportedError(f"only plain tensors can be scaled; got {type(strange[0]).__name__}")
    if any(x.layout is not torch.strided for x in operands):
        raise UnsupportedError("sparse tensors cannot be scaled together; use their mul_")
    factor = scale.reshape(1).to(is_infinite.device, torch.float32)
    HOST.run(_RESCALE, factor, is_infinite.view(1), *operands)
    torch.autograd.graph.increment_version(tensor_lists[1])
