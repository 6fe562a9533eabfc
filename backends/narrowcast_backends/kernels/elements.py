"""Between fp32 values and element codes: `narrowcast_core.numerics.elements`, inside a kernel."""

from typing import Any

import triton
import triton.language as tl

_TRITON_NAMES = {"e4m3": "fp8e4nv", "e5m2": "fp8e5", "e4m3fnuz": "fp8e4b8", "e5m2fnuz": "fp8e5b16"}


# PTX ISA 8.6, `cvt`: it rounds to the nearest even, saturates, and keeps the sign of zero.
_TO_E2M1 = tl.constexpr("{ .reg .b8 b; cvt.rn.satfinite.e2m1x2.f32 b, $1, $1; cvt.u32.u8 $0, b; }")


def triton_type(element: str) -> Any:
    """FP4 has none, and its codes are held in bytes."""
    return tl.uint8 if element == "e2m1" else tl.dtype(_TRITON_NAMES[element])


@triton.jit
def as_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def saturate(x: tl.tensor, s: tl.tensor, E: tl.constexpr, CLAMP: tl.constexpr) -> tl.tensor:
    """`x * s`; NaN if `x` is not finite, since zero times such an `x` is NaN.

    Without `CLAMP`, the conversion that follows must saturate.
    """
    return tl.fma(x, 0.0, tl.clamp(x * s, -E.max, E.max) if CLAMP else x * s)


@triton.jit
def round_size(size: tl.tensor, noise: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """The int32 codes of magnitudes within range: nearest-even, or stochastic given `noise`."""
    DROP: tl.constexpr = 23 - E.mantissa
    LOWEST: tl.constexpr = (128 - E.bias) << 23
    binade = tl.maximum(as_bits(size) & 0x7F800000, LOWEST)
    if noise is None:
        step = binade + (DROP << 23)
        code = as_bits(size + as_float(step)) - step
    else:
        steps = size * as_float(((127 + E.mantissa) << 23) - binade + (127 << 23))
        code = steps.to(tl.int32)
        code += (noise.to(tl.float32) < (steps - code.to(tl.float32)) * 16777216.0).to(tl.int32)
    return code + ((binade - LOWEST) >> DROP)


@triton.jit
def encode(v: tl.tensor, noise: tl.tensor, E: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """The uint8 codes of saturated values. `NATIVE` is the type to which the chip converts."""
    if NATIVE is not None and E.bits == 4:
        pair = tl.inline_asm_elementwise(_TO_E2M1, "=r,f", [v], tl.int32, True, 1)
        code = tl.where(v == v, pair & 15, E.nan_code).to(tl.uint8)
    elif NATIVE is not None:
        code = v.to(NATIVE).to(tl.uint8, bitcast=True)
    else:
        code = round_size(tl.abs(v), noise, E)
        sign = (as_bits(v) >> (32 - E.bits)) & (1 << (E.bits - 1))
        if E.fnuz:
            sign = tl.where(code == 0, 0, sign)
        code = tl.where(v == v, code | sign, E.nan_code).to(tl.uint8)
    return code


@triton.jit
def decode(code: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """One code an element, to fp32. In place under fp32's exponent, it is off by a constant."""
    code = code.to(tl.int32)
    size = code & ((1 << (E.bits - 1)) - 1)
    bits = ((code ^ size) << (32 - E.bits)) | (size << (23 - E.mantissa))
    value = as_float(bits) * 2.0 ** (127 - E.bias)
    if E.fnuz:
        value = tl.where(code == E.nan_code, float("nan"), value)
    elif E.bits == 8:
        value = tl.where(size > E.max_code, float("nan"), value)
    return value


@triton.jit
def pack(code: tl.tensor) -> tl.tensor:
    low, high = tl.split(tl.reshape(code, [code.shape[0], code.shape[1] // 2, 2]))
    return low | (high << 4)


@triton.jit
def unpack(pairs: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.join(pairs & 15, pairs >> 4), [pairs.shape[0], 2 * pairs.shape[1]])
