"""What the shards of a matrix share, and so must tell each other to get the codes of the whole."""

import math
from collections.abc import Sequence
from dataclasses import replace

from narrowcast_core.cast import Cast
from narrowcast_core.layout import Layout
from narrowcast_core.place import Place, copies, multiples


def block_of(cast: Cast, turned: bool) -> tuple[int, int]:
    """In the matrix's axes."""
    return (cast.transposed() if turned else cast).block


def grain_of(layout: Layout) -> int:
    """Rows that a maximum cannot stand for: they share a byte, or a Hadamard transform."""
    grains = [1]
    for cast, turned in copies(layout):
        if cast.hadamard:
            grains.append(math.lcm(block_of(cast, turned)[0] or 1, 16 if turned else 1))
        elif cast.packed and turned:
            grains.append(2)
    return math.lcm(*grains)


def spans_shards(cast: Cast, turned: bool, place: Place) -> bool:
    """Whether a maximum of the amax stage lies on several shards."""
    if cast.delayed or cast.amax_block == (0, 0):
        return any(place.cuts)
    if cast.amax_block is None:
        return False
    high = block_of(cast, turned)[0]
    return bool((place.cut(high) or place.cuts[1]) if high else place.cuts[0])


def cut_blocks(cast: Cast, turned: bool, place: Place) -> tuple[int, ...]:
    """The rows of blocks that lie on several shards, where a maximum can stand for the rest."""
    high, wide = block_of(cast, turned)
    return place.cut(high) if high and wide and not cast.hadamard else ()


def is_apart(layout: Layout, place: Place) -> bool:
    """Whether every shard can be quantized as a matrix of its own."""
    shared = any(spans_shards(cast, turned, place) for cast, turned in copies(layout))
    return not shared and not place.cut(multiples(layout)[0])


def overlaps(place: Place, runs: Sequence[int], unit: int) -> list[tuple[int, int, int]]:
    """For those of `runs` that the shard's ends lie in: the position, and the rows in common."""
    top, bottom = place.spans[0]
    ends = {top // unit, (bottom - 1) // unit}.intersection(runs) if all(place.size) else ()
    return [(runs.index(i), max(top, i * unit), min(bottom, (i + 1) * unit)) for i in ends]


def fitted(layout: Layout) -> Layout:
    """With each delayed scale taken from the values themselves."""
    first, second = (cast and cast.standalone(key=True) for cast in (layout.first, layout.second))
    return replace(layout, first=first or layout.first, second=second)
