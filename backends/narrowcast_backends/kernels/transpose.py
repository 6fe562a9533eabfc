"""Transposes codes and their square blocks' scales: one byte read and one written for each."""

import triton
import triton.language as tl

from narrowcast_backends.kernels import elements, tiles
from narrowcast_backends.program import Program, Width
from narrowcast_backends.target import Target, Tile
from narrowcast_core.host import Specs
from narrowcast_core.ops.transpose import Transpose

TILE = Tile(128, 128, 8)
_SCALES = tl.constexpr(256)


@triton.jit
def turn(
    tile: tl.tensor, count: tl.tensor,
    codes: tl.tensor, scale: tl.tensor, codes_t: tl.tensor, scale_t: tl.tensor,
    rows: tl.tensor, cols: tl.tensor, stride: tl.tensor, stride_t: tl.tensor,
    down: tl.tensor, across: tl.tensor, across_t: tl.tensor, scales_t: tl.tensor,
    PER_BYTE: tl.constexpr, SIDE: tl.constexpr,
) -> None:  # fmt: skip
    """One of `count` tiles. Scales `[down, across]` become `scales_t` in rows of `across_t`."""
    top, left = tiles.corner(tile, cols, SIDE, SIDE)
    lines, run = tl.arange(0, SIDE), tl.arange(0, SIDE // PER_BYTE)
    pointers, inside = tiles.address(codes, top + lines, left // PER_BYTE + run, rows, stride)
    code = tl.load(pointers, inside, 0)
    turned = elements.pack(tl.trans(elements.unpack(code))) if PER_BYTE == 2 else tl.trans(code)
    pointers, inside = tiles.address(codes_t, left + lines, top // PER_BYTE + run, cols, stride_t)
    tl.store(pointers, turned, inside)
    if scale_t is not None:
        for start in range(tile * _SCALES, scales_t, count * _SCALES):
            i = start + tl.arange(0, _SCALES)
            r, c = i % across_t, i // across_t
            each = tl.load(scale + r * across + c, (i < scales_t) & (r < down), 0)
            tl.store(scale_t + i, each, i < scales_t)


@triton.jit
def transpose_kernel(
    codes: tl.tensor, scale: tl.tensor, codes_t: tl.tensor, scale_t: tl.tensor,
    rows: tl.tensor, cols: tl.tensor, stride: tl.tensor, stride_t: tl.tensor,
    down: tl.tensor, across: tl.tensor, across_t: tl.tensor, scales_t: tl.tensor,
    PER_BYTE: tl.constexpr, SIDE: tl.constexpr,
) -> None:  # fmt: skip
    turn(
        tl.program_id(0), tl.num_programs(0), codes, scale, codes_t, scale_t,
        rows, cols, stride, stride_t, down, across, across_t, scales_t, PER_BYTE, SIDE,
    )  # fmt: skip


def sizes(op: Transpose, specs: Specs) -> dict[str, int]:
    """Those of `turn`, and its constants."""
    codes, scale, codes_t, *turned = filter(None, (*specs, *op.infer(specs)))
    (rows, stride), (cols, stride_t) = codes.shape, codes_t.shape
    (down, across), (down_t, across_t) = scale.shape, (*turned, scale)[0].shape
    return {
        "rows": rows,
        "cols": cols,
        "stride": Width(stride),
        "stride_t": Width(stride_t),
        "down": down,
        "across": across,
        "across_t": across_t,
        "scales_t": down_t * across_t,
        "PER_BYTE": 8 // op.cast.element.bits,
        "SIDE": TILE.rows,
    }


def lower(op: Transpose, specs: Specs, target: Target) -> Program:
    program, found = Program(specs), sizes(op, specs)
    codes, scale = program.inputs()
    codes_t, scale_t = (spec and program.allocate(spec) for spec in op.infer(specs))
    buffers = {"codes": codes, "scale": scale_t and scale, "codes_t": codes_t, "scale_t": scale_t}
    count = tiles.count(found["rows"], found["cols"], TILE)
    program.launch(transpose_kernel, count, TILE, **buffers, **found)
    return program.returning(codes_t, scale_t)
