"""The norms, as operations."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from narrowcast.torch import _functional
from narrowcast.torch.attention._qk_norm import l2_normalize
from narrowcast.torch.module._norm import NormModule
from narrowcast.torch.ops._builtin import Builtin
from narrowcast.torch.tensor._tensor import plain
from narrowcast_core.numerics.norms import Norm


class NormOperation(Builtin, NormModule):  # type: ignore[misc]
    def __init__(
        self,
        normalized_shape: int | Iterable[int],
        *,
        eps: float = 1e-5,
        zero_centered_gamma: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        sequence_parallel: bool | None = None,
        sm_margin: int | Mapping[str, int] = 0,
    ) -> None:
        options: Any = {"device": device, "dtype": dtype, "sequence_parallel": sequence_parallel}
        super().__init__(normalized_shape, eps, zero_centered_gamma=zero_centered_gamma, **options)

    def _norm(self) -> _functional.Norm:
        gain, shift = self.weight, self.bias
        return _functional.Norm(self._KIND, gain, shift, self.eps, self.zero_centered_gamma)

    def _forward(self, x: Tensor, *extras: Any) -> Tensor:
        return NormModule.forward(self, x)


class LayerNorm(NormOperation):
    """As `narrowcast.torch.LayerNorm`. `sm_margin` is a hint."""

    _KIND = "layernorm"


class RMSNorm(NormOperation):
    """As `narrowcast.torch.RMSNorm`. `sm_margin` is a hint."""

    _KIND = "rmsnorm"


class L2Normalization(Builtin):
    """`x / sqrt(sum(x ** 2) + eps)`, over the last axis. The two sizes are hints."""

    def __init__(
        self,
        *,
        eps: float = 1e-6,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
    ) -> None:
        super().__init__()
        self.eps = Norm.of("rmsnorm", eps).epsilon

    def _forward(self, x: Tensor, *extras: Any) -> Tensor:
        _functional.check_input(x, None, None)
        return l2_normalize(plain(x), self.eps)
