"""Rows to their experts and back. A program takes a strip of a token, and visits its copies.

So a token is read once however many copies it has, nothing is atomic, and the sums have one order.
"""

import re

import triton
import triton.language as tl

from narrowcast_backends.kernels import tiles
from narrowcast_backends.program import Buffer, Program, Width
from narrowcast_backends.target import DeclinedError, Target, Tile
from narrowcast_core.cast import cdiv
from narrowcast_core.formats import FLOAT_MAX
from narrowcast_core.host import Spec, Specs
from narrowcast_core.ops import sort
from narrowcast_core.ops.permute import Collect, Spread

_DONE = tl.constexpr(sort.LOST)
_PER_THREAD = 32
"""Elements: four 16-byte accesses of bfloat16 in flight. No tile here has been timed."""
_SLOTS_PER_THREAD = 8
_MOST_SLOTS = 4096
_FILL = Tile(32, 128, 4)


@triton.jit
def _slots(
    slots: tl.tensor, t: tl.tensor, tokens: tl.tensor, rows: tl.tensor,
    CHOICES: tl.constexpr, SPAN: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Their positions, which of those exist, the rows to visit, and which copies were lost."""
    s = tl.arange(0, SPAN)[None, :]
    at, inside = t[:, None] * CHOICES + s, (t < tokens)[:, None] & (s < CHOICES)
    slot = tl.load(slots + at, inside, -1)
    return at, inside, tl.where((slot >= 0) & (slot < rows), slot, _DONE), slot >= rows


@triton.jit
def _visits(todo: tl.tensor) -> tl.tensor:
    return tl.max(tl.sum((todo != _DONE).to(tl.int32), 1), 0)


@triton.jit
def _next(todo: tl.tensor) -> tl.tuple:
    """Each token's lowest row, which slot named it, and the rest."""
    row = tl.min(todo, 1)
    hit = (todo == row[:, None]) & (todo != _DONE)
    return row, hit, tl.where(hit, _DONE, todo)


@triton.jit
def _picked(weight: tl.tensor, hit: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(hit, weight, 0.0), 1)[:, None]


@triton.jit
def spread_kernel(
    x: tl.tensor, slots: tl.tensor, values: tl.tensor, weights: tl.tensor, y: tl.tensor,
    out: tl.tensor, moved: tl.tensor, dots: tl.tensor, owners: tl.tensor,
    tokens: tl.tensor, rows: tl.tensor, cols: tl.tensor, across: tl.tensor,
    CHOICES: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """`across` programs share a token's strips. With dots, there is only one."""
    t, first = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS), tl.program_id(0) % across
    at, inside, wanted, _ = _slots(slots, t, tokens, rows, CHOICES, SPAN)
    if first == 0:
        tl.store(owners + wanted, at, wanted != _DONE)
        if values is not None:
            tl.store(moved + wanted, tl.load(values + at, inside), wanted != _DONE)
    if weights is not None:
        weight = tl.load(weights + at, inside, 0.0).to(tl.float32)
    total, visits = tl.zeros([ROWS, SPAN], tl.float32), _visits(wanted)
    for strip in range(first, tl.cdiv(cols, COLS), across):
        c = strip * COLS + tl.arange(0, COLS)
        source, there = tiles.address(x, t, c, tokens, cols)
        v, todo = tl.load(source, there, 0), wanted
        for _visit in range(visits):
            row, hit, todo = _next(todo)
            if y is not None:
                terms = v.to(tl.float32) * tiles.load_wide(y, row, c, rows, cols)
                total += tl.where(hit, tl.sum(terms, 1)[:, None], 0.0)
            copy = v if weights is None else v.to(tl.float32) * _picked(weight, hit)
            tiles.store(out, row, c, rows, cols, copy)
    if y is not None:
        tl.store(dots + at, total.to(dots.dtype.element_ty), inside)


@triton.jit
def fill_kernel(
    slots: tl.tensor, owners: tl.tensor, out: tl.tensor, moved: tl.tensor,
    entries: tl.tensor, rows: tl.tensor, cols: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """Zeros the rows that no slot names. Their `owners` were never written, and hold anything;
    but no slot leads back to them, so `owners` needs no clearing first."""
    r = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    owner = tl.load(owners + r, r < rows, -1)
    spare = (tl.load(slots + owner, (owner >= 0) & (owner < entries), -1) != r) & (r < rows)
    if tl.max(spare.to(tl.int32), 0) > 0:
        if moved is not None:
            tl.store(moved + r, tl.zeros([ROWS], moved.dtype.element_ty), spare)
        row, zeros = tl.where(spare, r, _DONE), tl.zeros([ROWS, COLS], out.dtype.element_ty)
        for left in range(0, cols, COLS):
            tiles.store(out, row, left + tl.arange(0, COLS), rows, cols, zeros)


@triton.jit
def collect_kernel(
    y: tl.tensor, slots: tl.tensor, weights: tl.tensor, values: tl.tensor,
    out: tl.tensor, moved: tl.tensor,
    tokens: tl.tensor, rows: tl.tensor, cols: tl.tensor, across: tl.tensor,
    CHOICES: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    FLOAT: tl.constexpr,
) -> None:  # fmt: skip
    t, strip = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS), tl.program_id(0) % across
    c = strip * COLS + tl.arange(0, COLS)
    at, inside, todo, lost = _slots(slots, t, tokens, rows, CHOICES, SPAN)
    if values is not None:  # noqa: SIM102 (only one of the two is known when it compiles)
        if strip == 0:
            value = tl.load(values + todo, todo != _DONE, 0.0).to(tl.float32)
            value = tl.where(lost, float("nan"), value)
            tl.store(moved + at, value.to(moved.dtype.element_ty), inside)
    if weights is None and CHOICES == 1:
        source, there = tiles.address(y, tl.min(todo, 1), c, rows, cols)
        total = tl.load(source, there, 0)
    else:
        if weights is not None:
            weight = tl.load(weights + at, inside, 0.0).to(tl.float32)
        total = tl.zeros([ROWS, COLS], tl.float32)
        for _visit in range(_visits(todo)):
            row, hit, todo = _next(todo)
            v = tiles.load_wide(y, row, c, rows, cols)
            total += v if weights is None else v * _picked(weight, hit)
    if FLOAT:
        spoiled = tl.max(lost.to(tl.int32), 1)[:, None] > 0
        total = tl.where(spoiled, float("nan"), total.to(tl.float32))
    tiles.store(out, t, c, tokens, cols, total)


def _width(spec: Spec) -> Width:
    """In the units of a kernel's pointer, which are bytes for a dtype that it has no use for."""
    if spec.dtype in (*FLOAT_MAX, *sort.INDICES, "bool"):
        return Width(spec.shape[1])
    return Width(spec.shape[1] * cdiv(int(re.findall(r"\d+", spec.dtype)[0]), 8))


def _tiling(
    x: Buffer, slots: Buffer, target: Target, whole: bool = False
) -> tuple[int, Tile, dict[str, int]]:
    """One warp a program where it can be, so that finding the next row needs no barrier.

    A program that takes `whole` tokens gets more, or a small batch would leave the GPU idle.
    """
    (tokens, choices), cols = slots.spec.shape, _width(x.spec)
    if choices > _MOST_SLOTS or tokens * choices > sort.LOST - 2**16:
        raise DeclinedError(f"the kernel's map cannot be as large as {tokens} x {choices}")
    span, wide = triton.next_power_of_2(choices), triton.next_power_of_2(cols)
    each = _PER_THREAD * target.warp_size
    warps = min(cdiv(span, _SLOTS_PER_THREAD * target.warp_size), 8)
    warps = max(warps, min(wide // each, 4) if whole else 1)
    wide = min(wide, each * warps)
    high = max(min(each * warps // wide, _SLOTS_PER_THREAD * target.warp_size // span), 1)
    across = 1 if whole else cdiv(cols, wide)
    sizes = {"tokens": tokens, "cols": cols, "across": across}
    shape = {"CHOICES": choices, "SPAN": span, "ROWS": high, "COLS": wide}
    return cdiv(tokens, high) * across, Tile(high, wide, warps), sizes | shape


def lower_spread(op: Spread, specs: Specs, target: Target) -> Program:
    program = Program(specs)
    x, slots, _, values, weights, y = program.inputs()
    out, moved, dots = (spec and program.allocate(spec) for spec in op.infer(specs))
    assert x and slots and out  # noqa: PT018
    rows, (tokens, choices) = out.spec.shape[0], slots.spec.shape
    owners = program.allocate(Spec((rows,), "int32"))
    shared = {"slots": slots, "out": out, "moved": moved, "owners": owners, "rows": rows}
    programs, tile, sizes = _tiling(x, slots, target, whole=y is not None)
    given = {"x": x, "values": values, "weights": weights, "y": y, "dots": dots}
    program.launch(spread_kernel, programs, tile, **shared, **given, **sizes)
    sizes = {"entries": tokens * choices, "ROWS": _FILL.rows, "COLS": _FILL.cols}
    program.launch(
        fill_kernel, cdiv(rows, _FILL.rows), _FILL, **shared, **sizes, cols=_width(x.spec)
    )
    return program.returning(out, moved, dots)


def lower_collect(op: Collect, specs: Specs, target: Target) -> Program:
    program = Program(specs)
    y, slots, weights, values = program.inputs()
    out, moved = (spec and program.allocate(spec) for spec in op.infer(specs))
    assert y and slots  # noqa: PT018
    programs, tile, sizes = _tiling(y, slots, target)
    given = {"y": y, "slots": slots, "weights": weights, "values": values}
    sizes |= {"rows": y.spec.shape[0], "FLOAT": y.spec.dtype in FLOAT_MAX}
    program.launch(collect_kernel, programs, tile, **given, **sizes, out=out, moved=moved)
    return program.returning(out, moved)
