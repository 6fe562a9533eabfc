"""One kernel for every Cast: it reads a tile once, and writes the codes of both copies."""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from narrowcast_backends.kernels import (
    amax,
    elements,
    hadamard,
    noise,
    prologue,
    scales,
    sums,
    tiles,
)
from narrowcast_backends.kernels.elements import as_bits
from narrowcast_backends.kernels.scales import AMAX
from narrowcast_backends.program import Buffer, Program, Width
from narrowcast_backends.target import Target, Tile
from narrowcast_core.arranged import TILE_ROWS
from narrowcast_core.cast import Cast, cdiv, round_up
from narrowcast_core.host import Specs
from narrowcast_core.numerics.noise import NO_GAPS, Gaps
from narrowcast_core.numerics.scales import multiplier_limit
from narrowcast_core.ops.quantize import SUMS, Quantize

RESULTS = "codes", "scale", "tensor_scale", "codes_t", "scale_t", "tensor_scale_t"
_PARTIALS = tl.constexpr(amax.PARTIALS)


@dataclass(frozen=True)
class Copy:
    """What the kernel is told of one copy, when it is compiled."""

    cast: Cast
    number: int
    slot: int
    limit: float
    native: Any
    clamp: bool
    gaps: Gaps

    @staticmethod
    def of(
        cast: Cast, dtype: str, target: Target, number: int = 0, slot: int = 0, gaps: Gaps = NO_GAPS
    ) -> "Copy":
        native = elements.triton_type(cast.format) if cast.format in target.converts else None
        clamp = cast.stochastic or not (native and target.saturates)
        slot = slot if cast.stochastic else 0
        return Copy(cast, number, slot, multiplier_limit(cast, dtype), native, clamp, gaps)


@triton.jit
def _whole_amax(found: tl.tensor, partials: tl.tensor) -> tl.tensor:
    each = tl.arange(0, _PARTIALS)
    return tl.max(tl.load(found + each, each < partials, 0.0))


