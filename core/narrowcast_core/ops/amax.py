"""The first stage of quantizing: the maxima that span a whole axis."""

import math
from dataclasses import dataclass

from narrowcast_core.cast import Cast, block_grid
from narrowcast_core.host import Array, Arrays, Host, Spec, Specs
from narrowcast_core.numerics import blocks, hadamard
from narrowcast_core.ops.op import Axes, Op, Shard, block_labels
from narrowcast_core.ops.prologue import PLAIN, Prologue

COPIES = "rc", "cr"
"""The axes of the two copies of a matrix: as it is, and transposed."""


def prepare(host: Host, cast: Cast, x: Array) -> Array:
    """The fp32 values that `cast` rounds: `x`, padded and rotated."""
    x = host.pad(x, x.shape[0], cast.width(x.shape[1]))
    return hadamard.rotate(host, x, cast.hadamard) if cast.hadamard else x


def spanning_amax(host: Host, cast: Cast, size: Array) -> Array:
    if cast.amax_block is None:
        return None
    return blocks.amax(host, size, cast.amax_block, keep_nan=carries_nan(cast))


def carries_nan(cast: Cast) -> bool:
    """Whether the amax stage feeds scales that must show a NaN, because the codes cannot."""
    return cast.packed and cast.amax_block == cast.block


def shard_multiples(rows: Cast | None, cols: Cast | None) -> dict[str, int]:
    """Shards must cut no block, and leave no padding in the middle of the whole."""
    multiples = {"r": 1, "c": 1}
    for cast, outer, inner in (rows, "r", "c"), (cols, "c", "r"):
        if cast:
            multiples[outer] = math.lcm(multiples[outer], cast.block[0] or 1)
            multiples[inner] = math.lcm(multiples[inner], cast.block[1] or 1, cast.width(1))
    return multiples


def stored_multiples(cast: Cast) -> dict[str, int]:
    """The same for a matrix that is already codes, whose columns count bytes."""
    multiples = shard_multiples(cast, None)
    return multiples | {"c": multiples["c"] * cast.element.bits // 8}


@dataclass(frozen=True, eq=False)
class Amax(Op):
    """A prologue's operands -> each copy's maxima, or None if its blocks fit a tile."""

    rows: Cast | None
    cols: Cast | None
    prologue: Prologue = PLAIN

    @property
    def blocks(self) -> tuple[tuple[int, int] | None, ...]:
        return tuple(cast.amax_block if cast else None for cast in (self.rows, self.cols))

    def infer(self, specs: Specs) -> Specs:
        m, n = self.prologue.infer(specs).shape
        return tuple(
            Spec(block_grid(cast.amax_block, outer, cast.width(inner)), "float32")
            if cast and cast.amax_block
            else None
            for cast, outer, inner in ((self.rows, m, n), (self.cols, n, m))
        )

    def reference(self, host: Host, arrays: Arrays) -> Arrays:
        x = host.astype(host.settle(self.prologue.evaluate(host, arrays)), "float32")
        return tuple(
            spanning_amax(host, cast, host.xp.abs(prepare(host, cast, copy))) if cast else None
            for cast, copy in ((self.rows, x), (self.cols, x.T))
        )

    def axes(self, specs: Specs) -> Axes:
        copies = zip(self.blocks, COPIES, strict=True)
        outputs = tuple(block_labels(block, letters) if block else "" for block, letters in copies)
        multiples = shard_multiples(self.rows, self.cols)
        return Axes(self.prologue.labels(specs), outputs, multiples).within_first()

    def spanned(self) -> list[str]:
        """For each copy, the axes that one of its maxima spans."""
        return [
            "".join(
                letter for letter, side in zip(letters, block or (1, 1), strict=True) if not side
            )
            for block, letters in zip(self.blocks, COPIES, strict=True)
        ]

    def run_shard(self, host: Host, shard: Shard, arrays: Arrays) -> Arrays:
        found = zip(host.run(self, *arrays), self.spanned(), strict=True)
        return tuple(None if amax is None else shard.max(amax, axes) for amax, axes in found)
