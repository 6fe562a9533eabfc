"""One launch that readies what cuBLASLt's block-scaled product needs besides the codes.

It gives scales that the quantizer did not write so a byte for each row's block, in swizzled tiles.
And it multiplies NVFP4's two tensor scales.
"""

import triton
import triton.language as tl

from narrowcast_backends.kernels import scales
from narrowcast_backends.kernels.elements import as_bits
from narrowcast_backends.program import Buffer, Program
from narrowcast_backends.target import Tile
from narrowcast_core.arranged import swizzled_shape
from narrowcast_core.cast import Cast, cdiv
from narrowcast_core.host import Spec
from narrowcast_core.plan import Product

BETA = 4
"""Alpha is first among the factors, and beta here, so that both are 16-byte aligned."""
_BETA = tl.constexpr(BETA)
_TILE = Tile(1, 2048, 4)


@triton.jit
def _swizzle(
    scale: tl.tensor, out: tl.tensor, program: tl.tensor, rows: tl.tensor, k: tl.tensor,
    CAST: tl.constexpr, RUN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    place, across = program.to(tl.int64) * BLOCK + tl.arange(0, BLOCK), tl.cdiv(k, 4 * RUN)
    tile, within = (place // 512).to(tl.int32), (place % 512).to(tl.int32)
    r = tile // across * 128 + within % 16 // 4 * 32 + within // 16
    start = (tile % across * 4 + within % 4) * RUN
    pointers, _ = scales.address(scale, r // CAST.block[0], start // CAST.block[1], rows, k, CAST)
    each = tl.load(pointers, (r < rows) & (start < k), 0)
    if not CAST.byte_scales:
        # A power of two is its exponent. Anything else must not pass for one, and becomes NaN.
        bits = as_bits(each)
        each = tl.where((bits & 0x7FFFFF == 0) | (bits == 0x400000), bits >> 23, 0xFF).to(tl.uint8)
    tl.store(out + place, each, tile < tl.cdiv(rows, 128) * across)


@triton.jit
def swizzle_kernel(
    a_scale: tl.tensor, a_tensor_scale: tl.tensor, b_scale: tl.tensor, b_tensor_scale: tl.tensor,
    a_out: tl.tensor, b_out: tl.tensor, factors: tl.tensor,
    m: tl.tensor, n: tl.tensor, k: tl.tensor, of_a: tl.tensor,
    A: tl.constexpr, B: tl.constexpr, RUN: tl.constexpr, ACCUMULATE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0)
    if a_out is not None:  # noqa: SIM102 (one is decided at compile time)
        if program < of_a:
            _swizzle(a_scale, a_out, program, m, k, A, RUN, BLOCK)
    if b_out is not None:  # noqa: SIM102
        if program >= of_a:
            _swizzle(b_scale, b_out, program - of_a, n, k, B, RUN, BLOCK)
    if factors is not None:
        alpha = tl.full([], 1.0, tl.float32)
        if a_tensor_scale is not None:
            alpha *= tl.load(a_tensor_scale)
        if b_tensor_scale is not None:
            alpha *= tl.load(b_tensor_scale)
        tl.store(factors, alpha, program == 0)
        tl.store(factors + _BETA, 1.0 if ACCUMULATE else 0.0, program == 0)


def append(
    program: Program, product: Product, sizes: tuple[int, int, int], run: int, accumulate: bool
) -> tuple[Buffer | None, ...]:
    """For a program whose operands are a product's: the two sides' scales, and any factors.

    `run` is how many values a byte of scale covers; with 0, the scales are left as they are.
    """
    _, a, a_whole, _, b, b_whole = program.inputs()[:6]
    m, n, k = sizes

    def room(cast: Cast, rows: int) -> tuple[Buffer | None, int]:
        if not run or cast.swizzled:
            return None, 0
        shape = swizzled_shape(rows, cdiv(k, run))
        return program.allocate(Spec(shape, "uint8")), cdiv(shape[0] * shape[1], _TILE.cols)

    (a_out, of_a), (b_out, of_b) = room(product.lhs, m), room(product.rhs, n)
    factors = program.allocate(Spec((2 * BETA,), "float32")) if a_whole or b_whole else None
    if a_out or b_out or factors:
        program.launch(
            swizzle_kernel,
            max(of_a + of_b, 1),
            _TILE,
            a_scale=a_out and a,
            a_tensor_scale=a_whole,
            b_scale=b_out and b,
            b_tensor_scale=b_whole,
            a_out=a_out,
            b_out=b_out,
            factors=factors,
            m=m,
            n=n,
            k=k,
            of_a=of_a,
            A=a_out and product.lhs,
            B=b_out and product.rhs,
            RUN=run,
            ACCUMULATE=accumulate,
            BLOCK=_TILE.cols,
        )
    return a_out or a, b_out or b, factors
