"""From codes and scales back to high precision."""

from collections.abc import Sequence

import triton
import triton.language as tl

from narrowcast_backends.kernels import elements, hadamard, scales, tiles
from narrowcast_backends.program import Buffer, Program, Width
from narrowcast_backends.target import Target
from narrowcast_core.host import Spec, Specs
from narrowcast_core.ops.dequantize import Dequantize


@triton.jit
def load_values(
    codes: tl.tensor, r: tl.tensor, left: tl.tensor, rows: tl.tensor, stride: tl.tensor,
    COLS: tl.constexpr, CAST: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Decoded, unscaled elements. `stride` is the bytes in a row of codes."""
    E: tl.constexpr = CAST.element
    PER_BYTE: tl.constexpr = 8 // E.bits
    c = left // PER_BYTE + tl.arange(0, COLS // PER_BYTE)
    pointers, inside = tiles.address(codes, r, c, rows, stride)
    code = tl.load(pointers, inside, 0)
    if CAST.packed:
        code = elements.unpack(code)
    return elements.decode(code, E)


@triton.jit
def apply_scales(
    v: tl.tensor, scale: tl.tensor, r: tl.tensor, left: tl.tensor, rows: tl.tensor,
    stride: tl.tensor, CAST: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    ROWS: tl.constexpr = v.shape[0]
    COLS: tl.constexpr = v.shape[1]
    RUN: tl.constexpr = COLS if CAST.block[1] == 0 or CAST.block[1] > COLS else CAST.block[1]
    i = scales.block_of(r, CAST.block[0])[:, None]
    j = scales.block_of(left, CAST.block[1]) + tl.arange(0, COLS // RUN)[None, :]
    pointers, exists = scales.address(scale, i, j, rows, stride * (8 // CAST.element.bits), CAST)
    each = scales.decode(tl.load(pointers, exists, 0), CAST)
    return tl.reshape(tl.reshape(v, [ROWS, COLS // RUN, RUN]) * each[:, :, None], [ROWS, COLS])


@triton.jit
def restore(
    codes: tl.tensor, scale: tl.tensor, tensor_scale: tl.tensor, r: tl.tensor, left: tl.tensor,
    rows: tl.tensor, stride: tl.tensor, COLS: tl.constexpr, CAST: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    HADAMARD: tl.constexpr = CAST.hadamard
    v = apply_scales(
        load_values(codes, r, left, rows, stride, COLS, CAST), scale, r, left, rows, stride, CAST
    )
    if tensor_scale is not None:
        v *= tl.load(tensor_scale)
    return hadamard.unrotate(v, HADAMARD)


@triton.jit
def dequantize_kernel(
    codes: tl.tensor, scale: tl.tensor, tensor_scale: tl.tensor, out: tl.tensor,
    rows: tl.tensor, stride: tl.tensor, CAST: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    width = stride * (8 // CAST.element.bits)
    top, left = tiles.corner(tl.program_id(0), width, ROWS, COLS)
    r = top + tl.arange(0, ROWS)
    v = restore(codes, scale, tensor_scale, r, left, rows, stride, COLS, CAST)
    tiles.store(out, r, left + tl.arange(0, COLS), rows, width, v)


def append(
    program: Program, op: Dequantize, stored: Sequence[Buffer | None], target: Target
) -> Buffer:
    tiles.check_block(op.cast)
    codes, tile = stored[0], target.tiles.dequantize
    assert codes
    rows, width = op.cast.extent(codes.spec)
    out = program.allocate(Spec((rows, width), op.dtype))
    program.launch(
        dequantize_kernel,
        tiles.count(rows, width, tile),
        tile,
        **dict(zip(("codes", "scale", "tensor_scale"), stored, strict=True)),
        out=out,
        rows=rows,
        stride=Width(codes.spec.shape[1]),
        CAST=op.cast,
        ROWS=tile.rows,
        COLS=tile.cols,
    )
    return out


def lower(op: Dequantize, specs: Specs, target: Target) -> Program:
    program = Program(specs)
    return program.returning(append(program, op, program.inputs(), target))
