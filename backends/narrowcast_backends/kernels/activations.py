"""`narrowcast_core.numerics.activations`, inside a kernel."""

import math

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _sigmoid(x: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """Of `x * factor / -log2(e)`. `tl.sigmoid` takes three times the instructions on NVIDIA, to
    look after subnormals, and would leave a quantizer short of the memory's speed."""
    root = tl.rsqrt(1 + tl.exp2(x * factor))
    return root * root


@triton.jit
def curve(x: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The value and the slope. The compiler drops whichever is not used."""
    y = x
    if C.limit is not None:
        y = tl.minimum(y, C.limit)
        if C.kind == "linear":
            y = tl.maximum(y, -C.limit)
    if C.kind == "linear":
        value, slope = y, tl.full(y.shape, 1.0, tl.float32)
        if C.offset != 0:
            value += C.offset
    elif C.kind == "relu":
        value, slope = tl.maximum(y, 0.0), tl.where(y > 0, 1.0, 0.0)
    elif C.kind == "srelu":
        positive = tl.maximum(y, 0.0)
        value, slope = positive * positive, 2 * positive
    else:
        if C.b == 0:
            s, rate = _sigmoid(y, -_LOG2_E * C.a), C.a
        else:
            s = _sigmoid(y, tl.fma(y * y, -_LOG2_E * C.b, -_LOG2_E * C.a))
            rate = tl.fma(y * y, 3 * C.b, C.a)
        value, slope = s, tl.fma(-s, s, s) * rate
        if C.kind == "swish":
            value, slope = y * s, tl.fma(y, slope, s)
    if C.limit is not None:
        slope = tl.where(y == x, slope, 0.0)
    # An unclamped line or swish keeps an inf or a NaN by itself.
    if C.limit is not None or (C.kind != "linear" and C.kind != "swish"):
        value = tl.fma(x, 0.0, value)
    return value, slope
