"""What every layer shares: its delayed-scaling state, and its cache of quantized weights."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from narrowcast.torch import _context
from narrowcast.torch._delayed import Region, fresh_state
from narrowcast.torch._host import default_device
from narrowcast_core.host import Arrays
from narrowcast_core.numerics.delayed import MULTIPLIER, PAST

__all__ = ["TransformerEngineBaseModule"]


def _fitted(state: Tensor, width: int, device: torch.device) -> Tensor:
    """Something may have moved or cast the buffer without going through `Module.to`."""
    state = fresh_state(device) if state.is_meta else state.to(device, torch.float32)
    room = state.new_zeros(3, max(width - state.shape[1], 0))  # The newest amaxes stay last.
    return torch.cat([state[:, :PAST], room, state[:, PAST:]], 1)


def _eager_region() -> Region | None:
    return None if torch.compiler.is_compiling() else _context.current().region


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

    def _leave_meta(self) -> None:
        """Gives the default device's memory to what has none, keeping ties and attributes."""
        for tensor in *self.parameters(recurse=False), *self.buffers(recurse=False):
            if tensor.is_meta:
                real = torch.empty_like(tensor, device=default_device())
                if isinstance(tensor, torch.nn.Parameter):
                    real = torch.nn.Parameter(real, tensor.requires_grad)
                real.__dict__.update(tensor.__dict__)
                torch.utils.swap_tensors(tensor, real)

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

    def _cached_weight(self, key: str | None, first: bool | None) -> Arrays | None:
        """The codes to reuse, if any. A replay gets those of its original, and changes nothing."""
        kept = self._cached
        if kept is None and first is None:
            return None
        reusable = kept[1] if kept and kept[0] == key and first is not None and not first else None
        if not _context.replaying:
            if kept and reusable is None:
                self._cached = None  # The weight may have moved since.
        elif first is not None and (region := _eager_region()):
            return region.weights.get(id(self), reusable)
        return reusable

    def _keep_weight(self, key: str, codes: Arrays) -> None:
        if not _context.replaying:
            if self._cached is None:
                self._cached = key, codes
            if region := _eager_region():
                region.weights[id(self)] = codes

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
        # Scales belong to the weights that they were fitted to, and `assign=True` may move those.
        loaded = any(prefix + name in state_dict for name in self._parameters if "weight" in name)
        if self._scaling.is_meta or (loaded and key not in state_dict):
            self._reset_state(next(self.parameters()).device)
        if key in missing:
            missing.remove(key)


def _state_fault(state: Any) -> str | None:
    if not isinstance(state, Tensor):
        return type(state).__name__
    if state.numel() == 0:
        return None
    found = f"{state.dtype} {tuple(state.shape)}"
    if (
        not state.is_floating_point()
        or state.dim() != 2
        or len(state) != 3
        or state.shape[1] <= PAST
    ):
        return found
    if state.is_meta or (state.isfinite().all() and (state[:, MULTIPLIER] > 0).all()):
        return None
    return f"{found} whose scales are not positive and finite"


def _check_state(state: Any) -> None:
    if fault := _state_fault(state):
        raise ValueError(
            f"_extra_state must be narrowcast's float32 [3, n] scaling state; got {fault}. "
            "Remove that key from the state dict to start the delayed scales afresh"
        )
