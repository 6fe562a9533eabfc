"""What may be stored under `_extra_state`.

Version 1 is the live state as it is, so that loaders can fill it in place. Its first number is a
multiplier, and so positive. Each later version begins with minus its own number.
"""

import copy
from typing import Any

import torch
from torch import Tensor

from narrowcast.torch._callers import DCP, caller
from narrowcast.torch._saving import te_scales
from narrowcast.torch._saving.weights import describe
from narrowcast_core.numerics.delayed import AMAX, DEFAULT_LENGTH, MULTIPLIER, PAST, TENSORS
from narrowcast_core.stored_format import CheckpointError, check_version

KEY = "_extra_state"
_NARROWEST = AMAX + DEFAULT_LENGTH


class Entry(Tensor):
    """The live state in a state dict, where it takes the width of a distributed checkpoint's.

    That loads in place, and the history's length is not known to a model that has never run.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _live: Tensor

    @classmethod
    def of(cls, state: Tensor) -> Tensor:
        made = state.detach().as_subclass(cls)
        made._live = state
        return made

    def _check_use(self) -> None:
        """Raises if whoever asks for the size must not go on."""

    def size(self, *arguments: Any, **options: Any) -> Any:
        self._check_use()
        if call := caller(DCP, "create_default_local_load_plan"):
            shape = tuple(call["md"].size)
            if (
                len(shape) == 2
                and shape[0] == len(self)
                and _NARROWEST <= shape[1] != self.shape[1]
            ):
                kept, new = min(shape[1], self.shape[1]) - PAST, self.new_zeros(shape)
                new[:, :PAST], new[:, -kept:] = self[:, :PAST], self[:, -kept:]
                self.data = self._live.data = new
        return super().size(*arguments, **options)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.detach())

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self.detach(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


def is_key(key: str) -> bool:
    return key.rpartition(".")[2] == KEY


def is_ours(state: Any) -> bool:
    """By its form, as against another library's extra state."""
    if not isinstance(state, Tensor) or not state.is_floating_point() or state.dim() != 2:
        return False
    return len(state) % TENSORS == 0 and state.shape[1] >= _NARROWEST


def _check_ours(name: str, state: Tensor, rows: int) -> None:
    first = 1.0 if state.is_meta else float(state.flatten()[0])
    if first < -1 and first.is_integer():
        check_version(name, -int(first))
    if not is_ours(state) or len(state) != rows:
        raise ValueError("it is truncated, or another kind of layer's")
    if not state.is_meta and not (state.isfinite().all() and (state[:, MULTIPLIER] > 0).all()):
        raise ValueError("its scales are not positive and finite")


def read(name: str, state: Any, rows: int, grouped: bool = False) -> Tensor | None:
    """The state to load, from ours or from Transformer Engine's. None starts the scales afresh."""
    unfilled = type(state).__module__.startswith(DCP)  # As `set_state_dict` marks a missing key.
    if unfilled or (isinstance(state, Tensor) and not state.numel()):
        return None
    try:
        if not isinstance(state, Tensor) or state.dtype is torch.uint8:
            return te_scales.read(name, state, rows // TENSORS, grouped)
        _check_ours(name, state, rows)
    except CheckpointError:
        raise
    except ValueError as fault:
        raise CheckpointError(
            f"{name} must be narrowcast's float32 [{rows}, {_NARROWEST} or more] scaling state, or "
            f"Transformer Engine's; got {describe(state)}, and {fault}. "
            "Remove that key from the state dict to start the delayed scales afresh"
        ) from None
    return state
