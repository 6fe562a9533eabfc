"""Delayed scaling: a tensor's multiplier comes from the amaxes of earlier steps.

A layer's state is one fp32 matrix with a row for each of its input, weight and output gradient:

    [multiplier, the format maximum it was fitted to (0: none yet), this step's amax, past amaxes]

The newest past amax is last. A history shorter than the row uses its end and zeroes the rest, so
one state serves every length that it can hold. An MLP has three more rows, for its second product.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from narrowcast_core.checks import check_choice, check_flag, check_integer
from narrowcast_core.formats import FP32_MAX
from narrowcast_core.host import Array, Host

TENSORS = 3
INPUT, WEIGHT, GRAD = range(TENSORS)
MULTIPLIER, FITTED, AMAX, PAST = range(4)
DEFAULT_LENGTH = 1024
MAX_LENGTH = 1 << 20


@dataclass(frozen=True)
class History:
    """How delayed scales follow the amaxes seen.

    Args:
        length: how many steps are remembered, this one included.
        margin: leaves a factor of `2**margin` of headroom.
        amax: "max", "most_recent", or a function of the history, whose entry 0 is this step's.
        multiplier: a function `(amax, multiplier, format maximum)` that replaces the usual rule.
        reduce: in PyTorch, maxes each step's amaxes over the ranks. In JAX they are always global.
    """

    length: int = DEFAULT_LENGTH
    margin: float = 0
    amax: str | Callable[[Array], Array] = "max"
    multiplier: Callable[[Array, Array, float], Array] | None = None
    reduce: bool = True

    def __post_init__(self) -> None:
        length = check_integer("amax_history_len", self.length, 1, MAX_LENGTH)
        object.__setattr__(self, "length", length)
        check_flag("reduce_amax", self.reduce)
        if not isinstance(self.margin, int | float) or not abs(self.margin) <= 100:
            raise ValueError(f"margin must be a number from -100 to 100; got {self.margin!r}")
        if not callable(self.amax):
            check_choice("amax_compute_algo, unless a function,", self.amax, ("max", "most_recent"))


def current_multiplier(host: Host, rows: Array, top: float) -> Array:
    """The multipliers `[n, 1]` of rows of state, refitted if they were made for another format."""
    s, fitted = rows[:, MULTIPLIER, None], rows[:, FITTED, None]
    refitted = host.xp.clip(s * host.divide(top, fitted), None, FP32_MAX)
    return host.xp.where(fitted > 0, refitted, s)


def advance(host: Host, rule: History, top: float, s: Array, h: Array) -> tuple[Array, Array]:
    """One update of multipliers `[n, 1]` and histories `[n, capacity]`, this step's amax first."""
    xp, now = host.xp, h[:, :1]
    unused = h.shape[1] - rule.length
    window = xp.concatenate([now, h[:, 1 + unused :]], 1)
    if callable(rule.amax):
        amax = xp.stack([rule.amax(row).reshape(1) for row in window])
    else:
        amax = xp.amax(window, 1)[:, None] if rule.amax == "max" else now
    if rule.multiplier:
        pairs = zip(amax, s, strict=True)
        new = xp.stack([rule.multiplier(a, old, top).reshape(1) for a, old in pairs])
    else:
        new = xp.clip(host.divide(top * 2.0**-rule.margin, amax), None, FP32_MAX)
        new = xp.where((amax > 0) & (amax < math.inf), new, s)
    shifted = [xp.zeros_like(h[:, : 1 + unused]), window[:, 2:], now[:, : rule.length - 1]]
    return xp.where(now > 0, new, s), xp.where(now > 0, xp.concatenate(shifted, 1), h)
