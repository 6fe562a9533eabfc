"""Dequantizing a stack, and transposing its members."""

import triton
import triton.language as tl

from narrowcast_backends.kernels import dequantize, tiles, transpose
from narrowcast_backends.kernels.grouped import stacks
from narrowcast_backends.kernels.grouped.slabs import read
from narrowcast_backends.kernels.matmul import Side
from narrowcast_backends.program import Program, Width
from narrowcast_backends.target import Target
from narrowcast_core.host import Specs
from narrowcast_core.ops.grouped.codes import GroupedDequantize, GroupedTranspose
from narrowcast_core.ops.grouped.slabs import length
from narrowcast_core.ops.grouped.stacks import members
from narrowcast_core.ops.op import check_stored


@triton.jit
def grouped_dequantize_kernel(
    codes: tl.tensor, scale: tl.tensor, tensor_scale: tl.tensor, slabs: tl.tensor, out: tl.tensor,
    groups: tl.tensor, rows: tl.tensor, cols: tl.tensor, stride: tl.tensor,
    COPY: tl.constexpr, ENTRY: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    each = tl.cdiv(rows, ROWS) * tl.cdiv(cols, COLS)
    member = tl.program_id(0) // each
    top, left = tiles.corner(tl.program_id(0) % each, cols, ROWS, COLS)
    r, c = top + tl.arange(0, ROWS), left + tl.arange(0, COLS)
    codes = stacks.codes(codes, member, rows, stride, ENTRY)
    scale = stacks.scales(scale, member, rows, stride, COPY, ENTRY)
    if tensor_scale is not None:
        tensor_scale = stacks.tensor_scale(tensor_scale, member, ENTRY)
    CAST: tl.constexpr = COPY.cast
    v = dequantize.restore(codes, scale, tensor_scale, r, left, rows, stride, COLS, CAST)
    if slabs is None:
        tiles.store(stacks.codes(out, member, rows, cols), r, c, rows, cols, v)
    else:
        group, start, end, _ = read(slabs, member)
        tiles.store(out, start + r, c, end, cols, tl.where(group < groups, v, 0.0))


@triton.jit
def grouped_transpose_kernel(
    codes: tl.tensor, scale: tl.tensor, tensor_scale: tl.tensor,
    codes_t: tl.tensor, scale_t: tl.tensor, tensor_scale_t: tl.tensor,
    rows: tl.tensor, cols: tl.tensor, stride: tl.tensor, stride_t: tl.tensor,
    down: tl.tensor, across: tl.tensor, across_t: tl.tensor, scales_t: tl.tensor,
    COPY: tl.constexpr, ENTRY: tl.constexpr, PER_BYTE: tl.constexpr, SIDE: tl.constexpr,
) -> None:  # fmt: skip
    each = tl.cdiv(rows, SIDE) * tl.cdiv(cols, SIDE)
    member, tile = tl.program_id(0) // each, tl.program_id(0) % each
    transpose.turn(
        tile, each,
        stacks.codes(codes, member, rows, stride, ENTRY),
        stacks.scales(scale, member, rows, stride, COPY, ENTRY),
        stacks.codes(codes_t, member, cols, stride_t), stacks.member(scale_t, member, scales_t),
        rows, cols, stride, stride_t, down, across, across_t, scales_t, PER_BYTE, SIDE,
    )  # fmt: skip
    if tensor_scale is not None:
        whole = tl.load(stacks.tensor_scale(tensor_scale, member, ENTRY))
        tl.store(tensor_scale_t + member, whole, tile == 0)


def lower_dequantize(op: GroupedDequantize, specs: Specs, target: Target) -> Program:
    cast, program, tile = op.each.cast, Program(specs), target.tiles.dequantize
    tiles.check_block(cast)
    (codes, scale, tensor_scale), entry = stacks.operands(program, 0, -3)
    count, one = members(specs[:-3])
    rows, width = check_stored("the stack to dequantize", cast, one)
    (out,) = (spec and program.allocate(spec) for spec in op.infer(specs))
    program.launch(
        grouped_dequantize_kernel,
        count * tiles.count(rows, op.cols, tile),
        tile,
        codes=codes,
        scale=scale,
        tensor_scale=tensor_scale,
        slabs=program.inputs()[-3],
        out=out,
        groups=length(specs[-2]) if specs[-2] else count,
        rows=rows,
        cols=Width(op.cols),
        stride=Width(width * cast.element.bits // 8),
        COPY=Side(cast, None),
        ENTRY=entry,
        ROWS=tile.rows,
        COLS=tile.cols,
    )
    return program.returning(out)


def lower_transpose(op: GroupedTranspose, specs: Specs, target: Target) -> Program:
    program, (count, one) = Program(specs), members(specs)
    given, entry = stacks.operands(program, 0)
    out = [spec and program.allocate(spec) for spec in op.infer(specs)]
    sizes, names = transpose.sizes(op.each, one[:2]), ("codes", "scale", "tensor_scale")
    program.launch(
        grouped_transpose_kernel,
        count * tiles.count(sizes["rows"], sizes["cols"], transpose.TILE),
        transpose.TILE,
        **dict(zip((*names, *(f"{name}_t" for name in names)), given + out, strict=True)),
        **sizes,
        COPY=Side(op.each.cast, None),
        ENTRY=entry,
    )
    return program.returning(*out)
