"""The maxima that span a whole axis, for both copies, from one read."""

from typing import NamedTuple

import triton
import triton.language as tl

from narrowcast_backends.kernels import hadamard, tiles
from narrowcast_backends.kernels.elements import as_bits
from narrowcast_backends.program import Buffer, Program, Width
from narrowcast_backends.target import Target, Tile
from narrowcast_core.cast import Cast, cdiv
from narrowcast_core.host import Arrays, Host, Spec, Specs
from narrowcast_core.ops.amax import Amax, carries_nan, check_matrix

PARTIALS = 512
"""Programs that share a tensor. Each leaves its own maximum, so nothing is zeroed or atomic."""
_ZERO_TILE = Tile(1, 1024, 4)


class Reduction(NamedTuple):
    """All of a Cast that its amax stage depends on."""

    block: tuple[int, int]
    hadamard: str | None
    keep_nan: bool

    @staticmethod
    def of(cast: Cast | None) -> "Reduction | None":
        if cast is None or cast.amax_block is None:
            return None
        tiles.check_block(cast)
        return Reduction(cast.amax_block, cast.hadamard, carries_nan(cast))


@triton.jit
def magnitude(v: tl.tensor, KEEP_NAN: tl.constexpr) -> tl.tensor:
    """`tl.max` skips NaN, so one that must be kept becomes infinite."""
    size = tl.abs(v)
    if KEEP_NAN:
        size = tl.where(v == v, size, float("inf"))
    return size


@triton.jit
def _gather(
    best: tl.tensor, v: tl.tensor, out: tl.tensor, r: tl.tensor, c: tl.tensor, size: tl.tensor,
    BY_ROW: tl.constexpr, BY_COL: tl.constexpr, HADAMARD: tl.constexpr, KEEP_NAN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Folds a tile into `best` or, for a maximum a row or column, into `out`."""
    found = magnitude(hadamard.rotate(v, HADAMARD), KEEP_NAN)
    if BY_ROW or BY_COL:
        index = r if BY_ROW else c
        line = tl.maximum(tl.max(found, 1 if BY_ROW else 0), 0.0)
        # Floats that are not negative order as their bits do.
        bits = out.to(tl.pointer_type(tl.int32))
        tl.atomic_max(bits + index, as_bits(line), index < size, sem="relaxed")
    else:
        best = tl.maximum(best, found)
    return best


@triton.jit
def amax_kernel(
    x: tl.tensor, out: tl.tensor, out_t: tl.tensor,
    rows: tl.tensor, cols: tl.tensor, size: tl.tensor, size_t: tl.tensor,
    BY_ROW: tl.constexpr, BY_COL: tl.constexpr, HADAMARD: tl.constexpr, KEEP_NAN: tl.constexpr,
    BY_ROW_T: tl.constexpr, BY_COL_T: tl.constexpr, HADAMARD_T: tl.constexpr,
    KEEP_NAN_T: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    best, best_t = tl.zeros([ROWS, COLS], tl.float32), tl.zeros([COLS, ROWS], tl.float32)
    for tile in range(
        tl.program_id(0), tl.cdiv(rows, ROWS) * tl.cdiv(cols, COLS), tl.num_programs(0)
    ):
        top, left = tiles.corner(tile, cols, ROWS, COLS)
        r, c = top + tl.arange(0, ROWS), left + tl.arange(0, COLS)
        v = tiles.load_wide(x, r, c, rows, cols)
        if out is not None:
            best = _gather(best, v, out, r, c, size, BY_ROW, BY_COL, HADAMARD, KEEP_NAN)
        if out_t is not None:
            best_t = _gather(
                best_t, tl.trans(v), out_t, c, r, size_t, BY_ROW_T, BY_COL_T, HADAMARD_T, KEEP_NAN_T
            )
    if out is not None and not (BY_ROW or BY_COL):
        tl.store(out + tl.program_id(0), tl.max(best))
    if out_t is not None and not (BY_ROW_T or BY_COL_T):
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


def append(program: Program, op: Amax, x: Buffer, target: Target) -> list[Buffer | None]:
    """Adds the stage to `program`. A whole tensor's maximum is left as partial ones, `[n, 1]`."""
    rows, cols = x.spec.shape
    first, second = Reduction.of(op.rows), Reduction.of(op.cols)
    if first is None and second is None:
        return [None, None]
    shared = first == second and first is not None and first.block == (0, 0) and not first.hadamard
    stages = first, None if shared else second
    plain = all(not stage or (stage.block == (0, 0) and not stage.hadamard) for stage in stages)
    tile = target.tiles.amax if plain else target.tiles.quantize_heavy
    programs = min(tiles.count(rows, cols, tile), PARTIALS)

    arguments: dict[str, object] = {}
    lines: dict[str, object] = {}
    outputs: list[Buffer | None] = []
    for tag, stage, spec in zip(("", "_t"), stages, op.infer((x.spec,)), strict=True):
        block, rotation, keep_nan = stage or ((0, 0), None, False)
        size = max(spec.shape) if spec and any(block) else 0
        out = (
            program.allocate(spec if spec and size else Spec((programs, 1), "float32"))
            if stage
            else None
        )
        outputs.append(out)
        lines |= {f"out{tag}": out if size else None, f"size{tag}": size}
        constants = {
            "by_row": block[0],
            "by_col": block[1],
            "hadamard": rotation,
            "keep_nan": keep_nan,
        }
        arguments |= {f"out{tag}": out, f"size{tag}": size}
        arguments |= {f"{name}{tag}".upper(): value for name, value in constants.items()}
    if longest := max(size for size in lines.values() if isinstance(size, int)):
        program.launch(
            zero_kernel, cdiv(longest, _ZERO_TILE.cols), _ZERO_TILE, **lines, BLOCK=_ZERO_TILE.cols
        )
    program.launch(
        amax_kernel,
        programs,
        tile,
        x=x,
        rows=rows,
        cols=Width(cols),
        **arguments,
        ROWS=tile.rows,
        COLS=tile.cols,
    )
    return [outputs[0], outputs[0]] if shared else outputs


def lower(op: Amax, specs: Specs, target: Target) -> Program:
    program = Program(specs)
    return program.returning(*append(program, op, Buffer(0, check_matrix(specs[0])), target))


def finish(op: Amax, host: Host, found: Arrays) -> Arrays:
    """Joins the partial maxima, as the quantize kernel does when it follows directly."""
    pairs = zip(op.blocks, found, strict=True)
    return tuple(
        host.xp.amax(amax).reshape(1, 1) if block == (0, 0) else amax for block, amax in pairs
    )
