"""The scaled product, for all that the vendor's BLAS does not serve.

Native operands go to the matrix units as they are, with any one-byte scales. Others are decoded to
bfloat16, which holds any code times such a scale exactly. fp32 scales multiply the sums, in fp32.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from narrowcast_backends.dispatch import parse_version
from narrowcast_backends.kernels import dequantize, elements, scales, tiles
from narrowcast_backends.program import Program, Width
from narrowcast_backends.target import DeclinedError, Target, Tile
from narrowcast_core.capabilities import ARCHITECTURES, emulation_reason, microscaling
from narrowcast_core.cast import Cast
from narrowcast_core.host import Spec, Specs
from narrowcast_core.ops.matmul import Matmul
from narrowcast_core.plan import Product

SIDES = "a", "a_scale", "a_tensor_scale", "b", "b_scale", "b_tensor_scale"
_GROUP = tl.constexpr(8)  # Rows of tiles that run together, and so share operands in the L2 cache.


@dataclass(frozen=True)
class Side:
    """What the kernel is told of one operand, when it is compiled."""

    cast: Cast
    native: Any

    @property
    def microscaled(self) -> bool:
        """Whether the matrix units apply its scales."""
        return self.native is not None and self.cast.byte_scales

    @property
    def scaled_each_step(self) -> bool:
        return not self.cast.byte_scales and self.cast.block[1] > 0

    @property
    def scaled_last(self) -> bool:
        return self.cast.block[1] == 0


@triton.jit
def _operand(
    codes: tl.tensor, scale: tl.tensor, r: tl.tensor, start: tl.tensor, rows: tl.tensor,
    stride: tl.tensor, DEPTH: tl.constexpr, SIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`stride` is the bytes that a row's values take."""
    if SIDE.native is not None:
        PER_BYTE: tl.constexpr = 8 // SIDE.cast.element.bits
        typed = codes.to(tl.pointer_type(SIDE.native))
        c = start // PER_BYTE + tl.arange(0, DEPTH // PER_BYTE)
        if SIDE.cast.turned:
            pointers, inside = tiles.address(typed, c, r, stride, tl.multiple_of(rows, 16))
            tile = tl.trans(tl.load(pointers, inside, 0.0))
        else:
            pointers, inside = tiles.address(typed, r, c, rows, stride)
            tile = tl.load(pointers, inside, 0.0)
    else:
        CAST: tl.constexpr = SIDE.cast
        v = dequantize.load_values(codes, r, start, rows, stride, DEPTH, CAST)
        if CAST.byte_scales:
            v = dequantize.apply_scales(v, scale, r, start, rows, stride, CAST)
        tile = v.to(tl.bfloat16)
    return tile


