"""A module's delayed-scaling state: where it lives, and how it is moved, saved and loaded."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from narrowcast.torch._delayed import fresh_state
from narrowcast_core.numerics.delayed import MULTIPLIER, PAST, TENSORS


def _fitted(state: Tensor, width: int, device: torch.device) -> Tensor:
    """Something may have moved or cast the buffer without going through `Module.to`."""
    state = _fresh_like(state, device) if state.is_meta else state.to(device, torch.float32)
    room = state.new_zeros(len(state), max(width - state.shape[1], 0))
    return torch.cat([state[:, :PAST], room, state[:, PAST:]], 1)  # The newest amaxes stay last.


def _fresh_like(state: Tensor, device: torch.device) -> Tensor:
    return fresh_state(device, len(state) // TENSORS)


class Scaled(torch.nn.Module):
    """A mixin. The state is one fp32 tensor, with three rows for each of the module's products.

    It is saved under `_extra_state`, the key that Transformer Engine's users already filter on, and
    a state dict may lack it.
    """

    _scaling: Tensor

    def _add_state(self, device: torch.device, products: int = 1) -> None:
        self.register_buffer("_scaling", fresh_state(device, products), persistent=False)

    def _reset_state(self, device: torch.device) -> None:
        self._scaling = _fresh_like(self._scaling, device)

    def _state(self, width: int, device: torch.device) -> Tensor:
        """The state, made to hold `width` columns on `device` if it does not yet."""
        state = self._scaling
        if state.device != device or state.dtype is not torch.float32 or state.shape[1] < width:
            if torch.compiler.is_compiling():
                self._scaling = _fitted(state, width, device)
            else:
                with torch.inference_mode(False):
                    self._scaling = _fitted(state, width, device)
            return self._scaling
        return state

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The state follows the module's device, but not its dtype, and is never left empty."""
        state = self._scaling
        self._scaling = state.new_empty(0)
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            device = self._scaling.device
            self._scaling = _fresh_like(state, device) if state.is_meta else state.to(device)
        return self

    def get_extra_state(self) -> Tensor:
        return self._scaling

    def set_extra_state(self, state: Any) -> None:
        _check_state(state, len(self._scaling))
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
            _check_state(state_dict[key], len(self._scaling))  # Before any weight is overwritten.
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, *rest)
        # Scales belong to the weights that they were fitted to, and `assign=True` may move those.
        names = (name for name, _ in self.named_parameters() if "weight" in name)
        loaded = any(prefix + name in state_dict for name in names)
        if self._scaling.is_meta or (loaded and key not in state_dict):
            self._reset_state(next(self.parameters()).device)
        if key in missing:
            missing.remove(key)


def _state_fault(state: Any, rows: int) -> str | None:
    if not isinstance(state, Tensor):
        return type(state).__name__
    if state.numel() == 0:
        return None
    found = f"{state.dtype} {tuple(state.shape)}"
    if (
        not state.is_floating_point()
        or state.dim() != 2
        or len(state) != rows
        or state.shape[1] <= PAST
    ):
        return found
    if state.is_meta or (state.isfinite().all() and (state[:, MULTIPLIER] > 0).all()):
        return None
    return f"{found} whose scales are not positive and finite"


def _check_state(state: Any, rows: int) -> None:
    if fault := _state_fault(state, rows):
        raise ValueError(
            f"_extra_state must be narrowcast's float32 [{rows}, n] scaling state; got {fault}. "
            "Remove that key from the state dict to start the delayed scales afresh"
        )
