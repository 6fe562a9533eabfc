"""The scale rules: `narrowcast_core.numerics.scales`, inside a kernel."""

import triton
import triton.language as tl

from narrowcast_backends.kernels import elements
from narrowcast_backends.kernels.elements import as_bits, as_float
from narrowcast_core import formats
from narrowcast_core.numerics import delayed, scales

FP32_MAX = tl.constexpr(formats.FP32_MAX)
NVFP4_MAX = tl.constexpr(scales.NVFP4_MAX)
MULTIPLIER, FITTED, AMAX, PAST = map(
    tl.constexpr, (delayed.MULTIPLIER, delayed.FITTED, delayed.AMAX, delayed.PAST)
)


@triton.jit
def divide(a: tl.constexpr, b: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.full(b.shape, a, tl.float32), b)  # Plain `/` is approximate on NVIDIA.


@triton.jit
def _fit(amax: tl.tensor, TOP: tl.constexpr, LIMIT: tl.constexpr) -> tl.tensor:
    s = divide(TOP, amax)
    s = tl.where(s == float("inf"), LIMIT, s)
    return tl.where((amax > 0) & (amax < float("inf")), s, 1.0)


@triton.jit
def _fit_power(amax: tl.tensor, TOP: tl.constexpr, LIMIT: tl.constexpr) -> tl.tuple:
    """`_fit`, rounded down to a power of two, and its reciprocal, with no division.

    Subtracting two floats' bits subtracts their exponents, and borrows one just when the quotient
    of their mantissas is below 1. No such quotient is close enough to round up to 1.
    """
    gap = as_bits(tl.full([], TOP, tl.float32)) - as_bits(amax)
    limit = as_bits(tl.full([], LIMIT, tl.float32))
    bits = tl.where(gap < 0x40000000, tl.minimum(gap, 0x40000000) + 0x3F800000, limit)
    bits = tl.where((amax > 0) & (amax < float("inf")), bits & 0x7F800000, 0x3F800000)
    return as_float(bits), as_float(tl.maximum(0x7F000000 - bits, 0x400000))


@triton.jit
def current_multiplier(row: tl.tensor, TOP: tl.constexpr) -> tl.tensor:
    s, fitted = tl.load(row + MULTIPLIER), tl.load(row + FITTED)
    return tl.where(fitted > 0, tl.minimum(s * divide(TOP, fitted), FP32_MAX), s)


@triton.jit
def nvfp4_multiplier(tensor_amax: tl.tensor) -> tl.tensor:
    return _fit(tensor_amax, NVFP4_MAX, FP32_MAX)


@triton.jit
def from_amax(
    amax: tl.tensor, tensor_s: tl.tensor, CAST: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tuple:
    """The multiplier and the stored scale. An amax of NaN, from a block of nothing else, is 0."""
    amax = tl.maximum(amax, tl.full([], CAST.epsilon, tl.float32))
    if CAST.scale == "nvfp4":
        SCALE: tl.constexpr = CAST.scale_element
        size = tl.minimum(amax * (tensor_s * (1 / CAST.element.max)), SCALE.max)
        byte = elements.round_size(size, None, SCALE)
        inverse = divide(1.0, elements.decode(byte, SCALE) * divide(1.0, tensor_s))
        s = tl.minimum(inverse, FP32_MAX)
        scale = tl.where(amax < float("inf"), byte, SCALE.nan_code).to(tl.uint8)
    elif CAST.byte_scales:
        if CAST.scale == "mx_round_up":
            bits = as_bits(amax * (1 / CAST.element.max))
            byte = tl.where(bits > 0x400000, ((bits - 1) >> 23) + 1, 0)
        else:
            bits = as_bits(amax) + (0x200000 if CAST.scale == "mx_even" else 0)
            byte = tl.maximum((bits >> 23) - CAST.element.emax, 0)
        s = as_float(tl.maximum(254 - byte, 0) << 23)
        if CAST.packed:
            byte = tl.where(amax < float("inf"), byte, 0xFF)
        scale = byte.to(tl.uint8)
    else:
        if CAST.scale == "pow2":
            s, scale = _fit_power(amax, CAST.element.max, LIMIT)
        else:
            s = _fit(amax, CAST.element.max, LIMIT)
            scale = divide(1.0, s)
        if CAST.packed:
            scale = tl.where(amax < float("inf"), scale, float("nan"))
    return s, scale


@triton.jit
def decode(scale: tl.tensor, CAST: tl.constexpr) -> tl.tensor:
    if CAST.scale == "nvfp4":
        SCALE: tl.constexpr = CAST.scale_element
        value = elements.decode(scale, SCALE)
    elif CAST.byte_scales:
        byte = scale.to(tl.int32)
        value = tl.where(byte == 0xFF, float("nan"), as_float(tl.maximum(byte << 23, 0x400000)))
    else:
        value = scale
    return value


@triton.jit
def address(
    scale: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    CAST: tl.constexpr,
) -> tl.tuple:
    """Pointers to the scales of block rows `i` and block columns `j`, and which of them exist."""
    down = 1 if CAST.block[0] == 0 else tl.cdiv(rows, CAST.block[0])
    across = 1 if CAST.block[1] == 0 else tl.cdiv(width, CAST.block[1])
    if CAST.swizzled:
        down, across = tl.cdiv(down, 128) * 128, tl.cdiv(across, 4) * 4
        corner = (i // 128 * 128).to(tl.int64) * across + j // 4 * 512
        pointers = scale + corner + (i % 32 * 16 + i % 128 // 32 * 4 + j % 4)
    elif CAST.scales_transposed:
        pointers = scale + j.to(tl.int64) * down + i
    else:
        pointers = scale + i.to(tl.int64) * across + j
    return pointers, (i < down) & (j < across)


@triton.jit
def block_of(index: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    return index * 0 if SIDE == 0 else index // SIDE
