"""Attention's operands, to codes and back. A program takes the tokens that share a scale."""

from typing import Any

import triton
import triton.language as tl

from narrowcast_backends.kernels import elements, scales, tiles
from narrowcast_backends.kernels.quantize import Copy
from narrowcast_backends.program import Buffer, Program, Width
from narrowcast_backends.target import DeclinedError, Target, Tile
from narrowcast_core.attention.fp8 import MAX_SIZE
from narrowcast_core.cast import cdiv
from narrowcast_core.host import Specs
from narrowcast_core.ops import attention
from narrowcast_core.ops.attention import DequantizeHeads, QuantizeHeads

BLOCK = tl.constexpr(attention.BLOCK)


@triton.jit
def address(
    x: tl.tensor, head: tl.tensor, r: tl.tensor, c: tl.tensor,
    batch: tl.tensor, heads: tl.tensor, tokens: tl.tensor,
    SIZE: tl.constexpr, SEQUENCE_FIRST: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Of a head's tokens `r` in high precision. `head` counts through the whole batch."""
    if SEQUENCE_FIRST:
        row = r.to(tl.int64) * batch * heads + head
    else:
        row = ((head // heads).to(tl.int64) * tokens + r) * heads + head % heads
    return x + row[:, None] * SIZE + c[None, :], tiles.inside(r, c, tokens, SIZE)


@triton.jit
def _place(heads: tl.tensor, tokens: tl.tensor, COLS: tl.constexpr) -> tl.tuple:
    """The head, where its scale is, the tokens and the channels. Neighbours share rows."""
    program, count = tl.program_id(0), tl.cdiv(tokens, BLOCK)
    block = program // heads % count
    head = program // (heads * count) * heads + program % heads
    return head, head * count + block, block * BLOCK + tl.arange(0, BLOCK), tl.arange(0, COLS)


@triton.jit
def _codes(
    codes: tl.tensor, head: tl.tensor, r: tl.tensor, c: tl.tensor, rows: tl.tensor, cols: tl.tensor
) -> tl.tuple:
    return tiles.address(codes + head.to(tl.int64) * rows * cols, r, c, rows, cols)


@triton.jit
def quantize_heads_kernel(
    x: tl.tensor, codes: tl.tensor, scale: tl.tensor,
    batch: tl.tensor, heads: tl.tensor, tokens: tl.tensor, width: tl.tensor,
    COPY: tl.constexpr, SIZE: tl.constexpr, COLS: tl.constexpr,
    TRANSPOSED: tl.constexpr, SEQUENCE_FIRST: tl.constexpr,
) -> None:  # fmt: skip
    CAST: tl.constexpr = COPY.cast
    E: tl.constexpr = CAST.element
    head, block, r, c = _place(heads, tokens, COLS)
    pointers, inside = address(x, head, r, c, batch, heads, tokens, SIZE, SEQUENCE_FIRST)
    v = tl.load(pointers, inside, 0.0).to(tl.float32)
    s, inverse = scales.from_amax(tl.max(tl.abs(v)), None, CAST, COPY.limit)
    code = elements.encode(elements.saturate(v, s, E, COPY.clamp), None, E, COPY.native)
    if TRANSPOSED:
        to, exists = _codes(codes, head, c, r, SIZE, width)
        tl.store(to, tl.trans(code), exists)
    else:
        to, exists = _codes(codes, head, r, c, tokens, width)
        tl.store(to, code, exists)
    tl.store(scale + block, inverse)


@triton.jit
def dequantize_heads_kernel(
    codes: tl.tensor, scale: tl.tensor, out: tl.tensor, heads: tl.tensor, tokens: tl.tensor,
    E: tl.constexpr, SIZE: tl.constexpr, COLS: tl.constexpr, TRANSPOSED: tl.constexpr,
) -> None:  # fmt: skip
    head, block, r, c = _place(heads, tokens, COLS)
    if TRANSPOSED:
        pointers, exists = _codes(codes, head, c, r, SIZE, tokens)
        code = tl.trans(tl.load(pointers, exists, 0))
    else:
        pointers, exists = _codes(codes, head, r, c, tokens, SIZE)
        code = tl.load(pointers, exists, 0)
    v = elements.decode(code, E) * tl.load(scale + block)
    to, inside = address(out, head, r, c, None, heads, tokens, SIZE, False)
    tl.store(to, v.to(out.dtype.element_ty), inside)


def columns(size: int) -> int:
    """Those of a tile that holds a head. An FP8 matrix instruction sums 32 at least."""
    if size > MAX_SIZE:
        raise DeclinedError(f"its heads are at most {MAX_SIZE} wide, not {size}")
    return max(32, 1 << (size - 1).bit_length())


def allocate(program: Program, specs: Specs) -> list[Buffer]:
    return [program.allocate(spec) for spec in specs if spec]


def _launch(
    program: Program, kernel: Any, target: Target, shape: tuple[int, ...], **arguments: Any
) -> None:
    """`shape` is the batch, the tokens, the heads and the size."""
    b, tokens, h, size = shape
    tile = Tile(attention.BLOCK, columns(size), target.tiles.quantize_large.warps)
    programs = b * h * cdiv(tokens, tile.rows)
    program.launch(
        kernel, programs, tile, heads=h, tokens=tokens, SIZE=size, COLS=tile.cols, **arguments
    )


def lower_quantize(op: QuantizeHeads, specs: Specs, target: Target) -> Program:
    program = Program(specs)
    (x,) = filter(None, program.inputs())
    codes, scale = allocate(program, op.infer(specs))
    b, h, _, width = codes.spec.shape
    _launch(
        program,
        quantize_heads_kernel,
        target,
        (b, x.spec.shape[not op.sequence_first], h, x.spec.shape[3]),
        x=x,
        codes=codes,
        scale=scale,
        batch=b,
        width=Width(width),
        COPY=Copy.of(op.cast, x.spec.dtype, target),
        TRANSPOSED=op.transposed,
        SEQUENCE_FIRST=op.sequence_first,
    )
    return program.returning(codes, scale)


def lower_dequantize(op: DequantizeHeads, specs: Specs, target: Target) -> Program:
    program = Program(specs)
    (codes, scale), (out,) = program.inputs(), allocate(program, op.infer(specs))
    b, tokens, h, size = out.spec.shape
    _launch(
        program,
        dequantize_heads_kernel,
        target,
        (b, Width(tokens) if op.transposed else tokens, h, size),
        codes=codes,
        scale=scale,
        out=out,
        E=op.cast.element,
        TRANSPOSED=op.transposed,
    )
    return program.returning(out)
