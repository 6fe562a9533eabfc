"""Transformer Engine's `_extra_state`, as our delayed-scaling state.

It holds a multiplier `[slots]` and a history `[length, slots]` for each pass. A history is in our
order: this step's amax, then the past ones with the newest last. Forward, each product has slots
for its input, weight and output. Backward it has two, for the gradients of its output and input.
A grouped layer's slots go by product in later releases, and by kind in earlier ones. An op
keeps each pass in a dict of its own, and has no slots for the output or the input's gradient.
"""

import io
import math
import warnings
from typing import Any

import torch
from torch import Tensor

from narrowcast.torch._saving import inert
from narrowcast.torch._saving.weights import as_bytes, describe
from narrowcast_core.formats import E4M3, E4M3FNUZ, E5M2
from narrowcast_core.numerics.delayed import DEFAULT_LENGTH, MAX_LENGTH

_MAX_BYTES, _MAX_OPCODES = 64 * MAX_LENGTH, 100_000
_OF_OP = object()


def _fields(state: Any) -> Any:
    """A uint8 tensor holds a pickle. Before that it was a file of `torch.save`'s, or the dict."""
    if isinstance(state, Tensor | io.BytesIO):
        size = state.numel() if isinstance(state, Tensor) else state.getbuffer().nbytes
        if size > _MAX_BYTES:
            raise ValueError(f"{size} bytes are too many")
        data = as_bytes(state) if isinstance(state, Tensor) else state.getvalue()
        state = inert.read(io.BytesIO(data), _MAX_OPCODES)
    if isinstance(state, dict) and state.keys() <= {"forward", "backward"}:  # An op's.
        parts = [part for part in state.values() if isinstance(part, dict)]
        if len(parts) == len(state):
            return {key: value for part in parts for key, value in part.items()} | {_OF_OP: True}
    if state is None or (isinstance(state, dict) and state.keys() & {"recipe", "scale_fwd"}):
        return state
    raise ValueError("it holds no scales and no recipe")


def _slots(fields: dict[str, Any], side: str, count: int) -> Tensor:
    """A row for each slot: its multiplier, then its history."""
    scale, history = fields.get(f"scale_{side}"), fields.get(f"amax_history_{side}")
    if not (
        isinstance(scale, Tensor)
        and isinstance(history, Tensor)
        and scale.dtype is history.dtype is torch.float32
        and scale.shape == history.shape[1:] == (count,)
        and 0 < len(history) <= MAX_LENGTH
    ):
        raise ValueError(
            f"this layer needs float32 scale_{side} ({count},) and amax_history_{side} "
            f"(n, {count}), not {describe(scale)} and {describe(history)}"
        )
    return torch.cat([scale[None].cpu(), history.cpu()]).T


def _used(slots: Tensor) -> Tensor:
    return (slots[:, 0] != 1) | slots[:, 1:].any(1)


def _grouped_slots(forward: Tensor, backward: Tensor) -> list[Tensor]:
    """No output is quantized, so the slots that were never used show the order."""
    count = len(backward) // 2
    if _used(forward)[2::3].any() or not _used(forward)[2 * count :].any():
        kinds = forward[:count], forward[count : 2 * count], backward[:count]
    else:
        kinds = forward[::3], forward[1::3], backward[::2]
    return [slot for product in zip(*kinds, strict=True) for slot in product]


def _gradient_slots(fields: dict[str, Any], backward: Tensor) -> list[int]:
    """Those of each product's output gradient. An MLP's have moved twice."""
    if len(backward) == 2:
        return [0]
    if "recipe" not in fields:  # Release 1.
        return [2, 0]
    used = _used(backward)
    return [1, 0] if used[1] and not used[2] else [0, 2]  # The first is early release 2.


def _fitted(row: Tensor, margin: Any) -> float:
    """The format maximum that a multiplier was made for, which differs between vendors."""
    headroom = 2.0**margin if isinstance(margin, int | float) and abs(margin) <= 100 else 1.0
    reached = [float(row[0]) * float(amax) * headroom for amax in (row[1:].max(), row[-1])]
    tops = (element.max for element in (E4M3, E4M3FNUZ, E5M2))
    return next((top for x in reached for top in tops if math.isclose(x, top, rel_tol=1e-4)), 0.0)


def _row(slot: Tensor, margin: Any, length: int) -> Tensor:
    slot = slot.nan_to_num(0.0, 0.0, 0.0).clamp_min(0)  # We record no amax that is not finite.
    room = slot.new_zeros(length + 1 - len(slot))
    return torch.cat(
        [slot[:1], slot.new_tensor([_fitted(slot, margin)]), slot[1:2], room, slot[2:]]
    )


def read(name: str, state: Any, products: int, grouped: bool) -> Tensor | None:
    """None where the scales start afresh. Raises ValueError if it is not such a state."""
    fields = _fields(state) or {}
    recipe = fields.get("recipe")
    if "scale_fwd" not in fields:
        if "Delayed" in getattr(recipe, "path", ""):
            _warn(name, "holds none that can be read")
        return None
    spare = int(_OF_OP not in fields)
    forward = _slots(fields, "fwd", (2 + spare) * products)
    backward = _slots(fields, "bwd", (1 + spare) * products)
    if not spare:
        slots = [slot for i, g in enumerate(backward) for slot in (*forward[2 * i : 2 * i + 2], g)]
    elif grouped or products > 2:
        slots = _grouped_slots(forward, backward)
    else:
        slots = [
            slot
            for i, gradient in enumerate(_gradient_slots(fields, backward))
            for slot in (forward[3 * i], forward[3 * i + 1], backward[gradient])
        ]
    if not all(0 < slot[0] < math.inf for slot in slots):
        _warn(name, "holds some that are not positive and finite")
        return None
    settings = getattr(recipe, "state", None)
    margin = settings.get("margin") if isinstance(settings, dict) else 0
    length = max(DEFAULT_LENGTH, *(len(slot) - 1 for slot in slots))
    return torch.stack([_row(slot, margin, length) for slot in slots])


def _warn(name: str, why: str) -> None:
    warnings.warn(f"the delayed scales start afresh: {name} {why}", RuntimeWarning, stacklevel=2)
