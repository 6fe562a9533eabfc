"""Which quantized copies of a matrix are held."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from narrowcast_core.cast import Cast
from narrowcast_core.host import Specs
from narrowcast_core.plan import Plan

ABSENT = None, None, None
"""The codes, scales and tensor scale of a copy that is not there."""


@dataclass(frozen=True)
class Layout:
    """`first` is a copy of the matrix or, if `transposed`, of its transpose. `second` is the other.

    Each Cast sees its own copy, so a block of (1, 32) runs along the stored rows in both. The
    first copy is the one that says what the values are.
    """

    first: Cast
    second: Cast | None = None
    transposed: bool = False

    @staticmethod
    def of(first: Cast, second: Cast | None) -> Layout:
        """Without a second copy that would be only the transpose of the first."""
        return Layout(first, None if first == second and first.mirrors else second)

    @staticmethod
    def of_cast(cast: Cast) -> Layout:
        """Blocks that run down the columns are stored transposed, as products read them."""
        high, wide = (side or math.inf for side in cast.block)
        return Layout(cast.transposed(), None, True) if high > wide else Layout(cast)

    @staticmethod
    def of_input(plan: Plan, training: bool) -> Layout:
        return Layout.of(plan._forward.lhs, plan.wgrad.rhs if plan.wgrad and training else None)

    @staticmethod
    def of_weight(plan: Plan, training: bool) -> Layout:
        """Of a weight `[out, in]`."""
        return Layout.of(plan._forward.rhs, plan.dgrad.rhs if plan.dgrad and training else None)

    def flipped(self) -> Layout:
        """The same arrays, as those of the transposed matrix."""
        return replace(self, transposed=not self.transposed)

    def adapted(self, fnuz: bool) -> Layout:
        second = self.second and self.second.adapted(fnuz)
        return replace(self, first=self.first.adapted(fnuz), second=second)

    def casts(self) -> Iterator[Cast]:
        return filter(None, (self.first, self.second))

    def stored(self, rows: int, cols: int) -> Specs:
        """The codes, scales and tensor scale of each copy of a `[rows, cols]` matrix."""
        if self.transposed:
            rows, cols = cols, rows
        second = self.second.stored(cols, rows) if self.second else ABSENT
        return *self.first.stored(rows, cols), *second
