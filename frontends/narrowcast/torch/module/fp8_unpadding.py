"""For scripts that pad each expert's rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from narrowcast.torch._checks import check_tensors
from narrowcast.torch._layer_host import as_rows
from narrowcast.torch.module._padding import Padding, places

__all__ = ["Fp8Unpadding"]


class Fp8Unpadding(Padding):
    """Takes away what `Fp8Padding` added, given the sizes from before it did."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, inp: Tensor, m_splits: Sequence[int] | Tensor) -> Tensor:
        """The rows without their padding. `m_splits` has each group's count of those."""
        check_tensors(inp=inp)
        x = as_rows(inp)
        sizes, padded = self._sizes(m_splits, len(x), spare=True)
        if sum(padded) != len(x):
            raise ValueError(
                f"m_splits={sizes} pad to {sum(padded)} rows, and the input has {len(x)}; "
                "give Fp8Padding and Fp8Unpadding the same align_size and sizes"
            )
        return inp if padded == sizes else x.index_select(0, places(sizes, padded, x.device))
