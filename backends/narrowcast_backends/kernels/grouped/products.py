"""The grouped products, a launch each. A tile of rows lies in one slab, and so has one weight.

Without `A` and `B`, the operands are plain values, which are read where they lie.
"""

from typing import Any

import triton
import triton.language as tl

from narrowcast_backends.kernels import matmul, tiles
from narrowcast_backends.kernels.grouped import stacks
from narrowcast_backends.kernels.grouped.slabs import SLAB, read, span
from narrowcast_backends.program import Buffer, Program, Width
from narrowcast_backends.target import Target, Tile
from narrowcast_core.host import Spec, Specs
from narrowcast_core.ops.grouped import slabs as core
from narrowcast_core.ops.grouped.products import INTO, WEIGHTS, GroupedMatmul, GroupedWgrad
from narrowcast_core.plan import Product


@triton.jit
def _plain(
    x: tl.tensor, r: tl.tensor, c: tl.tensor, rows: tl.tensor, cols: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    pointers, inside = tiles.address(x, r, c, rows, cols)
    return tl.load(pointers, inside, 0.0).to(DTYPE)


@triton.jit
def grouped_matmul_kernel(
    slabs: tl.tensor, bias: tl.tensor, a: tl.tensor, a_scale: tl.tensor, a_tensor_scale: tl.tensor,
    b: tl.tensor, b_scale: tl.tensor, b_tensor_scale: tl.tensor, out: tl.tensor,
    count: tl.tensor, groups: tl.tensor, n: tl.tensor, k: tl.tensor,
    a_stride: tl.tensor, b_stride: tl.tensor,
    A: tl.constexpr, B: tl.constexpr, IMPRECISE: tl.constexpr, DTYPE: tl.constexpr,
    ENTRY: tl.constexpr, TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    PER_SLAB: tl.constexpr = SLAB // ROWS
    line, c = matmul.place(tl.program_id(0), count * PER_SLAB, n, COLS)
    slab, top = line // PER_SLAB, line % PER_SLAB * ROWS
    group, start, end, _ = read(slabs, slab)
    if start + top >= end:
        return
    r, y = top + tl.arange(0, ROWS), tl.zeros([ROWS, COLS], tl.float32)
    if group >= groups:
        tiles.store(out, start + r, c, end, n, y)
        return

    b = stacks.codes(b, group, k if TRANSPOSED else n, b_stride, ENTRY)
    if A is None:
        for step in range(tl.cdiv(k, DEPTH)):
            inner = step * DEPTH + tl.arange(0, DEPTH)
            lhs = _plain(a, start + r, inner, end, a_stride, DTYPE)
            if TRANSPOSED:
                rhs = _plain(b, inner, c, k, b_stride, DTYPE)
            else:
                rhs = tl.trans(_plain(b, c, inner, n, b_stride, DTYPE))
            y = tl.dot(lhs, rhs, y, input_precision="ieee")
    else:
        a = stacks.codes(a, slab, SLAB, a_stride)
        a_scale = stacks.scales(a_scale, slab, SLAB, a_stride, A)
        b_scale = stacks.scales(b_scale, group, n, b_stride, B, ENTRY)
        if a_tensor_scale is not None:
            a_tensor_scale += slab
        if b_tensor_scale is not None:
            b_tensor_scale = stacks.tensor_scale(b_tensor_scale, group, ENTRY)
        for step in range(tl.cdiv(k, DEPTH)):
            inner = step * DEPTH
            y = matmul.add_step(
                y, a, a_scale, b, b_scale, r, c, inner, SLAB, n, a_stride, b_stride,
                A, B, IMPRECISE, DEPTH,
            )  # fmt: skip
        y = matmul.scale_sums(
            y, a_scale, a_tensor_scale, b_scale, b_tensor_scale, r, c, SLAB, n, a_stride, b_stride,
            A, B,
        )  # fmt: skip
    if bias is not None:
        y += tiles.load_row(stacks.member(bias, group, n), c, n)
    tiles.store(out, start + r, c, end, n, y)


@triton.jit
def grouped_wgrad_kernel(
    slabs: tl.tensor, spans: tl.tensor, a: tl.tensor, a_scale: tl.tensor, a_tensor_scale: tl.tensor,
    b: tl.tensor, b_scale: tl.tensor, b_tensor_scale: tl.tensor, out: tl.tensor,
    m: tl.tensor, n: tl.tensor,
    A: tl.constexpr, B: tl.constexpr, IMPRECISE: tl.constexpr, DTYPE: tl.constexpr,
    ENTRY: tl.constexpr, ACCUMULATE: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    each = tl.cdiv(m, ROWS) * tl.cdiv(n, COLS)
    group = tl.program_id(0) // each
    line, c = matmul.place(tl.program_id(0) % each, tl.cdiv(m, ROWS), n, COLS)
    r, y = line * ROWS + tl.arange(0, ROWS), tl.zeros([ROWS, COLS], tl.float32)
    out = stacks.member(out, group, (group.to(tl.int64) * 0 + m) * n, ENTRY)
    first, last = span(spans, group)
    if first == last:
        if not ACCUMULATE:
            tiles.store(out, r, c, m, n, y)
        return

    start, end = read(slabs, first)[1], read(slabs, last - 1)[2]
    if A is None:
        for top in range(start, end, DEPTH):
            inner = top + tl.arange(0, DEPTH)
            lhs, rhs = _plain(a, inner, r, end, m, DTYPE), _plain(b, inner, c, end, n, DTYPE)
            y = tl.dot(tl.trans(lhs), rhs, y, input_precision="ieee")
    else:
        A_STRIDE: tl.constexpr = SLAB * A.cast.element.bits // 8
        B_STRIDE: tl.constexpr = SLAB * B.cast.element.bits // 8
        PER_SLAB: tl.constexpr = SLAB // DEPTH
        for step in range(tl.cdiv(end - start, DEPTH)):
            position = first * PER_SLAB + step
            slab, inner = position // PER_SLAB, position % PER_SLAB * DEPTH
            lhs, rhs = stacks.codes(a, slab, m, A_STRIDE), stacks.codes(b, slab, n, B_STRIDE)
            lhs_scale = stacks.scales(a_scale, slab, m, A_STRIDE, A)
            rhs_scale = stacks.scales(b_scale, slab, n, B_STRIDE, B)
            y = matmul.add_step(
                y, lhs, lhs_scale, rhs, rhs_scale, r, c, inner,
                m, n, A_STRIDE, B_STRIDE, A, B, IMPRECISE, DEPTH,
            )  # fmt: skip
        # Every slab of a group has the same scales that span the group.
        a_scale = stacks.scales(a_scale, first, m, A_STRIDE, A)
        b_scale = stacks.scales(b_scale, first, n, B_STRIDE, B)
        if a_tensor_scale is not None:
            a_tensor_scale += first
        if b_tensor_scale is not None:
            b_tensor_scale += first
        y = matmul.scale_sums(
            y, a_scale, a_tensor_scale, b_scale, b_tensor_scale, r, c, m, n, A_STRIDE, B_STRIDE,
            A, B,
        )  # fmt: skip
    if ACCUMULATE:
        y += tiles.load_wide(out, r, c, m, n)
    tiles.store(out, r, c, m, n, y)


def _arrange(
    product: Product | str, target: Target, sides: list[Buffer | None]
) -> tuple[Tile, dict[str, Any]]:
    """The tile, and what the two kernels take alike."""
    arguments: dict[str, Any] = dict(zip(matmul.SIDES, sides, strict=True))
    if isinstance(product, Product):
        tile, constants = matmul.arrange(product, target)
        return tile, arguments | constants | {"DTYPE": None}
    # As many bytes to a step as FP8 has.
    wide = any(side and side.spec.dtype == "float32" for side in sides)
    constants = {"DTYPE": getattr(tl, product), "DEPTH": 32 if wide else 64}
    return target.tiles.matmul, arguments | constants | dict.fromkeys(("A", "B", "IMPRECISE"))


def lower(op: GroupedMatmul, specs: Specs, target: Target) -> Program:
    program, (groups, n, k) = Program(specs), op.sizes(specs)
    slabs, _, bias, *lhs = program.inputs()[:WEIGHTS]
    rhs, entry = stacks.operands(program, WEIGHTS)
    tile, arguments = _arrange(op.product, target, lhs + rhs)
    rows, count = core.length(specs[1]), core.length(specs[0])
    if rows <= target.tiles.matmul_skinny.rows * groups // 2:  # Then few groups have more.
        tile = matmul.for_few_rows(tile, arguments, target)
    out = program.allocate(Spec((rows, n), op.dtype))
    a_stride, b_stride = (Width(side.spec.shape[-1]) for side in (lhs[0], rhs[0]) if side)
    program.launch(
        grouped_matmul_kernel,
        tiles.count(count * core.SLAB, n, tile),
        tile,
        **arguments,
        slabs=slabs,
        bias=bias,
        out=out,
        count=count,
        groups=groups,
        n=Width(n),
        k=k,
        a_stride=a_stride,
        b_stride=b_stride,
        ENTRY=entry,
        TRANSPOSED=op.transposed,
        ROWS=tile.rows,
        COLS=tile.cols,
    )
    return program.returning(out)


def lower_wgrad(op: GroupedWgrad, specs: Specs, target: Target) -> Program:
    program, (groups, m, n) = Program(specs), op.sizes(specs)
    slabs, spans, *sides = program.inputs()[:INTO]
    tile, arguments = _arrange(op.product, target, sides)
    if results := program.inputs()[INTO:]:
        (out,), entry = stacks.operands(program, INTO, None, 1)
    else:
        out, entry = program.allocate(Spec((groups, m, n), op.dtype)), None
    program.launch(
        grouped_wgrad_kernel,
        groups * tiles.count(m, n, tile),
        tile,
        **arguments,
        slabs=slabs,
        spans=spans,
        out=out,
        m=Width(m),
        n=Width(n),
        ENTRY=entry,
        ACCUMULATE=bool(results),
        ROWS=tile.rows,
        COLS=tile.cols,
    )
    return program.returning(*results or [out])
