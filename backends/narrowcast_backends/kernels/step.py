"""An optimizer's step: a launch for all the parameters that are alike.

A quantized parameter's codes are written by the program that updates its tile, unless a scale
spans tiles. Then that program gathers the maxima, and a second launch encodes the master weight.
A delayed scale is taken as it stands, and the second launch touches only the weights it has failed.
"""

from collections import defaultdict
from dataclasses import dataclass

import triton
import triton.language as tl

from narrowcast_backends.kernels import adam, amax, batch, elements, narrow, quantize, scales, tiles
from narrowcast_backends.kernels.adam import MASTER, SKIP, Update
from narrowcast_backends.kernels.elements import as_bits, as_float
from narrowcast_backends.program import Buffer, Program
from narrowcast_backends.target import DeclinedError, Target, Tile
from narrowcast_core.cast import Cast, cdiv
from narrowcast_core.host import Spec, Specs
from narrowcast_core.layout import Layout
from narrowcast_core.numerics import standing
from narrowcast_core.numerics.narrow import BLOCK
from narrowcast_core.ops.step import CODES, WEIGHT, WIDTH, Operands, Step, parameters

_SLACK, _HEADROOM, _SMALLEST, _MANTISSA = map(
    tl.constexpr, (standing.SLACK, standing.HEADROOM, standing.SMALLEST, standing.MANTISSA)
)


@dataclass(frozen=True)
class Held:
    """What the kernel is told of one copy of a weight, when it is compiled."""

    copy: quantize.Copy
    reduction: amax.Reduction | None
    number: int
    entry: int
    """The position of its codes among a parameter's operands."""
    turned: bool
    multiple: int
    """Of the columns in a row of codes."""


@triton.jit
def _begin(table: tl.tensor, records: tl.tensor, count: tl.tensor, SIZES: tl.constexpr) -> tl.tuple:
    """What `batch.find` gives, the settings, and whether there is a step to take."""
    tile, addresses, sizes = batch.find(table, records, count, SIZES)
    k = batch.pointer(addresses + 1, tl.float32, False)
    return tile, addresses, sizes, k, (tl.load(addresses) != 0) & (tl.load(k + SKIP) == 0)


@triton.jit
def step_kernel(
    table: tl.tensor, records: tl.tensor, count: tl.tensor, HOW: tl.constexpr, COLS: tl.constexpr
) -> None:
    tile, addresses, sizes, k, due = _begin(table, records, count, 1)
    if due:
        start = tl.full([1], COLS, tl.int64) * tile
        length = tl.minimum(batch.size(sizes, HOW.aligned) - start, COLS).to(tl.int32)
        adam.update(addresses, k, start, length, COLS, HOW)


@triton.jit
def _run(
    top: tl.tensor, left: tl.tensor, rows: tl.tensor, cols: tl.tensor, ROWS: tl.constexpr
) -> tl.tuple:
    r = top + tl.arange(0, ROWS)
    return r.to(tl.int64) * cols + left, tl.where(r < rows, cols - left, 0)


@triton.jit
def _next_scale(found: tl.tensor, TOP: tl.constexpr) -> tl.tuple:
    """`standing.next_scale`, from an amax and the scale beside it; and whether it has moved."""
    largest, scale = tl.load(found), tl.load(found + 1)
    fits = (largest <= scale * TOP) & ((largest * _SLACK >= scale * TOP) | (largest == 0))
    fits &= scale > 0  # A tensor that was never written has none.
    least = as_bits(tl.maximum(largest * (_HEADROOM / TOP), tl.full([], _SMALLEST, tl.float32)))
    mantissa = as_bits(scale) & _MANTISSA
    moved = as_float(((least - mantissa + _MANTISSA) & ~_MANTISSA) | mantissa)
    return tl.where(fits, scale, moved), ~fits


@triton.jit
def _has_moved(maxima: tl.tensor, sizes: tl.tensor, HELD: tl.constexpr) -> tl.tensor:
    moved = tl.full([], 0, tl.int1)
    if HELD is not None:  # noqa: SIM102 (Triton would look at both sides of an `and`)
        if HELD.copy.cast.delayed:
            found = maxima + tl.load(sizes + 2 + HELD.number)
            moved = _next_scale(found, HELD.copy.cast.element.max)[1]
    return moved


