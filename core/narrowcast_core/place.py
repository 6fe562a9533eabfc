"""Where a shard lies in a matrix, and which entries of the matrix's stored arrays are its own.

A shard may begin and end on any row. Its arrays are those of its *cover*: its rows, widened to the
nearest edges of blocks. So they are a plain slice of the whole matrix's arrays.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from narrowcast_core.cast import Cast, cdiv, round_up
from narrowcast_core.collectives import Group
from narrowcast_core.layout import Layout
from narrowcast_core.ops.amax import shard_multiples

Span: TypeAlias = tuple[int, int]
"""A start and a stop."""


class Axis(NamedTuple):
    """Of a stored array: the matrix's axis that it runs along, and the values that an entry stands
    for. 0 means all of them."""

    along: int
    unit: int


def copies(layout: Layout) -> Iterator[tuple[Cast, bool]]:
    """Each copy's Cast, and whether the copy is of the transpose."""
    return zip(layout.casts(), (layout.transposed, not layout.transposed), strict=False)


def copy_axes(cast: Cast, turned: bool) -> tuple[tuple[Axis, ...], ...]:
    """Of the codes, the scales and the tensor scale."""
    outer, inner = int(turned), int(not turned)
    scales = Axis(outer, cast.block[0]), Axis(inner, cast.block[1])
    return (
        (Axis(outer, 1), Axis(inner, 2 if cast.packed else 1)),
        scales[::-1] if cast.scales_transposed else scales,
        (Axis(0, 0),),
    )


def stored_axes(layout: Layout) -> tuple[tuple[Axis, ...], ...]:
    """Of all six arrays."""
    found = [axes for copy in copies(layout) for axes in copy_axes(*copy)]
    return *found, *[()] * (6 - len(found))


@functools.lru_cache(maxsize=256)
def multiples(layout: Layout) -> tuple[int, int]:
    """The rows and columns at whose multiples a cut leaves each side arrays of its own."""
    casts = layout.first, layout.second
    found = shard_multiples(*(casts[::-1] if layout.transposed else casts))
    return found["r"], found["c"]


def chunks(span: Span, count: int) -> list[Span]:
    """As PyTorch divides an axis: the last parts may be short, or empty."""
    start, stop = span
    edges = [min(start + i * cdiv(stop - start, count), stop) for i in range(count + 1)]
    return list(itertools.pairwise(edges))


@functools.lru_cache(maxsize=1024)
def _cut(stops: tuple[int, ...], size: int, unit: int) -> tuple[int, ...]:
    return tuple(sorted({at // unit for at in stops if at % unit and at < size}))


class Place(NamedTuple):
    shape: tuple[int, int]
    """Of the whole matrix."""
    spans: tuple[Span, Span]
    """The shard's rows and columns."""
    cuts: tuple[tuple[int, ...], tuple[int, ...]] = (), ()
    """For each axis, where any shard stops; nothing if the axis is not sharded."""
    groups: tuple[Group, ...] = ()
    """Together they reach one holder of each shard."""

    @staticmethod
    def whole(rows: int, cols: int) -> Place:
        return Place((rows, cols), ((0, rows), (0, cols)))

    @property
    def size(self) -> tuple[int, int]:
        (top, bottom), (left, right) = self.spans
        return bottom - top, right - left

    def cut(self, unit: int) -> tuple[int, ...]:
        """The runs of `unit` rows that several shards share, by number."""
        return _cut(self.cuts[0], self.shape[0], unit)

    def widened(self, unit: int) -> Place:
        """With its rows from and to a multiple. An empty shard stays so."""
        (top, bottom), cols = self.spans
        if top == bottom:
            return self
        rows = top - top % unit, min(round_up(bottom, unit), self.shape[0])
        return self._replace(spans=(rows, cols))

    def cover(self, layout: Layout) -> Place:
        return self.widened(multiples(layout)[0])

    def origin(self, axis: Axis) -> int:
        """For a cover: where its array begins in the whole's."""
        return self.spans[axis.along][0] // axis.unit if axis.unit else 0

    def owned(self, axis: Axis, length: int) -> Span:
        """Of the whole's `length` entries, those that begin in this shard. The last has padding."""
        start, stop = self.spans[axis.along]
        if start == stop:
            return 0, 0
        if not axis.unit:
            return 0, int(start == 0)
        end = length if stop == self.shape[axis.along] else cdiv(stop, axis.unit)
        return cdiv(start, axis.unit), end

    def obstacle(self, layout: Layout) -> str | None:
        step = multiples(layout)[1]
        if cut := [at for at in self.cuts[1] if at % step and at < self.shape[1]]:
            return f"its {self.shape[1]} columns are cut at {cut[0]}, not at a multiple of {step}"
        return None
