"""Groups of rows, each padded to a multiple. Our grouped layers do not need it."""

from typing import Any

import torch
from torch import Tensor

from narrowcast.torch import _context
from narrowcast.torch._autocast import active_key
from narrowcast.torch._grouped import sizes_on_host
from narrowcast.torch._upload import Mirror
from narrowcast.torch.module._groups import check_groups
from narrowcast_core.cast import round_up
from narrowcast_core.checks import check_size


class Padding(torch.nn.Module):
    """By default the multiple is 32 under a recipe with one-byte scales, and otherwise 16."""

    def __init__(self, num_gemms: int, align_size: int | None = None) -> None:
        super().__init__()
        self.num_gemms = check_groups("num_gemms", num_gemms)
        self.align_size = None if align_size is None else check_size("align_size", align_size)

    def extra_repr(self) -> str:
        return f"num_gemms={self.num_gemms}, align_size={self.align_size}"

    def _sizes(self, m_splits: Any, rows: int, spare: bool) -> tuple[list[int], list[int]]:
        """As given, and padded."""
        sizes, key = sizes_on_host(m_splits, self.num_gemms, rows, spare), active_key()
        small = key and (fprop := _context.SETTINGS[key].plan.fprop) and fprop.lhs.byte_scales
        return sizes, [round_up(size, self.align_size or (32 if small else 16)) for size in sizes]


def places(sizes: list[int], padded: list[int], device: torch.device) -> Tensor:
    """Where each row lies among the padded ones."""
    counts, room = Mirror(torch.int64, device).holding(sizes + padded).chunk(2)
    added = room - counts
    before = (added.cumsum(0) - added).repeat_interleave(counts, output_size=sum(sizes))
    return torch.arange(sum(sizes), device=device) + before
