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
def inside(r: tl.tensor, c: tl.tensor, rows: tl.tensor, cols: tl.tensor) -> tl.tensor:
    return (r < rows)[:, None] & (c < cols)[None, :]


@triton.jit
def address(
    base: tl.tensor, r: tl.tensor, c: tl.tensor, rows: tl.tensor, cols: tl.tensor
) -> tl.tuple:
    """Pointers to rows `r` and columns `c` of a `[rows, cols]` matrix, and which are inside it."""
    return base + r.to(tl.int64)[:, None] * cols + c[None, :], inside(r, c, rows, cols)


@triton.jit
def load_wide(
    x: tl.tensor, r: tl.tensor, c: tl.tensor, rows: tl.tensor, cols: tl.tensor
) -> tl.tensor:
    """As fp32, with zeros past the edges."""
    pointers, mask = address(x, r, c, rows, cols)
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def store(
    out: tl.tensor, r: tl.tensor, c: tl.tensor, rows: tl.tensor, cols: tl.tensor, v: tl.tensor
) -> None:
    pointers, mask = address(out, r, c, rows, cols)
    tl.store(pointers, v.to(out.dtype.element_ty), mask)


@triton.jit
def load_row(vector: tl.tensor, c: tl.tensor, cols: tl.tensor) -> tl.tensor:
    return tl.load(vector + c[None, :], c[None, :] < cols, 0.0).to(tl.float32)


@triton.jit
def load_pairs(pairs: tl.tensor, r: tl.tensor, rows: tl.tensor) -> tl.tuple:
    """The two columns of a `[rows, 2]` matrix."""
    first = pairs + r.to(tl.int64) * 2
    return tl.load(first, r < rows, 0.0)[:, None], tl.load(first + 1, r < rows, 0.0)[:, None]


@triton.jit
def store_pairs(
    pairs: tl.tensor, r: tl.tensor, rows: tl.tensor, a: tl.tensor, b: tl.tensor
) -> None:
    first, mask = (pairs + r.to(tl.int64) * 2)[:, None], (r < rows)[:, None]
    tl.store(first, a, mask)
    tl.store(first + 1, b, mask)
