"""An optimizer's state in fewer than 32 bits.

bfloat16 is kept as it is. float16, and E4M3 codes in uint8, have a power-of-two scale for each
`BLOCK` values in memory order, stored as its exponent byte. A step rounds them at random: to the
nearest, a second moment that moves by a thousandth would never move at all.

A bfloat16 weight can instead keep the int16 *remainder* that completes it to fp32.
"""

import math
from typing import NamedTuple

from narrowcast_core.cast import cdiv
from narrowcast_core.formats import E4M3
from narrowcast_core.host import Array, Host, Spec
from narrowcast_core.numerics import blocks, elements, noise

BLOCK = 32
PERIOD = 1 << 16
"""The random numbers repeat after this many values, so a tensor can be stepped in such pieces."""
QUIET_NAN = 0x7FC00000
"""NVIDIA's own NaN has every bit set, and would round up to zero."""


class Format(NamedTuple):
    mantissa: int
    emax: int = 0
    """The binade that a block's largest value is scaled into; 0 if there are no scales."""
    tiny: float = 0.0


FORMATS = {
    "bfloat16": Format(7),
    "float16": Format(10, 14, 2.0**-24),
    "uint8": Format(E4M3.mantissa, E4M3.emax - 1, E4M3.decode(1)),
}
SCALED = "float16", "uint8"


def scale_spec(spec: Spec) -> Spec | None:
    return Spec((cdiv(math.prod(spec.shape), BLOCK),), "uint8") if spec.dtype in SCALED else None


def _blocks(host: Host, x: Array) -> Array:
    size = math.prod(x.shape)
    return host.pad(x.reshape(1, size), 1, cdiv(size, BLOCK) * BLOCK).reshape(-1, BLOCK)


def _times_power(host: Host, x: Array, exponent: Array) -> Array:
    scaled = _blocks(host, x) * host.bitcast(exponent << 23, "float32")[:, None]
    return scaled.reshape(-1)[: math.prod(x.shape)].reshape(x.shape)


def widen(host: Host, stored: Array, scale: Array) -> Array:
    """As fp32, which may be `stored` itself."""
    codes = host.spec(stored).dtype == "uint8"
    x = elements.decode(host, stored, E4M3) if codes else host.astype(stored, "float32")
    return x if scale is None else _times_power(host, x, host.astype(scale, "int32"))


def draws(host: Host, count: Array, like: Array, stream: int) -> Array:
    """Random int32 in the shape of `like`, for one of a parameter's arrays at one step."""
    index = host.arange(math.prod(like.shape), like).reshape(like.shape) & (PERIOD - 1)
    return noise.mix(index ^ noise.mix(host.astype(count, "int32") * 4 + stream))


def narrow(
    host: Host, x: Array, dtype: str, random: Array = None, keep_positive: bool = False
) -> tuple[Array, Array]:
    """The stored values and their scales. Without `random`, they round to the nearest.

    With `keep_positive`, no scale takes a positive value to zero: Adam divides by it.
    """
    if dtype == "float32":
        return x, None
    xp, (mantissa, emax, tiny), scale = host.xp, FORMATS[dtype], None
    finite = xp.abs(x) < math.inf
    if emax:
        size = xp.nan_to_num(xp.abs(x), nan=0.0, posinf=0.0)
        amax = blocks.amax(host, _blocks(host, size), (1, 0))[:, 0]
        exponent = xp.clip((host.bitcast(amax, "int32") >> 23) - emax, 1, None)
        scale, scaled = host.astype(exponent, "uint8"), _times_power(host, x, 254 - exponent)
        x = xp.where(x > 0, xp.clip(scaled, tiny, None), scaled) if keep_positive else scaled
    if random is not None:
        dropped = (1 << (23 - mantissa)) - 1
        bits = (host.bitcast(x, "int32") + (random & dropped)) & ~dropped
        x = xp.where(finite, host.bitcast(bits, "float32"), x)
    if dtype != "uint8":
        return host.astype(x, dtype), scale
    code = elements.round_size(host, xp.abs(x), E4M3)
    return elements.add_sign(host, code, x, finite, E4M3), scale


def join(host: Host, weight: Array, remainder: Array) -> Array:
    high = host.astype(host.bitcast(weight, "int16"), "int32") << 16
    exact = host.bitcast(high + host.astype(remainder, "int32"), "float32")
    # A zero that was written over the weight would borrow from its sign.
    return host.xp.where((weight == 0) & (remainder < 0), 0.0, exact)


def split(host: Host, x: Array) -> tuple[Array, Array]:
    """The nearest bfloat16, ties away from zero, and the remainder: Transformer Engine's pair."""
    bits = host.xp.where(x == x, host.bitcast(x, "int32"), QUIET_NAN)
    high = host.astype((bits + 0x8000) >> 16, "int16")
    return host.bitcast(high, "bfloat16"), host.astype(bits, "int16")
