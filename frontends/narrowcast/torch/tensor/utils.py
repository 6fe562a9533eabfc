"""What trainers that keep their own master weights call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from narrowcast.torch.tensor._tensor import QuantizedTensor
from narrowcast_core.checks import UnsupportedError, check_defaults

__all__ = ["cast_master_weights_to_fp8", "quantize_master_weights", "replace_raw_data"]


def quantize_master_weights(
    model_weights: Sequence[QuantizedTensor],
    master_weights: Sequence[Tensor],
    start_offsets: Sequence[int],
    group: Any = None,
) -> None:
    """Rewrites each weight from its master, which must be whole: the group is of one, or None."""
    if group is not None and torch.distributed.get_world_size(group) > 1:
        check_defaults("quantize_master_weights", group=(group, None))
    triples = list(zip(model_weights, master_weights, start_offsets, strict=True))
    for weight, master, start in triples:
        _check_quantized(weight)
        if master is None or start or master.numel() != weight.numel():
            raise UnsupportedError(
                f"a master weight must hold all {weight.numel()} values, from offset 0; "
                f"got {master is not None and master.numel():d} from offset {start}"
            )
    for weight, master, _ in triples:
        weight.quantize_(master.reshape(weight.shape))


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
