"""What trainers that keep their own master weights call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from narrowcast.torch._collectives import as_group
from narrowcast.torch._host import HOST
from narrowcast.torch.tensor._tensor import QuantizedTensor
from narrowcast_core.checks import UnsupportedError

__all__ = ["cast_master_weights_to_fp8", "quantize_master_weights", "replace_raw_data"]


def quantize_master_weights(
    model_weights: Sequence[QuantizedTensor],
    master_weights: Sequence[Tensor | None],
    start_offsets: Sequence[int | None],
    group: Any = None,
) -> None:
    """Rewrites each weight, whole, from its master.

    Each rank of `group` holds a run of the flattened master from its offset on, or None, and the
    runs make up the master. Without a group it must be whole.
    """
    triples = list(zip(model_weights, master_weights, start_offsets, strict=True))
    for weight, master, start in triples:
        _check_quantized(weight)
        count, size = 0 if master is None else master.numel(), weight.numel()
        if group is None and (start or count != size):
            raise UnsupportedError(
                f"without a group, a master weight must hold all {size} values, from offset 0; "
                f"got {count} from offset {start}"
            )
        if count and (start is None or not 0 <= start <= size - count):
            raise ValueError(f"{count} values from offset {start} do not fit a weight of {size}")
    for weight, master, start in triples:
        whole: Any = master if group is None else _joined(weight, master, start or 0, group)
        weight.quantize_(whole.reshape(weight.shape))


def _joined(weight: Tensor, master: Tensor | None, start: int, group: Any) -> Tensor:
    """Summed as integers, which keeps every bit. A last entry counts the values."""
    size = weight.numel()
    bits = torch.zeros(size + 1, dtype=torch.int32, device=weight.device)
    if master is not None and (count := master.numel()):
        bits.view(torch.float32)[start : start + count] = master.detach().flatten()
        bits[size:].fill_(count)
    bits = HOST.collectives.wait(HOST.collectives.all_reduce(bits, as_group(group)))
    torch._assert_async(bits[size] == size, "the ranks' master weights must hold each value once")
    return bits[:size].view(torch.float32)


cast_master_weights_to_fp8 = quantize_master_weights


def replace_raw_data(tensor: QuantizedTensor, new_raw_data: Tensor) -> None:
    """Moves the first copy's codes into the caller's buffer. Earlier views keep the old one."""
    _check_quantized(tensor)
    codes, *rest = tensor._arrays()
    due = torch.uint8, codes.numel(), codes.device, True
    new = new_raw_data
    if (new.dtype, new.numel(), new.device, new.is_contiguous()) != due:
        raise ValueError(
            f"new_raw_data must be {codes.numel()} contiguous uint8 on {codes.device}, with each "
            f"row padded to 16 bytes; got {new.numel()} {new.dtype} on {new.device}"
        )
    tensor._hold(tensor._layout, (new.view(codes.dtype).view(codes.shape).copy_(codes), *rest))


def _check_quantized(tensor: Tensor) -> None:
    if not isinstance(tensor, QuantizedTensor):
        raise TypeError(f"expected a QuantizedTensor; got {type(tensor).__name__}")
