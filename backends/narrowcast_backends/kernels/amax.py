"""The maxima that span a whole axis, for both copies, from one read."""

from dataclasses import dataclass

import triton
import triton.language as tl

from narrowcast_backends.kernels import hadamard, prologue, tiles
from narrowcast_backends.kernels.elements import as_bits
from narrowcast_backends.program import Buffer, Program
from narrowcast_backends.target import Target, Tile
from narrowcast_core.cast import Cast, cdiv
from narrowcast_core.host import Arrays, Host, Spec, Specs
from narrowcast_core.ops.amax import Amax, carries_nan
from narrowcast_core.ops.prologue import Activated, Normalized

PARTIALS = 512
"""Programs that share a tensor. Each leaves its own maximum, so nothing is zeroed or atomic."""
_ZERO_TILE = Tile(1, 1024, 4)


@dataclass(frozen=True)
class Reduction:
    """All of a Cast that its amax stage depends on."""

    by_row: bool
    by_col: bool
    hadamard: str | None
    keep_nan: bool

    @property
    def by_line(self) -> bool:
        return self.by_row or self.by_col


def reduction(cast: Cast | None) -> Reduction | None:
    if cast is None or cast.amax_block is None:
        return None
    tiles.check_block(cast)
    high, wide = cast.amax_block
    return Reduction(high == 1, wide == 1, cast.hadamard, carries_nan(cast))


@triton.jit
def magnitude(v: tl.tensor, KEEP_NAN: tl.constexpr) -> tl.tensor:
    """`tl.max` skips NaN, so one that must be kept becomes infinite."""
    size = tl.abs(v)
    if KEEP_NAN:
        size = tl.where(v == v, size, float("inf"))
    return size


