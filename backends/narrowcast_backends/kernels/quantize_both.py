"""From one tile of an activation's branches: the codes of each one's gradient, and of the value."""

import triton
import triton.language as tl

from narrowcast_backends.kernels import amax, prologue, quantize, sums, tiles
from narrowcast_backends.kernels.quantize import Copy
from narrowcast_backends.program import Program, Width
from narrowcast_backends.target import Target
from narrowcast_core.cast import cdiv
from narrowcast_core.host import Specs
from narrowcast_core.ops.quantize import SUMS
from narrowcast_core.ops.quantize_both import QuantizeBoth


@triton.jit
def quantize_both_kernel(
    h: tl.tensor, g: tl.tensor, state: tl.tensor, found: tl.tensor, note: tl.tensor,
    codes: tl.tensor, scale: tl.tensor, codes_t: tl.tensor, scale_t: tl.tensor,
    partial_sums: tl.tensor, rows: tl.tensor, width: tl.tensor, stride: tl.tensor,
    stride_t: tl.tensor, partials: tl.tensor, state_offset: tl.tensor,
    FORMULA: tl.constexpr, GRADIENT: tl.constexpr, ACTIVATED: tl.constexpr, BRANCHES: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """`width` is one branch's. The last also writes the zeros that pad a row of codes."""
    last = stride - (BRANCHES - 1) * width
    top, left = tiles.corner(tl.program_id(0), last, ROWS, COLS)
    r, c = top + tl.arange(0, ROWS), left + tl.arange(0, COLS)
    value, gradients = prologue.load_both(h, g, r, c, rows, width, FORMULA)
    # First, since its codes take a quarter of the registers that its values do.
    code_t, factor_t, _ = quantize.encode(
        value, top, left, rows, width, None, None, note, 1, ACTIVATED
    )
    if state is not None:
        state += state_offset
    best = tl.zeros([ROWS], tl.float32)
    for i in tl.static_range(BRANCHES):
        v, start = gradients[i], i * width
        sums.leave(partial_sums, top // ROWS * BRANCHES + i, c, width, v)
        code, factor, _ = quantize.encode(
            v, top, left, rows, stride, state, None, found, partials, GRADIENT
        )
        inside = tiles.inside(r, c, rows, last if i == BRANCHES - 1 else width)
        tl.store(tiles.address(codes + start, r, c, rows, stride)[0], code, inside)
        best = tl.maximum(best, tl.max(quantize.finite_size(v), 1))
    if state is not None:
        quantize.record(state, best)
    tl.store(scale + tl.zeros([1, 1], tl.int32), factor, top + left == 0)
    quantize.store(
        tl.trans(code_t), factor_t, None, codes_t, scale_t, None,
        left, top, width, stride_t, ACTIVATED,
    )  # fmt: skip


def lower(op: QuantizeBoth, specs: Specs, target: Target) -> Program:
    program, results = Program(specs), op.infer(specs)
    # Left alone, the compiler takes a few registers too many for a second resident program.
    tile = target.tiles.quantize._replace(registers=target.tiles.quantize_large.registers)
    h, state, _, found, note, g = program.inputs()
    source = prologue.Source.of(op.prologue, (h, g))
    found = found or amax.append(program, op.amax, source, target)[0]
    codes, scale, codes_t, scale_t = map(program.allocate, filter(None, results[:6]))
    (rows, cols), dtype = source.spec
    (width, stride_t), stride = codes_t.spec.shape, codes.spec.shape[1]
    partial_sums = sums.begin(program, results[SUMS], cdiv(rows, tile.rows))
    state = state if op.delayed_max else None
    program.launch(
        quantize_both_kernel,
        tiles.count(rows, stride - cols + width, tile),
        tile,
        h=h,
        g=g,
        state=state,
        found=found,
        note=note,
        codes=codes,
        scale=scale,
        codes_t=codes_t,
        scale_t=scale_t,
        partial_sums=partial_sums,
        rows=rows,
        width=Width(width),
        stride=Width(stride),
        stride_t=Width(stride_t),
        partials=found.spec.shape[0] if found else 0,
        state_offset=op.row * state.spec.shape[1] if state else 0,
        FORMULA=source.arguments["FORMULA"],
        GRADIENT=Copy.of(op.casts[0], dtype, target),
        ACTIVATED=Copy.of(op.activated, dtype, target, 1),
        BRANCHES=cols // width,
        ROWS=tile.rows,
        COLS=tile.cols,
    )
    total = sums.finish(program, results[SUMS], partial_sums)
    return program.returning(codes, scale, None, codes_t, scale_t, None, state, total)