@triton.jit
def _write(
    v: tl.tensor, addresses: tl.tensor, maxima: tl.tensor, sizes: tl.tensor,
    top: tl.tensor, left: tl.tensor, rows: tl.tensor, cols: tl.tensor,
    HELD: tl.constexpr, GATHERS: tl.constexpr, ENCODES: tl.constexpr, ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    """One copy's part in a launch. The one that gathers is the first."""
    COPY: tl.constexpr = HELD.copy
    CAST: tl.constexpr = COPY.cast
    E: tl.constexpr = CAST.element
    REDUCTION: tl.constexpr = HELD.reduction
    if HELD.turned:
        v, top, left, rows, cols = tl.trans(v), left, top, cols, rows
    width, first = tl.cdiv(cols, HELD.multiple) * HELD.multiple, (top == 0) & (left == 0)
    stride = tl.cdiv(cols, HELD.multiple) * 16
    entry, found = addresses + HELD.entry, addresses
    codes = batch.pointer(entry, tl.uint8, ALIGNED)
    to_scales = batch.pointer(entry + 1, tl.uint8 if CAST.byte_scales else tl.float32, False)
    if REDUCTION is not None:
        found = maxima + tl.load(sizes + 2 + HELD.number)
        if GATHERS:
            r, c = top + tl.arange(0, v.shape[0]), left + tl.arange(0, v.shape[1])
            seen = tl.fma(v, 0.0, v) if CAST.delayed else v  # Maxima skip NaN.
            size = rows if REDUCTION.by_row else width
            best = amax.gather(tl.zeros_like(v), seen, found, r, c, size, REDUCTION)
            if not REDUCTION.by_line:
                bits = found.to(tl.pointer_type(tl.int32))
                tl.atomic_max(bits, as_bits(tl.max(best)), sem="relaxed")
    if CAST.delayed:
        if GATHERS:
            standing = tl.load(to_scales)
            tl.store(found + 1, standing, first)  # The second launch cannot read what it replaces.
        else:
            standing = _next_scale(found, E.max)[0]
            tl.store(to_scales, standing, first)
        if ENCODES:
            v = elements.saturate(v, scales.divide(1.0, standing), E, COPY.clamp)
            code = elements.encode(v, None, E, COPY.native)
            quantize.store(code, None, None, codes, None, None, top, left, rows, stride, COPY)
    elif ENCODES:
        code, scale, whole = quantize.encode(v, top, left, rows, stride, None, None, found, 1, COPY)
        quantize.store(code, scale, None, codes, to_scales, None, top, left, rows, stride, COPY)
        if CAST.scale == "nvfp4":
            tl.store(batch.pointer(entry + 2, tl.float32, False), whole, first)


@triton.jit
def _write_copies(
    v: tl.tensor, addresses: tl.tensor, maxima: tl.tensor, sizes: tl.tensor,
    top: tl.tensor, left: tl.tensor, rows: tl.tensor, cols: tl.tensor,
    FIRST: tl.constexpr, SECOND: tl.constexpr,
    GATHERS: tl.constexpr, ENCODES: tl.constexpr, ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    _write(v, addresses, maxima, sizes, top, left, rows, cols, FIRST, GATHERS, ENCODES, ALIGNED)
    if SECOND is not None:
        _write(
            v, addresses, maxima, sizes, top, left, rows, cols, SECOND, GATHERS, ENCODES, ALIGNED
        )


@triton.jit
def step_codes_kernel(
    table: tl.tensor, maxima: tl.tensor, records: tl.tensor, count: tl.tensor,
    HOW: tl.constexpr, FIRST: tl.constexpr, SECOND: tl.constexpr, SPANS: tl.constexpr,
    STRIP: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """A tile that the registers cannot hold is updated in strips, and read back from the cache."""
    tile, addresses, sizes, k, due = _begin(table, records, count, 4)
    if due:
        rows, cols = tl.load(sizes).to(tl.int32), batch.size(sizes + 1, HOW.aligned).to(tl.int32)
        top, left = tiles.corner(tile, cols, ROWS, COLS)
        start, length = _run(top, left, rows, cols, ROWS)
        if STRIP == ROWS:
            v = adam.update(addresses, k, start, length, COLS, HOW)
        else:
            for down in range(0, ROWS, STRIP):
                strip, strip_length = _run(top + down, left, rows, cols, STRIP)
                adam.update(addresses, k, strip, strip_length, COLS, HOW)
            tl.debug_barrier()
            STORED: tl.constexpr = HOW.master
            v = narrow.load(addresses + MASTER, start, length, COLS, STORED)
        _write_copies(
            v, addresses, maxima, sizes, top, left, rows, cols,
            FIRST, SECOND, True, not SPANS, HOW.aligned,
        )  # fmt: skip


@triton.jit
def encode_master_kernel(
    table: tl.tensor, maxima: tl.tensor, records: tl.tensor, count: tl.tensor,
    STORED: tl.constexpr, FIRST: tl.constexpr, SECOND: tl.constexpr, SPANS: tl.constexpr,
    TILES: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    group, addresses, sizes, _, due = _begin(table, records, count, 4)
    if not SPANS:
        due &= _has_moved(maxima, sizes, FIRST) | _has_moved(maxima, sizes, SECOND)
    if due:
        rows, cols = tl.load(sizes).to(tl.int32), batch.size(sizes + 1, STORED.aligned).to(tl.int32)
        end = tl.minimum((group + 1) * TILES, tl.cdiv(rows, ROWS) * tl.cdiv(cols, COLS))
        for tile in range(group * TILES, end):
            top, left = tiles.corner(tile, cols, ROWS, COLS)
            start, length = _run(top, left, rows, cols, ROWS)
            v = narrow.load(addresses + MASTER, start, length, COLS, STORED)
            _write_copies(
                v, addresses, maxima, sizes, top, left, rows, cols,
                FIRST, SECOND, False, True, STORED.aligned,
            )  # fmt: skip


def _held(layout: Layout, target: Target) -> list[Held]:
    def describe(number: int, cast: Cast) -> Held:
        tiles.check_block(cast)
        copy = quantize.Copy.of(cast.standalone(multiplier=True), "float32", target)
        turned = layout.transposed != bool(number)
        reduction = amax.reduction(cast.standalone())
        return Held(copy, reduction, number, CODES + 3 * number, turned, cast.width(1))

    return [describe(number, cast) for number, cast in enumerate(layout.casts())]


def _tile(copies: list[Held], target: Target) -> Tile:
    """Square if a copy is transposed, so that both are written in long pieces."""
    tile = batch.tile(target, 64 if any(held.turned for held in copies) else 32)
    blocks = [held.copy.cast.block[:: -1 if held.turned else 1] for held in copies]
    rows, cols = map(max, zip(tile[:2], *blocks, strict=True))
    large = target.tiles.quantize_large
    return tile._replace(registers=large.registers) if (rows, cols) == tile[:2] else large


def _maxima(held: Held, rows: int, cols: int) -> int:
    """How many numbers one launch leaves for the next."""
    rows, cols = (cols, rows) if held.turned else (rows, cols)
    how, cast = held.reduction, held.copy.cast
    return 0 if how is None else rows if how.by_row else cast.width(cols) if how.by_col else 2


def _append_codes(
    program: Program, table: Buffer, layout: Layout, kinds: dict[Update, list[int]], target: Target
) -> None:
    copies, total = _held(layout, target), 0
    tile, launches = _tile(copies, target), []
    for how, positions in kinds.items():
        tensors = []
        for position in positions:
            p = Operands(*program.operands[position : position + WIDTH])
            (rows, cols), offsets = p.grad.shape, [0, 0]
            if cols % BLOCK and (p.master_scale or p.moment_scale or p.square_scale):
                raise DeclinedError(
                    f"float16 and FP8 state needs a quantized weight whose width is a multiple "
                    f"of {BLOCK}; got {cols}"
                )
            for held in copies:
                offsets[held.number], total = total, total + _maxima(held, rows, cols)
            tensors.append((tiles.count(rows, cols, tile), position, rows, cols, *offsets))
        launches.append((how, tensors))
    maxima = program.allocate(Spec((total,), "float32")) if total else None
    amax.append_zeros(program, (maxima, total))
    spans = any(cast.amax_block for cast in layout.casts())
    shared: dict[str, object] = {"table": table, "maxima": maxima, "SPANS": spans}
    shared |= {"FIRST": copies[0], "SECOND": copies[1] if copies[1:] else None}
    shared |= {"ROWS": tile.rows, "COLS": tile.cols}
    # Under a delayed scale, the second launch's programs mostly return at once: so few are best.
    strip, group = min(tile.rows, batch.ELEMENTS // tile.cols), 4 if spans else 64
    for how, tensors in launches:
        programs, where = batch.enlist(program, tensors)
        program.launch(step_codes_kernel, programs, tile, **shared, **where, HOW=how, STRIP=strip)
        if total:
            programs, where = batch.enlist(program, [(cdiv(n, group), *x) for n, *x in tensors])
            own = {"STORED": how.master, "TILES": group}
            program.launch(encode_master_kernel, programs, tile, **shared, **where, **own)


def lower(op: Step, specs: Specs, target: Target) -> Program:
    """A parameter whose gradient has the address 0 is left as it is."""
    program, kinds = Program(specs), defaultdict(list)
    table, shapes = batch.begin(program), {}
    for i, p in enumerate(parameters(specs)):
        kinds[Update.of(op, p, target)].append(i * WIDTH)
        shapes[i * WIDTH] = p.grad.shape
    if op.layout:
        _append_codes(program, table, op.layout, kinds, target)
    else:
        tile = batch.tile(target, 1, batch.ELEMENTS // 2)  # Twice as many programs are resident.
        for how, positions in kinds.items():
            tensors = [(cdiv(shapes[i][0], tile.cols), i, shapes[i][0]) for i in positions]
            programs, where = batch.enlist(program, tensors)
            constants = {"HOW": how, "COLS": tile.cols}
            program.launch(step_kernel, programs, tile, table=table, **where, **constants)
    inputs = program.inputs()
    return program.returning(*(x if i % WIDTH >= WEIGHT else None for i, x in enumerate(inputs)))