@triton.jit
def gather(
    best: tl.tensor, v: tl.tensor, out: tl.tensor, r: tl.tensor, c: tl.tensor, size: tl.tensor,
    HOW: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Folds a tile into `best` or, for a maximum a row or column, into `out`."""
    HADAMARD: tl.constexpr = HOW.hadamard
    found = magnitude(hadamard.rotate(v, HADAMARD), HOW.keep_nan)
    if HOW.by_line:
        index = r if HOW.by_row else c
        line = tl.maximum(tl.max(found, 1 if HOW.by_row else 0), 0.0)
        # Floats that are not negative order as their bits do.
        bits = out.to(tl.pointer_type(tl.int32))
        tl.atomic_max(bits + index, as_bits(line), index < size, sem="relaxed")
    else:
        best = tl.maximum(best, found)
    return best


@triton.jit
def amax_kernel(
    x: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor, out: tl.tensor, out_t: tl.tensor,
    rows: tl.tensor, cols: tl.tensor, half: tl.tensor, size: tl.tensor, size_t: tl.tensor,
    FORMULA: tl.constexpr, FIRST: tl.constexpr, SECOND: tl.constexpr,
    PAIRED: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """If `PAIRED`, each tile of a gated activation gives both halves of its gradient."""
    best, best_t = tl.zeros([ROWS, COLS], tl.float32), tl.zeros([COLS, ROWS], tl.float32)
    if PAIRED:
        cols = half
    count = tl.cdiv(rows, ROWS) * tl.cdiv(cols, COLS)
    for tile in range(tl.program_id(0), count, tl.num_programs(0)):
        top, left = tiles.corner(tile, cols, ROWS, COLS)
        r, c = top + tl.arange(0, ROWS), left + tl.arange(0, COLS)
        if PAIRED:
            v, other = prologue.load_both(x, x1, r, c, rows, half, FORMULA)[1]
            best = gather(best, other, out, r, c, size, FIRST)
        else:
            v = prologue.load(x, x1, x2, x3, r, c, rows, cols, half, FORMULA)
        if FIRST is not None:
            best = gather(best, v, out, r, c, size, FIRST)
        if SECOND is not None:
            best_t = gather(best_t, tl.trans(v), out_t, c, r, size_t, SECOND)
    if FIRST is not None and not FIRST.by_line:
        tl.store(out + tl.program_id(0), tl.max(best))
    if SECOND is not None and not SECOND.by_line:
        tl.store(out_t + tl.program_id(0), tl.max(best_t))


@triton.jit
def zero_kernel(
    out: tl.tensor, out_t: tl.tensor, size: tl.tensor, size_t: tl.tensor, BLOCK: tl.constexpr
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if out is not None:
        tl.store(out + index, 0.0, index < size)
    if out_t is not None:
        tl.store(out_t + index, 0.0, index < size_t)


def append_zeros(
    program: Program, one: tuple[Buffer | None, int], other: tuple[Buffer | None, int] = (None, 0)
) -> None:
    """Clears that many values of each buffer, if any."""
    (out, size), (out_t, size_t) = one, other
    if size or size_t:
        lines = {"out": out if size else None, "out_t": out_t if size_t else None}
        sizes, count = {"size": size, "size_t": size_t}, cdiv(max(size, size_t), _ZERO_TILE.cols)
        program.launch(zero_kernel, count, _ZERO_TILE, **lines, **sizes, BLOCK=_ZERO_TILE.cols)


def stage(op: Amax, target: Target) -> tuple[Reduction | None, Reduction | None, bool, Tile]:
    """What to find for each copy; whether the first's maxima serve both; and with which tile."""
    first, second = reduction(op.rows), reduction(op.cols)
    plain = not any(how and (how.by_line or how.hadamard) for how in (first, second))
    shared = plain and first == second
    tile = target.tiles.amax if plain else target.tiles.quantize_heavy
    if plain and isinstance(op.prologue, Activated | Normalized):
        tile = tile._replace(rows=tile.rows // 2)  # So that all the programs are resident at once.
    return first, None if shared else second, shared, tile


def append(program: Program, op: Amax, x: prologue.Source, target: Target) -> list[Buffer | None]:
    """Adds the stage to `program`. A whole tensor's maximum is left as partial ones, `[n, 1]`."""
    rows, cols = x.spec.shape
    first, second, shared, tile = stage(op, target)
    if first is None and second is None:
        return [None, None]
    whole = first and not (first.by_line or first.hadamard) and second is None
    paired = bool(whole and x.is_gated_gradient)
    programs = min(tiles.count(rows, cols // (1 + paired), tile), PARTIALS)

    def allocate(how: Reduction | None, spec: Spec | None) -> tuple[Buffer | None, int]:
        """The buffer, and how many maxima in it must start at zero."""
        if how and how.by_line and spec:
            return program.allocate(spec), max(spec.shape)
        return program.allocate(Spec((programs, 1), "float32")) if how else None, 0

    maxima = Amax(op.rows, op.cols).infer((x.spec,))
    (out, size), (out_t, size_t) = map(allocate, (first, second), maxima)
    sizes = {"size": size, "size_t": size_t}
    append_zeros(program, (out, size), (out_t, size_t))
    buffers = {"out": out, "out_t": out_t}
    constants = {"FIRST": first, "SECOND": second, "PAIRED": paired}
    sizes |= {"ROWS": tile.rows, "COLS": tile.cols}
    program.launch(amax_kernel, programs, tile, **x.arguments, **buffers, **sizes, **constants)
    return [out, out if shared else out_t]


def lower(op: Amax, specs: Specs, target: Target) -> Program:
    program = Program(specs)
    source = prologue.Source.of(op.prologue, program.inputs())
    return program.returning(*append(program, op, source, target))


def finish(op: Amax, host: Host, found: Arrays) -> Arrays:
    """Joins the partial maxima, as the quantize kernel does when it follows directly."""
    pairs = zip(op.blocks, found, strict=True)
    return tuple(
        host.xp.amax(amax).reshape(1, 1) if block == (0, 0) else amax for block, amax in pairs
    )
