"""A prologue's result in high precision, and its column sums."""

import triton
import triton.language as tl

from narrowcast_backends.kernels import prologue, sums, tiles
from narrowcast_backends.program import Program
from narrowcast_backends.target import Target
from narrowcast_core.cast import cdiv
from narrowcast_core.host import Specs
from narrowcast_core.ops.apply import Apply


@triton.jit
def apply_kernel(
    x: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor, out: tl.tensor, partial: tl.tensor,
    rows: tl.tensor, cols: tl.tensor, half: tl.tensor,
    FORMULA: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    top, left = tiles.corner(tl.program_id(0), cols, ROWS, COLS)
    r, c = top + tl.arange(0, ROWS), left + tl.arange(0, COLS)
    v = prologue.load(x, x1, x2, x3, r, c, rows, cols, half, FORMULA)
    if out is not None:
        tiles.store(out, r, c, rows, cols, v)
    sums.leave(partial, top // ROWS, c, cols, v)


def lower(op: Apply, specs: Specs, target: Target) -> Program:
    program, tile = Program(specs), target.tiles.quantize
    source = prologue.Source.of(op.prologue, program.inputs())
    (rows, cols), (y, total) = source.spec.shape, op.infer(specs)
    out, partial = y and program.allocate(y), sums.begin(program, total, cdiv(rows, tile.rows))
    program.launch(
        apply_kernel,
        tiles.count(rows, cols, tile),
        tile,
        **source.arguments,
        out=out,
        partial=partial,
        ROWS=tile.rows,
        COLS=tile.cols,
    )
    return program.returning(out, sums.finish(program, total, partial))
