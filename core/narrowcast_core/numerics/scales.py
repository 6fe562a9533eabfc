"""The scale rules: from a block's amax to the multiplier of its elements, and the stored scale."""

import math
from typing import NamedTuple

from narrowcast_core.cast import Cast
from narrowcast_core.formats import E2M1, E4M3, E8M0_NAN, E8M0_VALUES, FLOAT_MAX, FP32_MAX
from narrowcast_core.host import Array, Host
from narrowcast_core.numerics import elements

NVFP4_MAX = E4M3.max * E2M1.max


class Scales(NamedTuple):
    """`code = cast(x * multiplier)`, and `x` is about `code * scale * tensor_scale`."""

    multiplier: Array
    scale: Array
    tensor_scale: Array = None


def multiplier_limit(cast: Cast, dtype: str) -> float:
    """What the multiplier becomes when a tiny amax makes it overflow."""
    return FP32_MAX if 0 in cast.block else FLOAT_MAX[dtype]


def _fit(host: Host, top: float, amax: Array, limit: float) -> Array:
    s = host.divide(top, amax)
    s = host.xp.where(s == math.inf, limit, s)
    return host.xp.where((amax > 0) & (amax < math.inf), s, 1.0)


def _fp32(host: Host, cast: Cast, amax: Array, dtype: str) -> Scales:
    amax = host.xp.clip(amax, cast.epsilon, None)
    s = _fit(host, cast.element.max, amax, multiplier_limit(cast, dtype))
    if cast.scale == "pow2":
        s = host.bitcast(host.bitcast(s, "int32") & 0x7F800000, "float32")
    return Scales(s, host.divide(1.0, s))


def _mx(host: Host, cast: Cast, amax: Array) -> Scales:
    if cast.scale == "mx_round_up":
        bits = host.bitcast(amax * (1 / cast.element.max), "int32")
        # 0x400000 is 2^-127, the smallest scale.
        byte = host.xp.where(bits > 0x400000, ((bits - 1) >> 23) + 1, 0)
    else:
        bits = host.bitcast(amax, "int32") + (0x200000 if cast.scale == "mx_even" else 0)
        byte = host.xp.clip((bits >> 23) - cast.element.emax, 0, None)
    s = host.bitcast(host.xp.clip(254 - byte, 0, None) << 23, "float32")
    return Scales(s, host.astype(byte, "uint8"))


def _nvfp4(host: Host, amax: Array, tensor_amax: Array) -> Scales:
    s = _fit(host, NVFP4_MAX, tensor_amax, FP32_MAX)
    tensor_scale = host.divide(1.0, s)
    byte = elements.round_size(host, amax * host.settle(s * (1 / E2M1.max)), E4M3)
    inverse = host.divide(1.0, elements.decode(host, byte, E4M3) * tensor_scale)
    return Scales(host.xp.clip(inverse, None, FP32_MAX), byte, tensor_scale.reshape(1))


def from_amax(host: Host, cast: Cast, amax: Array, tensor_amax: Array, dtype: str) -> Scales:
    """`dtype` is the input's. For E2M1, an infinite amax marks a block that must read as NaN."""
    nan: float
    if cast.scale == "nvfp4":
        scales, nan = _nvfp4(host, amax, tensor_amax), E4M3.nan_code
    elif cast.byte_scales:
        scales, nan = _mx(host, cast, amax), E8M0_NAN
    else:
        scales, nan = _fp32(host, cast, amax, dtype), math.nan
    if cast.packed:
        return scales._replace(scale=host.xp.where(amax < math.inf, scales.scale, nan))
    return scales


def decode(host: Host, cast: Cast, scale: Array) -> Array:
    """Stored scales, to fp32 `[block rows, block columns]`."""
    if cast.scale == "nvfp4":  # Through their own dtype, which scripts look for in a jaxpr.
        return host.astype(host.bitcast(scale, E4M3.dtype), "float32")
    if cast.byte_scales:
        return host.take(host.constant(E8M0_VALUES, "float32", scale), scale)
    return scale.T if cast.scales_transposed else scale
