"""Casts whose arrays lie as Blackwell's products read them.

A layer uses them for the copies that it makes and consumes itself. Whatever is stored, sent or
shown to users has the plain layout.
"""

from dataclasses import fields
from typing import TypeVar

from narrowcast_core.cast import Cast, block_grid, round_up
from narrowcast_core.host import Array, Host, Spec, Specs

TILE_ROWS, TILE_COLS = 128, 4
"""Of a tile of scales: cuBLAS's manual, "1D Block Scaling Factors Layout"."""

_C = TypeVar("_C", bound=Cast)


class Swizzled(Cast):
    """Its one-byte scales are padded with zeros to whole tiles, and each tile is contiguous."""

    swizzled = True

    def stored(self, rows: int, cols: int) -> Specs:
        codes, scale, tensor_scale = super().stored(rows, cols)
        assert scale
        return codes, Spec(swizzled_shape(*scale.shape), scale.dtype), tensor_scale


class Turned(Cast):
    """A matrix with one scale, given as the codes of its transpose. Neither has any padding."""

    turned = True

    def stored(self, rows: int, cols: int) -> Specs:
        return super().stored(cols, rows)

    def extent(self, codes: Spec) -> tuple[int, int]:
        return codes.shape[1], codes.shape[0]


def arranged(kind: type[_C], cast: Cast) -> _C:
    return kind(**{field.name: getattr(cast, field.name) for field in fields(cast)})


def swizzled_shape(rows: int, blocks: int) -> tuple[int, int]:
    return round_up(rows, TILE_ROWS), round_up(blocks, TILE_COLS)


def swizzle(host: Host, scale: Array) -> Array:
    """Within a tile, row `32 i + j` and column `c` go to byte `16 j + 4 i + c`."""
    rows, cols = swizzled_shape(*scale.shape)
    tiles = host.pad(scale, rows, cols).reshape(rows // TILE_ROWS, 4, 32, cols // TILE_COLS, 4)
    return tiles.swapaxes(1, 3).reshape(rows, cols)


def plain_scales(cast: Cast, scale: Array, rows: int, width: int) -> Array:
    """Those of a `[rows, width]` matrix, as any other Cast stores them."""
    down, across = block_grid(cast.block, rows, width)
    return unswizzle(scale)[:down, :across] if cast.swizzled else scale


def unswizzle(scale: Array) -> Array:
    """Still padded."""
    rows, cols = scale.shape
    tiles = scale.reshape(rows // TILE_ROWS, cols // TILE_COLS, 32, 4, 4)
    return tiles.swapaxes(1, 3).reshape(rows, cols)