@triton.jit
def _row_scales(
    scale: tl.tensor,
    r: tl.tensor,
    start: tl.tensor,
    rows: tl.tensor,
    stride: tl.tensor,
    SIDE: tl.constexpr,
) -> tl.tensor:
    CAST: tl.constexpr = SIDE.cast
    i, j = scales.block_of(r, CAST.block[0]), scales.block_of(start, CAST.block[1])
    pointers, exists = scales.address(scale, i, j, rows, stride * (8 // CAST.element.bits), CAST)
    return tl.load(pointers, exists, 0.0)


@triton.jit
def _block_scales(
    scale: tl.tensor, r: tl.tensor, start: tl.tensor, rows: tl.tensor, stride: tl.tensor,
    DEPTH: tl.constexpr, SIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`[rows, blocks]`, of the type that tells `dot_scaled` their format."""
    CAST: tl.constexpr = SIDE.cast
    i = (r // CAST.block[0])[:, None]
    j = start // CAST.block[1] + tl.arange(0, DEPTH // CAST.block[1])[None, :]
    pointers, exists = scales.address(scale, i, j, rows, stride * (8 // CAST.element.bits), CAST)
    each = tl.load(pointers, exists, 0)
    if CAST.scale == "nvfp4":
        each = each.to(tl.float8e4nv, bitcast=True)
    return each


@triton.jit
def place(program: tl.tensor, down: tl.tensor, n: tl.tensor, COLS: tl.constexpr) -> tl.tuple:
    """A program's row of tiles, of which there are `down`, and its columns."""
    in_group = _GROUP * tl.cdiv(n, COLS)
    first, within = program // in_group * _GROUP, program % in_group
    height = tl.minimum(down - first, _GROUP)
    return first + within % height, within // height * COLS + tl.arange(0, COLS)


@triton.jit
def add_step(
    y: tl.tensor, a: tl.tensor, a_scale: tl.tensor, b: tl.tensor, b_scale: tl.tensor,
    r: tl.tensor, c: tl.tensor, start: tl.tensor,
    m: tl.tensor, n: tl.tensor, a_stride: tl.tensor, b_stride: tl.tensor,
    A: tl.constexpr, B: tl.constexpr, IMPRECISE: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    lhs = _operand(a, a_scale, r, start, m, a_stride, DEPTH, A)
    rhs = tl.trans(_operand(b, b_scale, c, start, n, b_stride, DEPTH, B))
    if A.microscaled:
        LHS: tl.constexpr = A.cast.format
        RHS: tl.constexpr = B.cast.format
        lhs_scale = _block_scales(a_scale, r, start, m, a_stride, DEPTH, A)
        rhs_scale = _block_scales(b_scale, c, start, n, b_stride, DEPTH, B)
        y = tl.dot_scaled(lhs, lhs_scale, LHS, rhs, rhs_scale, RHS, y)
    elif A.scaled_each_step or B.scaled_each_step:
        part = tl.dot(lhs, rhs)
        if A.scaled_each_step:
            part *= _row_scales(a_scale, r, start, m, a_stride, A)[:, None]
        if B.scaled_each_step:
            y = tl.fma(part, _row_scales(b_scale, c, start, n, b_stride, B)[None, :], y)
        else:
            y += part
    else:
        y = tl.dot(lhs, rhs, y, max_num_imprecise_acc=IMPRECISE)
    return y


@triton.jit
def scale_sums(
    y: tl.tensor, a_scale: tl.tensor, a_tensor_scale: tl.tensor,
    b_scale: tl.tensor, b_tensor_scale: tl.tensor, r: tl.tensor, c: tl.tensor,
    m: tl.tensor, n: tl.tensor, a_stride: tl.tensor, b_stride: tl.tensor,
    A: tl.constexpr, B: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """By the scales that cover the whole of the summed axis."""
    origin = tl.zeros([], tl.int32)
    if A.scaled_last:
        y *= _row_scales(a_scale, r, origin, m, a_stride, A)[:, None]
    if B.scaled_last:
        y *= _row_scales(b_scale, c, origin, n, b_stride, B)[None, :]
    if a_tensor_scale is not None:
        y *= tl.load(a_tensor_scale)
    if b_tensor_scale is not None:
        y *= tl.load(b_tensor_scale)
    return y


@triton.jit
def matmul_kernel(
    a: tl.tensor, a_scale: tl.tensor, a_tensor_scale: tl.tensor,
    b: tl.tensor, b_scale: tl.tensor, b_tensor_scale: tl.tensor, bias: tl.tensor, out: tl.tensor,
    m: tl.tensor, n: tl.tensor, k: tl.tensor, a_stride: tl.tensor, b_stride: tl.tensor,
    A: tl.constexpr, B: tl.constexpr, IMPRECISE: tl.constexpr, ACCUMULATE: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    line, c = place(tl.program_id(0), tl.cdiv(m, ROWS), n, COLS)
    r = line * ROWS + tl.arange(0, ROWS)
    y = tl.zeros([ROWS, COLS], tl.float32)
    for step in range(tl.cdiv(k, DEPTH)):
        start = step * DEPTH
        y = add_step(
            y, a, a_scale, b, b_scale, r, c, start, m, n, a_stride, b_stride, A, B, IMPRECISE, DEPTH
        )
    y = scale_sums(
        y, a_scale, a_tensor_scale, b_scale, b_tensor_scale, r, c, m, n, a_stride, b_stride, A, B
    )
    if bias is not None:
        y += tiles.load_row(bias, c, n)
    if ACCUMULATE:
        y += tiles.load_wide(out, r, c, m, n)
    tiles.store(out, r, c, m, n, y)


def is_native(product: Product, arch: str) -> bool:
    """Whether this kernel can use the low-precision matrix units."""
    if microscaling(product) and parse_version(triton.__version__) < ARCHITECTURES[arch].scaled_dot:
        return False
    takes_formats = product.lhs.format == product.rhs.format or ARCHITECTURES[arch].mixes
    return takes_formats and emulation_reason(arch, product) is None


def arrange(product: Product, target: Target) -> tuple[Tile, dict[str, Any]]:
    """The usual tile, and the constants of `add_step`."""
    native = is_native(product, target.arch)
    a, b = (
        Side(cast, elements.triton_type(cast.format) if native else None)
        for cast in (product.lhs, product.rhs)
    )
    for side in a, b:
        tiles.check_block(side.cast)
    steps = [side.cast.block[1] for side in (a, b) if side.scaled_each_step]
    depth = min([128 if native else 64, *steps])
    if depth < 16:
        raise DeclinedError(f"an fp32 scale must cover 16 or more of the summed axis, not {depth}")
    fast = product.fast_accumulate and not steps
    choice = target.tiles
    tile = (choice.matmul_fast if fast else choice.matmul) if native else choice.matmul_emulated
    # Only Hopper leaves a whole sum in a narrow accumulator, unless it is told not to.
    imprecise = depth if native and not fast and target.arch == "sm90" else None
    return tile, {"A": a, "B": b, "IMPRECISE": imprecise, "DEPTH": depth}


def for_few_rows(usual: Tile, constants: Mapping[str, Any], target: Target) -> Tile:
    """The block-scaled instruction of sm100 takes 128 rows or none."""
    tall = constants["A"] and constants["A"].microscaled and target.arch.startswith("sm10")
    return usual if tall else target.tiles.matmul_skinny


def lower(op: Matmul, specs: Specs, target: Target) -> Program:
    program, (tile, constants) = Program(specs), arrange(op.product, target)
    m, n, k = op.sizes(specs)
    if m <= target.tiles.matmul_skinny.rows:
        tile = for_few_rows(tile, constants, target)
    *operands, into = program.inputs()
    out = into or program.allocate(Spec((m, n), op.dtype))
    sides = zip((op.product.lhs, op.product.rhs), (specs[0], specs[3]), strict=True)
    a_stride, b_stride = (Width(codes.shape[not cast.turned]) for cast, codes in sides if codes)
    program.launch(
        matmul_kernel,
        tiles.count(m, n, tile),
        tile,
        **dict(zip((*SIDES, "bias"), operands, strict=True)),
        out=out,
        m=m,
        n=Width(n),
        k=k,
        a_stride=a_stride,
        b_stride=b_stride,
        **constants,
        ACCUMULATE=into is not None,
        ROWS=tile.rows,
        COLS=tile.cols,
    )
    return program.returning(out)
