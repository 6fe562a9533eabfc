"""A counting sort by expert in two launches, with nothing atomic; and the order of chunks.

The sort sees a matrix of hits with a column for each expert: the mask itself, or a row for each
index. Each program counts a run of its rows, and then places them after all that come before.
"""

import triton
import triton.language as tl

from narrowcast_backends.program import Program
from narrowcast_backends.target import DeclinedError, Target, Tile
from narrowcast_core.cast import cdiv, round_up
from narrowcast_core.host import Spec, Specs
from narrowcast_core.ops import sort
from narrowcast_core.ops.sort import SortByExpert, SortChunks

_LOST = tl.constexpr(sort.LOST)
_SIZE = 4096
"""The elements of a tile, which holds whole rows. It has not been timed."""
_RUNS = 128
"""About one for each multiprocessor. Every program reads all the runs' counts."""


@triton.jit
def _hits(
    choices: tl.tensor, r: tl.tensor, e: tl.tensor, rows: tl.tensor,
    EXPERTS: tl.constexpr, INDEXED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if INDEXED:
        hits = (tl.load(choices + r, r < rows, -1)[:, None] == e) & (e < EXPERTS)
    else:
        at = r.to(tl.int64)[:, None] * EXPERTS + e
        hits = tl.load(choices + at, (r < rows)[:, None] & (e < EXPERTS), 0) != 0
    return hits.to(tl.int32)


@triton.jit
def count_kernel(
    choices: tl.tensor, partial: tl.tensor, rows: tl.tensor, run: tl.tensor,
    EXPERTS: tl.constexpr, INDEXED: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    me, e = tl.program_id(0), tl.arange(0, COLS)
    total = tl.zeros([ROWS, COLS], tl.int32)
    for top in range(me * run, tl.minimum(me * run + run, rows), ROWS):
        total += _hits(choices, top + tl.arange(0, ROWS), e[None, :], rows, EXPERTS, INDEXED)
    tl.store(partial + me * COLS + e, tl.sum(total, 0))


@triton.jit
def place_kernel(
    choices: tl.tensor, partial: tl.tensor, slots: tl.tensor, counts: tl.tensor,
    rows: tl.tensor, run: tl.tensor,
    EXPERTS: tl.constexpr, INDEXED: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    me, e, runs = tl.program_id(0), tl.arange(0, COLS), tl.cdiv(rows, run)
    every, earlier = tl.zeros([ROWS, COLS], tl.int32), tl.zeros([ROWS, COLS], tl.int32)
    for first in range(0, runs, ROWS):
        other = (first + tl.arange(0, ROWS))[:, None]
        theirs = tl.load(partial + other * COLS + e[None, :], other < runs, 0)
        every, earlier = every + theirs, earlier + tl.where(other < me, theirs, 0)
    count = tl.sum(every, 0)
    tl.store(counts + e, count, (e < EXPERTS) & (me == 0))
    free = tl.cumsum(count, 0) - count + tl.sum(earlier, 0)
    for top in range(me * run, tl.minimum(me * run + run, rows), ROWS):
        r = top + tl.arange(0, ROWS)
        hits = _hits(choices, r, e[None, :], rows, EXPERTS, INDEXED)
        after = hits * (free[None, :] + tl.cumsum(hits, 0))  # One past the slot, or 0.
        free += tl.sum(hits, 0)
        if INDEXED:
            unknown = tl.load(choices + r, r < rows, -1) >= EXPERTS
            tl.store(slots + r, tl.where(unknown, _LOST, tl.sum(after, 1) - 1), r < rows)
        else:
            at = r.to(tl.int64)[:, None] * EXPERTS + e[None, :]
            tl.store(slots + at, after - 1, (r < rows)[:, None] & (e < EXPERTS)[None, :])


@triton.jit
def chunks_kernel(
    sizes: tl.tensor, order: tl.tensor, out: tl.tensor, rows: tl.tensor, count: tl.tensor,
    run: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    j = tl.arange(0, COLS)
    size, chunk = tl.load(sizes + j, j < count, 0), tl.load(order + j, j < count, -1)
    known = (chunk >= 0) & (chunk < count)
    moved = tl.load(sizes + chunk, known, 0)
    total = tl.sum(size.to(tl.int64), 0)
    odd = (size < 0) | (size > rows) | ((j < count) & ~known)
    wrong = (tl.max(odd.to(tl.int32), 0) > 0) | (total > rows)
    wrong |= tl.sum(moved.to(tl.int64), 0) != total
    size, chunk, moved = size.to(tl.int32), chunk.to(tl.int32)[None, :], moved.to(tl.int32)
    end, first = tl.cumsum(moved, 0)[None, :], tl.program_id(0) * run
    start = end - moved[None, :]
    for top in range(first, tl.minimum(first + run, rows), ROWS):
        r = top + tl.arange(0, ROWS)
        here = (start <= r[:, None]) & (r[:, None] < end)
        mine = tl.sum(tl.where(here, chunk, 0), 1)[:, None]
        shift = tl.where(j[None, :] < mine, size[None, :], 0) - tl.where(here, start, 0)
        twice = tl.sum((chunk == mine).to(tl.int32), 1) > 1
        source = tl.where(r < total, tl.where(twice, _LOST, r + tl.sum(shift, 1)), -1)
        tl.store(out + r, tl.where(wrong, _LOST, source), r < rows)


def _tiling(rows: int, cols: int, runs: int, target: Target) -> tuple[int, Tile, dict[str, int]]:
    if cols > _SIZE:
        raise DeclinedError(f"the kernel takes up to {_SIZE} experts or chunks, not {cols}")
    wide = max(triton.next_power_of_2(cols), 8)
    tile = Tile(_SIZE // wide, wide, 256 // target.warp_size)
    run = round_up(cdiv(rows, runs), tile.rows)
    return cdiv(rows, run), tile, {"rows": rows, "run": run, "ROWS": tile.rows, "COLS": wide}


def lower(op: SortByExpert, specs: Specs, target: Target) -> Program:
    program = Program(specs)
    slots, counts = (program.allocate(spec) for spec in op.infer(specs) if spec)
    tokens, choices = slots.spec.shape
    rows = tokens * choices if op.indexed else tokens
    runs, tile, sizes = _tiling(rows, op.experts, _RUNS, target)
    partial = program.allocate(Spec((runs, tile.cols), "int32"))
    shared = {"choices": program.inputs()[0], "partial": partial}
    sizes |= {"EXPERTS": op.experts, "INDEXED": op.indexed}
    program.launch(count_kernel, runs, tile, **shared, **sizes)
    program.launch(place_kernel, runs, tile, **shared, **sizes, slots=slots, counts=counts)
    return program.returning(slots, counts)


def lower_chunks(op: SortChunks, specs: Specs, target: Target) -> Program:
    program = Program(specs)
    sizes, order, _ = (buffer for buffer in program.inputs() if buffer)
    (out,) = (program.allocate(spec) for spec in op.infer(specs) if spec)
    (count,) = sizes.spec.shape
    runs, tile, shape = _tiling(out.spec.shape[0], count, 8 * _RUNS, target)
    program.launch(
        chunks_kernel, runs, tile, sizes=sizes, order=order, out=out, count=count, **shape
    )
    return program.returning(out)
