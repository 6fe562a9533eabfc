"""For scripts that pad each expert's rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from narrowcast.torch._checks import check_tensors
from narrowcast.torch._layer_host import as_rows
from narrowcast.torch.module._padding import Padding, places
from narrowcast.torch.tensor._tensor import plain

__all__ = ["Fp8Padding"]


class Fp8Padding(Padding):
    """Adds zero rows to each group, up to a multiple of `align_size`. Returns the new sizes too."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, inp: Tensor, m_splits: Sequence[int] | Tensor) -> tuple[Tensor, list[int]]:
        """The padded rows and sizes. `m_splits` has each group's count of rows."""
        check_tensors(inp=inp)
        x = as_rows(plain(inp))
        sizes, padded = self._sizes(m_splits, len(x), spare=False)
        if padded == sizes:
            return inp, padded
        out = x.new_zeros(sum(padded), x.shape[1])
        return out.index_copy_(0, places(sizes, padded, x.device), x), padded
