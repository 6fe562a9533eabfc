"""PyTorch as attention's Arithmetic."""

import torch
from torch import Tensor

from narrowcast.torch._host import TorchHost


class _Arithmetic(TorchHost):
    def detach(self, x: Tensor) -> Tensor:
        return x.detach()

    def einsum(self, subscripts: str, a: Tensor, b: Tensor, dtype: str) -> Tensor:
        return torch.einsum(subscripts, a.float(), b.float())

    def search(self, ordered: Tensor, values: Tensor) -> Tensor:
        return torch.searchsorted(ordered.contiguous(), values.contiguous(), right=True)

    def gather(self, table: Tensor, index: Tensor) -> Tensor:
        return table.gather(1, index)


ARITHMETIC = _Arithmetic()


def widened(x: Tensor, size: int) -> Tensor:
    """Heads of `size`, dense along it. The zeros that fill them change no logit."""
    if x.shape[-1] < size:
        x = torch.nn.functional.pad(x, (0, size - x.shape[-1]))
    return x if x.stride(-1) == 1 else x.contiguous()
