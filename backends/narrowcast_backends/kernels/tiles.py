"""Addressing the tiles of a row-major matrix. Offsets are int64, so a tensor may be of any size."""

import triton
import triton.language as tl

from narrowcast_backends.target import DeclinedError, Tile
from narrowcast_core.cast import Cast, cdiv

MAX_BLOCK = 128


def count(rows: int, cols: int, tile: Tile) -> int:
    return cdiv(rows, tile.rows) * cdiv(cols, tile.cols)


def check_block(cast: Cast) -> None:
    """A block must lie within a tile, or be a whole row, column or tensor."""
    if 0 in cast.block:
        fits = max(cast.block) <= 1
    else:
        fits = all(side <= MAX_BLOCK and side & (side - 1) == 0 for side in cast.block)
    if not fits:
        raise DeclinedError(
            f"kernels take blocks whose sides are powers of two up to {MAX_BLOCK}, "
            f"and whole rows, columns or tensors; not {cast.block}"
        )


@triton.jit
def corner(tile: tl.tensor, cols: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr) -> tl.tuple:
    across = tl.cdiv(cols, COLS)
    return tile // across * ROWS, tile % across * COLS


@triton.jit
def address(
    base: tl.tensor, r: tl.tensor, c: tl.tensor, rows: tl.tensor, cols: tl.tensor
) -> tl.tuple:
    """Pointers to rows `r` and columns `c` of a `[rows, cols]` matrix, and which are inside it."""
    inside = (r < rows)[:, None] & (c < cols)[None, :]
    return base + r.to(tl.int64)[:, None] * cols + c[None, :], inside


@triton.jit
def load_wide(
    x: tl.tensor, r: tl.tensor, c: tl.tensor, rows: tl.tensor, cols: tl.tensor
) -> tl.tensor:
    """As fp32, with zeros past the edges."""
    pointers, inside = address(x, r, c, rows, cols)
    return tl.load(pointers, inside, 0.0).to(tl.float32)
