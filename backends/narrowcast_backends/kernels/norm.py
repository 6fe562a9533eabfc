"""A norm's statistics and gradients. A tile spans whole rows, up to `_WIDEST` columns."""

import triton
import triton.language as tl

from narrowcast_backends.kernels import prologue, sums, tiles
from narrowcast_backends.program import Program, Width
from narrowcast_backends.target import Target, Tile
from narrowcast_core.cast import cdiv
from narrowcast_core.host import Spec, Specs
from narrowcast_core.ops.norm import Normalize, NormGradient
from narrowcast_core.ops.prologue import check_matrix

_SMALLEST, _WIDEST, _PER_THREAD = 2048, 8192, 16
_GROUPS = 512
"""Programs that share the rows in backward. Each leaves one row of partial sums."""


@triton.jit
def _mean(total: tl.tensor, cols: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.sum(total, 1), tl.full([total.shape[0]], cols, tl.float32))[:, None]


@triton.jit
def normalize_kernel(
    x: tl.tensor, gain: tl.tensor, shift: tl.tensor, out: tl.tensor, statistics: tl.tensor,
    rows: tl.tensor, cols: tl.tensor, NORM: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """Each loop after the first finds its rows in the cache."""
    r = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    mean = tl.zeros([ROWS, 1], tl.float32)
    if NORM.centered:
        total = tl.zeros([ROWS, COLS], tl.float32)
        for left in range(0, cols, COLS):
            total += tiles.load_wide(x, r, left + tl.arange(0, COLS), rows, cols)
        mean = _mean(total, cols)
    squares = tl.zeros([ROWS, COLS], tl.float32)
    for left in range(0, cols, COLS):
        c = left + tl.arange(0, COLS)
        v = tiles.load_wide(x, r, c, rows, cols)
        if NORM.centered:
            v = tl.where((c < cols)[None, :], v - mean, 0.0)
        squares = tl.fma(v, v, squares)
    deviation = tl.sqrt_rn(_mean(squares, cols) + NORM.epsilon)
    inverse = tl.div_rn(tl.full([ROWS, 1], 1.0, tl.float32), deviation)
    tiles.store_pairs(statistics, r, rows, mean, inverse)
    if out is not None:
        for left in range(0, cols, COLS):
            c = left + tl.arange(0, COLS)
            v = (tiles.load_wide(x, r, c, rows, cols) - mean) * inverse
            tiles.store(out, r, c, rows, cols, prologue.affine(v, gain, shift, c, cols, NORM))


@triton.jit
def _terms(
    g: tl.tensor, x: tl.tensor, statistics: tl.tensor, gain: tl.tensor, r: tl.tensor, c: tl.tensor,
    rows: tl.tensor, cols: tl.tensor, NORM: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The gradient; the same, before the gain; `x`, standardized; the deviations' reciprocals."""
    grad, v = tiles.load_wide(g, r, c, rows, cols), tiles.load_wide(x, r, c, rows, cols)
    standard, inverse = prologue.standardize(v, statistics, r, rows, NORM)
    return grad, prologue.amplify(grad, gain, c, cols, NORM), standard, inverse


@triton.jit
def norm_means_kernel(
    g: tl.tensor, x: tl.tensor, statistics: tl.tensor, gain: tl.tensor, means: tl.tensor,
    rows: tl.tensor, cols: tl.tensor, NORM: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """The two means of each row that the gradient needs, for rows wider than its tile."""
    r = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    total, along = tl.zeros([ROWS, COLS], tl.float32), tl.zeros([ROWS, COLS], tl.float32)
    for left in range(0, cols, COLS):
        c = left + tl.arange(0, COLS)
        terms = _terms(g, x, statistics, gain, r, c, rows, cols, NORM)
        total, along = total + terms[1], tl.fma(terms[1], terms[2], along)
    tiles.store_pairs(means, r, rows, _mean(total, cols), _mean(along, cols))


@triton.jit
def norm_gradient_kernel(
    g: tl.tensor, x: tl.tensor, statistics: tl.tensor, gain: tl.tensor, residual: tl.tensor,
    means: tl.tensor, dx: tl.tensor, dgain: tl.tensor, dshift: tl.tensor,
    rows: tl.tensor, cols: tl.tensor, groups: tl.tensor,
    NORM: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    group = tl.program_id(0) % groups
    c = tl.program_id(0) // groups * COLS + tl.arange(0, COLS)
    to_gain, to_shift = tl.zeros([ROWS, COLS], tl.float32), tl.zeros([ROWS, COLS], tl.float32)
    for tile in range(group, tl.cdiv(rows, ROWS), groups):
        r = tile * ROWS + tl.arange(0, ROWS)
        grad, pulled, standard, inverse = _terms(g, x, statistics, gain, r, c, rows, cols, NORM)
        to_gain, to_shift = tl.fma(grad, standard, to_gain), to_shift + grad
        if dx is not None:
            if means is None:
                mean, along = _mean(pulled, cols), _mean(pulled * standard, cols)
            else:
                mean, along = tiles.load_pairs(means, r, rows)
            v = pulled - standard * along
            v = (v - mean if NORM.centered else v) * inverse
            if residual is not None:
                v += tiles.load_wide(residual, r, c, rows, cols)
            tiles.store(dx, r, c, rows, cols, v)
    sums.leave(dgain, group, c, cols, to_gain)
    sums.leave(dshift, group, c, cols, to_shift)


def _tile(cols: int, target: Target) -> Tile:
    wide = min(triton.next_power_of_2(max(cols, 16)), _WIDEST)
    size = max(wide, _SMALLEST)
    return Tile(size // wide, wide, size // (_PER_THREAD * target.warp_size))


def lower(op: Normalize, specs: Specs, target: Target) -> Program:
    program, (rows, cols) = Program(specs), check_matrix(specs[0]).shape
    (x, gain, shift), tile = program.inputs(), _tile(cols, target)
    out, statistics = (spec and program.allocate(spec) for spec in op.infer(specs))
    buffers = {"x": x, "gain": gain, "shift": shift, "out": out, "statistics": statistics}
    sizes = {"rows": rows, "cols": Width(cols), "ROWS": tile.rows, "COLS": tile.cols}
    program.launch(normalize_kernel, cdiv(rows, tile.rows), tile, **buffers, **sizes, NORM=op.norm)
    return program.returning(out, statistics)


def lower_gradient(op: NormGradient, specs: Specs, target: Target) -> Program:
    program, (rows, cols) = Program(specs), check_matrix(specs[0]).shape
    (g, x, statistics, gain, residual), tile = program.inputs(), _tile(cols, target)
    to_x, *totals = op.infer(specs)
    down, across = cdiv(rows, tile.rows), cdiv(cols, tile.cols)
    shared = {"g": g, "x": x, "statistics": statistics, "gain": gain, "NORM": op.norm}
    sizes = {"rows": rows, "cols": Width(cols), "ROWS": tile.rows, "COLS": tile.cols}
    means = None
    if to_x and across > 1:
        means = program.allocate(Spec((rows, 2), "float32"))
        program.launch(norm_means_kernel, down, tile, **shared, **sizes, means=means)
    groups, dx = min(down, _GROUPS), to_x and program.allocate(to_x)
    partials = [sums.begin(program, spec, groups) for spec in totals]
    program.launch(
        norm_gradient_kernel,
        groups * across,
        tile,
        **shared,
        **sizes,
        residual=residual,
        means=means,
        dx=dx,
        dgain=partials[0],
        dshift=partials[1],
        groups=groups,
    )
    finished = [sums.finish(program, *pair) for pair in zip(totals, partials, strict=True)]
    return program.returning(dx, *finished)
