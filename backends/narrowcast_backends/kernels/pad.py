"""Copies a small matrix into a wider one, for a library that wants its rows padded."""

import triton
import triton.language as tl

from narrowcast_backends.program import Buffer, Program
from narrowcast_backends.target import Tile
from narrowcast_core.cast import cdiv
from narrowcast_core.host import Spec

_TILE = Tile(1, 512, 4)


@triton.jit
def pad_kernel(
    x: tl.tensor, out: tl.tensor, cols: tl.tensor, width: tl.tensor, size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    r, c = i // width, i % width
    tl.store(out + i, tl.load(x + r * cols + c, (i < size) & (c < cols), 0.0), i < size)


def append(program: Program, x: Buffer, width: int) -> Buffer:
    rows, cols = x.spec.shape
    if cols == width:
        return x
    out, size = program.allocate(Spec((rows, width), x.spec.dtype)), rows * width
    arguments = {"cols": cols, "width": width, "size": size, "BLOCK": _TILE.cols}
    program.launch(pad_kernel, cdiv(size, _TILE.cols), _TILE, x=x, out=out, **arguments)
    return out
