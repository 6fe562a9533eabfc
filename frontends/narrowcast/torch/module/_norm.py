"""What LayerNorm and RMSNorm share."""

from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Parameter

from narrowcast.torch import _functional
from narrowcast.torch._exchanges import REPLICATE, exchange
from narrowcast.torch._host import resolve_device
from narrowcast.torch.module._arguments import resolve_dtype
from narrowcast.torch.module._parallel import Marked, Membership
from narrowcast.torch.module.base import Leaf
from narrowcast_core.checks import check_size
from narrowcast_core.numerics.norms import Norm


def _either(name: str, value: Any, other_name: str, other: Any) -> Any:
    if value is not None and other is not None:
        raise TypeError(f"{name} and {other_name} are the same argument; give only one")
    return other if value is None else value


class NormModule(Marked, Leaf):
    _KIND: ClassVar[str]
    bias: Tensor | None
    _across: Membership | None = None
    """The ranks that each norm some of attention's heads, and sum the parameters' gradients."""

    def __init__(
        self,
        normalized_shape: int | Iterable[int] | None = None,
        eps: float = 1e-5,
        *,
        zero_centered_gamma: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        params_dtype: torch.dtype | None = None,
        hidden_size: int | None = None,
        sequence_parallel: bool | None = None,
    ) -> None:
        super().__init__()
        shape = _either("normalized_shape", normalized_shape, "hidden_size", hidden_size)
        sizes = tuple(shape) if isinstance(shape, Iterable) else (shape,)
        self.normalized_shape = tuple(check_size("normalized_shape", n) for n in sizes or [shape])
        self.eps = Norm.of(self._KIND, eps).epsilon
        self.zero_centered_gamma = bool(zero_centered_gamma)
        dtype = resolve_dtype(_either("dtype", dtype, "params_dtype", params_dtype))
        empty = torch.empty(self.normalized_shape, dtype=dtype, device=resolve_device(device))
        self.weight = Parameter(empty)
        shift = Parameter(torch.empty_like(empty)) if self._KIND == "layernorm" else None
        self.register_parameter("bias", shift)
        if sequence_parallel is not None:
            self.sequence_parallel, self._partition = bool(sequence_parallel), {}
            self._mark_parameters()
        if not empty.is_meta:
            self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialises the parameters. Those still on "meta" get the default device."""
        self._leave_meta()
        torch.nn.init.constant_(self.weight, float(not self.zero_centered_gamma))
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        centered = ", zero_centered_gamma=True" * self.zero_centered_gamma
        return f"{self.normalized_shape}, eps={self.eps}{centered}"

    def forward(self, inp: Tensor) -> Tensor:
        """`inp`, normed over its last axes, which must be `normalized_shape`."""
        x, gain, shift, axes = inp, self.weight, self.bias, len(self.normalized_shape)
        if isinstance(inp, Tensor) and inp.shape[-axes:] != gain.shape:
            raise ValueError(
                f"the input's shape must end in normalized_shape={self.normalized_shape}; "
                f"got {tuple(inp.shape)}"
            )
        if (ranks := self._across) is not None:
            gain = exchange(gain, REPLICATE, *ranks.group)
            shift = None if shift is None else exchange(shift, REPLICATE, *ranks.group)
        if axes == 1:
            norm = _functional.Norm(self._KIND, gain, shift, self.eps, self.zero_centered_gamma)
            return _functional.normalize(x, norm)
        flat = gain.flatten(), None if shift is None else shift.flatten()
        norm = _functional.Norm(self._KIND, *flat, self.eps, self.zero_centered_gamma)
        return _functional.normalize(torch.flatten(x, -axes), norm).view(inp.shape)