@triton.jit
def encode(
    v: tl.tensor, top: tl.tensor, left: tl.tensor, rows: tl.tensor, stride: tl.tensor,
    row: tl.tensor, key: tl.tensor, found: tl.tensor, partials: tl.tensor, COPY: tl.constexpr,
    origin: tl.tensor = None,
) -> tl.tuple:  # fmt: skip
    """A tile's codes, its scales as a matrix, and the tensor scale.

    For the random numbers, `origin` more rows of the first copy come before the matrix.
    """
    CAST: tl.constexpr = COPY.cast
    E: tl.constexpr = CAST.element
    HADAMARD: tl.constexpr = CAST.hadamard
    ROWS: tl.constexpr = v.shape[0]
    COLS: tl.constexpr = v.shape[1]
    r, c = top + tl.arange(0, ROWS), left + tl.arange(0, COLS)
    v = hadamard.rotate(v, HADAMARD)
    whole, tensor_s = tl.zeros([], tl.float32), tl.full([], 1.0, tl.float32)
    if CAST.scale == "nvfp4" or (CAST.block[0] + CAST.block[1] == 0 and not CAST.delayed):
        whole = _whole_amax(found, partials)
    if CAST.scale == "nvfp4":
        tensor_s = scales.nvfp4_multiplier(whole)

    if CAST.block[0] + CAST.block[1] == 0:
        if CAST.delayed:
            s = scales.current_multiplier(row, E.max) if found is None else tl.load(found)
            scale = scales.divide(1.0, s)
        else:
            s, scale = scales.from_amax(whole, tensor_s, CAST, COPY.limit)
        v, scale = elements.saturate(v, s, E, COPY.clamp), tl.full([1, 1], scale, tl.float32)
    elif CAST.block[0] + CAST.block[1] == 1:
        if CAST.block[0] == 1:
            line = tl.load(found + r, r < rows, 0.0)[:, None]
        else:
            line = tl.load(found + c, c < stride * (8 // E.bits), 0.0)[None, :]
        s, scale = scales.from_amax(line, tensor_s, CAST, COPY.limit)
        v = elements.saturate(v, s, E, COPY.clamp)
    else:
        HIGH: tl.constexpr = CAST.block[0]
        WIDE: tl.constexpr = CAST.block[1]
        blocks = tl.reshape(v, [ROWS // HIGH, HIGH, COLS // WIDE, WIDE])
        best = tl.max(tl.max(amax.magnitude(blocks, CAST.packed), 3), 1)
        s, scale = scales.from_amax(best, tensor_s, CAST, COPY.limit)
        v = tl.reshape(elements.saturate(blocks, s[:, None, :, None], E, COPY.clamp), [ROWS, COLS])

    if CAST.stochastic:
        if origin is not None:
            r, c = r + origin * (1 - COPY.number), c + origin * COPY.number
        code = elements.encode(v, noise.uniform(key, r, c, COPY), E, None)
    else:
        code = elements.encode(v, None, E, COPY.native)
    return code, scale, scales.divide(1.0, tensor_s)


@triton.jit
def store(
    code: tl.tensor, scale: tl.tensor, tensor_scale: tl.tensor,
    to_codes: tl.tensor, to_scales: tl.tensor, to_tensor_scale: tl.tensor,
    top: tl.tensor, left: tl.tensor, rows: tl.tensor, stride: tl.tensor, COPY: tl.constexpr,
) -> None:  # fmt: skip
    """`stride` is the bytes in a row of codes."""
    CAST: tl.constexpr = COPY.cast
    PER_BYTE: tl.constexpr = 8 // CAST.element.bits
    if CAST.packed:
        code = elements.pack(code)
    r, c = top + tl.arange(0, code.shape[0]), left // PER_BYTE + tl.arange(0, code.shape[1])
    pointers, inside = tiles.address(to_codes, r, c, rows, stride)
    tl.store(pointers, code, inside)
    if to_scales is not None:
        i = scales.block_of(top, CAST.block[0]) + tl.arange(0, scale.shape[0])[:, None]
        j = scales.block_of(left, CAST.block[1]) + tl.arange(0, scale.shape[1])[None, :]
        where, exists = scales.address(to_scales, i, j, rows, stride * PER_BYTE, CAST)
        # Of the tiles that share a scale, the first writes it.
        if CAST.block[0] == 0:
            exists &= i + top == 0
        if CAST.block[1] == 0:
            exists &= j + left == 0
        tl.store(where, scale, exists)
    if to_tensor_scale is not None:
        tl.store(to_tensor_scale, tensor_scale, top + left == 0)


@triton.jit
def _leave_note(
    note: tl.tensor, row: tl.tensor, found: tl.tensor, partials: tl.tensor,
    top: tl.tensor, left: tl.tensor, r: tl.tensor, c: tl.tensor, size: tl.tensor,
    COPY: tl.constexpr,
) -> None:  # fmt: skip
    """What a deferred copy's scales will come from. `size` is how many values that is."""
    CAST: tl.constexpr = COPY.cast
    if CAST.delayed:
        tl.store(note, scales.current_multiplier(row, CAST.element.max), top + left == 0)
    elif CAST.scale == "nvfp4" or CAST.block[0] + CAST.block[1] == 0:
        tl.store(note, _whole_amax(found, partials), top + left == 0)
    else:
        index = r if CAST.block[0] == 1 else c
        mask = (index < size) & ((left if CAST.block[0] == 1 else top) == 0)
        tl.store(note + index, tl.load(found + index, mask), mask)


@triton.jit
def finite_size(v: tl.tensor) -> tl.tensor:
    """An infinity becomes NaN, which maxima skip."""
    return tl.abs(tl.fma(v, 0.0, v))


@triton.jit
def record(row: tl.tensor, sizes: tl.tensor) -> None:
    """Raises the amax in a row of delayed state."""
    seen = tl.maximum(tl.max(sizes), 0.0)
    tl.atomic_max((row + AMAX).to(tl.pointer_type(tl.int32)), as_bits(seen), sem="relaxed")


@triton.jit
def write(
    v: tl.tensor, top: tl.tensor, left: tl.tensor, rows: tl.tensor, cols: tl.tensor,
    row: tl.tensor, key: tl.tensor, origin: tl.tensor,
    found: tl.tensor, found_t: tl.tensor, partials: tl.tensor,
    codes: tl.tensor, scale: tl.tensor, tensor_scale: tl.tensor,
    codes_t: tl.tensor, scale_t: tl.tensor, tensor_scale_t: tl.tensor,
    stride: tl.tensor, stride_t: tl.tensor,
    FIRST: tl.constexpr, SECOND: tl.constexpr, MIRRORED: tl.constexpr,
) -> None:  # fmt: skip
    """Both copies of a tile, and its amax, if there is a `row` of delayed state.

    A copy with a scale but no codes is deferred: that is its note, and its stride the size.
    """
    r, c = top + tl.arange(0, v.shape[0]), left + tl.arange(0, v.shape[1])
    if codes is not None:
        code, block, whole = encode(
            v, top, left, rows, stride, row, key, found, partials, FIRST, origin
        )
        store(code, block, whole, codes, scale, tensor_scale, top, left, rows, stride, FIRST)
    elif scale is not None:
        _leave_note(scale, row, found, partials, top, left, r, c, stride, FIRST)
    if codes_t is not None:
        if MIRRORED:
            code_t, block_t, whole_t = tl.trans(code), tl.trans(block), whole
        else:
            code_t, block_t, whole_t = encode(
                tl.trans(v), left, top, cols, stride_t, row, key, found_t, partials, SECOND, origin
            )
        store(
            code_t, block_t, whole_t, codes_t, scale_t, tensor_scale_t,
            left, top, cols, stride_t, SECOND,
        )  # fmt: skip
    elif scale_t is not None:
        _leave_note(scale_t, row, found_t, partials, left, top, c, r, stride_t, SECOND)
    if row is not None:
        record(row, finite_size(v))


@triton.jit
def quantize_kernel(
    x: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor,
    state: tl.tensor, key: tl.tensor, found: tl.tensor, found_t: tl.tensor,
    codes: tl.tensor, scale: tl.tensor, tensor_scale: tl.tensor,
    codes_t: tl.tensor, scale_t: tl.tensor, tensor_scale_t: tl.tensor, partial_sums: tl.tensor,
    rows: tl.tensor, cols: tl.tensor, half: tl.tensor, stride: tl.tensor, stride_t: tl.tensor,
    partials: tl.tensor, state_offset: tl.tensor,
    FORMULA: tl.constexpr, FIRST: tl.constexpr, SECOND: tl.constexpr, MIRRORED: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, COVER: tl.constexpr,
) -> None:  # fmt: skip
    """The tiles cover a multiple of `COVER` each way, so as to zero swizzled scales' padding."""
    top, left = tiles.corner(tl.program_id(0), tl.cdiv(cols, COVER) * COVER, ROWS, COLS)
    r, c = top + tl.arange(0, ROWS), left + tl.arange(0, COLS)
    v = prologue.load(x, x1, x2, x3, r, c, rows, cols, half, FORMULA)
    sums.leave(partial_sums, top // ROWS, c, cols, v)
    if state is not None:
        state += state_offset
    write(
        v, top, left, rows, cols, state, key, None, found, found_t, partials,
        codes, scale, tensor_scale, codes_t, scale_t, tensor_scale_t, stride, stride_t,
        FIRST, SECOND, MIRRORED,
    )  # fmt: skip


def choose_tile(op: Quantize, target: Target) -> Tile:
    rows, cols = op.written
    high, wide = rows.block if rows else (0, 0)
    wide_t, high_t = cols.block if cols else (0, 0)
    high, wide, tile = max(high, high_t), max(wide, wide_t), target.tiles.quantize
    if any(cast and (cast.packed or cast.hadamard or cast.stochastic) for cast in op.written):
        tile = target.tiles.quantize_heavy
        return tile._replace(rows=max(tile.rows, high), cols=max(tile.cols, wide))
    return tile if high <= tile.rows and wide <= tile.cols else target.tiles.quantize_large


def _stride(codes: Buffer | None, note: Buffer | None) -> Width:
    return Width(codes.spec.shape[1] if codes else max(note.spec.shape) if note else 0)


def lower(op: Quantize, specs: Specs, target: Target) -> Program:
    for cast in op.casts:
        tiles.check_block(cast)
    program = Program(specs)
    x, state, key, *rest = program.inputs()
    source, found = prologue.Source.of(op.prologue, (x, *rest[2:])), rest[:2]
    if not any(found):
        found = amax.append(program, op.amax, source, target)
    wholes = zip(found, op.amax.blocks, strict=True)
    partials = max((b.spec.shape[0] for b, block in wholes if b and block == (0, 0)), default=0)

    # One scale a tensor serves both copies, which saves the host an allocation.
    one_scale = op.mirrored and op.casts[0].block == (0, 0)
    results = op.infer(specs)
    out = [spec and program.allocate(spec) for spec in results[:4]]
    out += [None, None] if one_scale else [spec and program.allocate(spec) for spec in results[4:6]]

    cover = TILE_ROWS if any(cast and cast.swizzled for cast in op.written) else 1
    rows, cols = (round_up(size, cover) for size in source.spec.shape)
    tile, state = choose_tile(op, target), state if op.delayed_max else None
    partial_sums = sums.begin(program, results[SUMS], cdiv(rows, tile.rows))
    program.launch(
        quantize_kernel,
        tiles.count(rows, cols, tile),
        tile,
        **source.arguments,
        state=state,
        key=key if op.stochastic else None,
        found=found[0],
        found_t=found[1],
        **dict(zip(RESULTS, out, strict=True)),
        partial_sums=partial_sums,
        stride=_stride(*out[:2]),
        stride_t=_stride(*out[3:5]),
        partials=partials,
        state_offset=op.row * state.spec.shape[1] if state else 0,
        FIRST=op.rows and Copy.of(op.rows, source.spec.dtype, target, 0, op.slot, op.gaps),
        SECOND=op.cols and Copy.of(op.cols, source.spec.dtype, target, 1, op.slot, op.gaps),
        MIRRORED=op.mirrored,
        ROWS=tile.rows,
        COLS=tile.cols,
        COVER=cover,
    )
    total = sums.finish(program, results[SUMS], partial_sums)
    return program.returning(*out[:4], out[1] if one_scale else out[4], out[5], state, total)
