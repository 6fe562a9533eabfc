"""What may be stored under `_extra_state`.

Version 1 is the live state as it is, so that loaders can fill it in place. Its first number is a
multiplier, and so positive. Each later version begins with minus its own number.
"""

from typing import Any

import torch
from torch import Tensor

from narrowcast.torch._saving import te_scales
from narrowcast.torch._saving.weights import describe
from narrowcast_core.numerics.delayed import AMAX, DEFAULT_LENGTH, MULTIPLIER, TENSORS
from narrowcast_core.stored_format import CheckpointError, check_version

KEY = "_extra_state"
_NARROWEST = AMAX + DEFAULT_LENGTH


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


def read(name: str, state: Any, rows: int) -> Tensor | None:
    """The state to load, from ours or from Transformer Engine's. None starts the scales afresh."""
    if isinstance(state, Tensor) and not state.numel():
        return None
    try:
        if not isinstance(state, Tensor) or state.dtype is torch.uint8:
            return te_scales.read(name, state, rows // TENSORS)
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
