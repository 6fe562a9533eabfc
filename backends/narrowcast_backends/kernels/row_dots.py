"""Each row of a prologue's matrix, dotted with that row of another."""

import triton
import triton.language as tl

from narrowcast_backends.kernels import prologue, tiles
from narrowcast_backends.program import Program
from narrowcast_backends.target import Target, Tile
from narrowcast_core.cast import cdiv
from narrowcast_core.host import Spec, Specs
from narrowcast_core.ops.row_dots import RowDots

_TILE = Tile(8, 256, 4)


@triton.jit
def row_dots_kernel(
    other: tl.tensor, x: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor, out: tl.tensor,
    rows: tl.tensor, cols: tl.tensor, half: tl.tensor,
    FORMULA: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    r = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    total = tl.zeros([ROWS, COLS], tl.float32)
    for step in range(tl.cdiv(cols, COLS)):
        c = step * COLS + tl.arange(0, COLS)
        v = prologue.load(x, x1, x2, x3, r, c, rows, cols, half, FORMULA)
        total += v * tiles.load_wide(other, r, c, rows, cols)
    tl.store(out + r, tl.sum(total, 1).to(out.dtype.element_ty), r < rows)


def lower(op: RowDots, specs: Specs, target: Target) -> Program:
    program = Program(specs)
    other, *operands = program.inputs()
    source = prologue.Source.of(op.prologue, operands)
    rows = source.spec.shape[0]
    out = program.allocate(Spec((rows,), op.dtype))
    arguments = source.arguments | {"ROWS": _TILE.rows, "COLS": _TILE.cols}
    program.launch(
        row_dots_kernel, cdiv(rows, _TILE.rows), _TILE, other=other, out=out, **arguments
    )
    return program.returning(out)
