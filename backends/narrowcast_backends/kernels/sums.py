"""Column sums in two steps, so that nothing is atomic and every run gives the same bits.

The kernel that has the values leaves a row of partial sums for each group of rows.
"""

import triton
import triton.language as tl

from narrowcast_backends.kernels import tiles
from narrowcast_backends.program import Buffer, Program, Width
from narrowcast_backends.target import Tile
from narrowcast_core.cast import cdiv
from narrowcast_core.host import Spec

_TILE = Tile(64, 32, 4)


@triton.jit
def leave(
    partial: tl.tensor, group: tl.tensor, c: tl.tensor, cols: tl.tensor, v: tl.tensor
) -> None:
    if partial is not None:
        tl.store(partial + group.to(tl.int64) * cols + c, tl.sum(v, 0), c < cols)


@triton.jit
def sums_kernel(
    partial: tl.tensor, out: tl.tensor, rows: tl.tensor, cols: tl.tensor,
    ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    c = tl.program_id(0) * COLS + tl.arange(0, COLS)
    total = tl.zeros([ROWS, COLS], tl.float32)
    for top in range(0, rows, ROWS):
        total += tiles.load_wide(partial, top + tl.arange(0, ROWS), c, rows, cols)
    tl.store(out + c, tl.sum(total, 0).to(out.dtype.element_ty), c < cols)


def begin(program: Program, spec: Spec | None, groups: int) -> Buffer | None:
    """Room for the partial sums of a result, if it is wanted."""
    return spec and program.allocate(Spec((groups, *spec.shape), "float32"))


def finish(program: Program, spec: Spec | None, partial: Buffer | None) -> Buffer | None:
    if spec is None or partial is None:
        return None
    out, (rows, cols) = program.allocate(spec), partial.spec.shape
    sizes = {"rows": rows, "cols": Width(cols), "ROWS": _TILE.rows, "COLS": _TILE.cols}
    program.launch(sums_kernel, cdiv(cols, _TILE.cols), _TILE, partial=partial, out=out, **sizes)
    return out
