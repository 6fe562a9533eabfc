"""What a case is, what it needs from a framework, and how its results are compared."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from narrowcast_core.host import Array, Arrays, Host
from narrowcast_core.plan import Recipe


class Framework(Protocol):
    HOST: Host
    UPDATES_IN_PLACE: bool

    def array(self, values: Any, dtype: str) -> Array:
        """On the CPU."""

    def move(self, x: Array) -> Array:
        """A copy on the device under test."""

    def numpy(self, x: Array) -> Any:
        """Floating point as float32; the rest as it is."""

    def train(self, recipe: Recipe, x: Array, w: Array, bias: Array, g: Array) -> Arrays:
        """The output and the three gradients, in the second of two steps of the public layer."""


class Case(NamedTuple):
    name: str
    run: Callable[[], str | None]
    """Says what differs, if anything does."""
    portable: bool = False
    """Whether to run it on the portable path too. Only products differ there."""


def difference(got: Any, want: Any, tolerance: float = 0) -> str | None:
    if got.shape != want.shape:
        return f"shape {got.shape}, not {want.shape}"
    nan = np.isnan(want)
    if wrong := int((np.isnan(got) != nan).sum()):
        return f"{wrong} of {want.size} values disagree on being NaN"
    got, want = got[~nan], want[~nan]
    if not tolerance:
        wrong = int(((got != want) | (np.signbit(got) != np.signbit(want))).sum())
        return f"{wrong} of {want.size} values differ" if wrong else None
    infinite = np.isinf(want) & (got == want)
    got, want = got[~infinite], want[~infinite]
    error = np.linalg.norm(got.astype(float) - want) / (np.linalg.norm(want.astype(float)) or 1)
    return None if error <= tolerance else f"relative error {error:.2g}, over {tolerance:g}"
