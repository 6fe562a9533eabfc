"""What every layer shares: its delayed-scaling state, and its cache of quantized weights."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from narrowcast.torch._delayed import fresh_state
from narrowcast_core.host import Arrays
from narrowcast_core.numerics.delayed import PAST

__all__ = ["TransformerEngineBaseModule"]


def _widened(state: Tensor, width: int) -> Tensor:
    """The newest amaxes are last, so the room goes before them."""
    room = state.new_zeros(state.shape[0], width - state.shape[1])
    return torch.cat([state[:, :PAST], room, state[:, PAST:]], 1)


class TransformerEngineBaseModule(torch.nn.Module):
    """The base of narrowcast's layers, under the name that scripts test for with `isinstance`.

    The state is one fp32 tensor, there from construction. It is saved under `_extra_state`, the key
    that Transformer Engine's users already filter on, and a state dict may lack it.
    """

    _scaling: Tensor

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.register_buffer("_scaling", fresh_state(device), persistent=False)
        self._cached: tuple[str, Arrays] | None = None

    def _reset_state(self, device: torch.device) -> None:
        self._scaling, self._cached = fresh_state(device), None

    def _state(self, width: int, device: torch.device) -> Tensor:
        """The state, made to hold `width` columns on `device` if it does not yet."""
        state = self._scaling
        if state.device != device or state.dtype is not torch.float32:
            # Something moved or cast the buffer without going through `Module.to`.
            state = self._scaling = (
                fresh_state(device) if state.is_meta else state.to(device, torch.float32)
            )
        if state.shape[1] < width:
            state = self._scaling = _widened(state, width)
        return state

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The state follows the module's device, but not its dtype, and is never left empty."""
        state = self._scaling
        self._scaling, self._cached = state.new_empty(0), None
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            device = self._scaling.device
            self._scaling = fresh_state(device) if state.is_meta else state.to(device)
        return self

    def get_extra_state(self) -> Tensor:
        return self._scaling

    def set_extra_state(self, state: Any) -> None:
        _check_state(state)
        device = state.device if self._scaling.is_meta else self._scaling.device
        if state.numel() == 0:
            self._reset_state(device)
        elif state.shape == self._scaling.shape and not self._scaling.is_meta:
            self._scaling.copy_(state)
        else:
            self._scaling = state.to(device, torch.float32, copy=True)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list[str],
        *rest: Any,
    ) -> None:
        key = f"{prefix}_extra_state"
        if key in state_dict:
            _check_state(state_dict[key])  # Before any weight is overwritten.
        self._cached = None
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, *rest)
        if self._scaling.is_meta:  # `assign=True` may have just given the weights a device.
            self._reset_state(next(self.parameters()).device)
        if key in missing:
            missing.remove(key)


def _check_state(state: Any) -> None:
    if isinstance(state, Tensor) and (
        state.numel() == 0
        or (
            state.is_floating_point()
            and state.dim() == 2
            and len(state) == 3
            and state.shape[1] > PAST
        )
    ):
        return
    found = (
        f"{state.dtype} {tuple(state.shape)}" if isinstance(state, Tensor) else type(state).__name__
    )
    raise ValueError(
        f"_extra_state must be narrowcast's float32 [3, n] scaling state; got {found}. "
        "Remove that key from the state dict to start the delayed scales afresh"
    )
