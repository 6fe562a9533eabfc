"""The scale of a stored weight whose Cast is `delayed`.

It stands from step to step, so codes can be written as the weight is updated. When the weight would
saturate, or has shrunk to under `1 / SLACK` of the range, the scale moves by a power of two, within
the same step. That rounds no value anew, and needs no state but the scale itself.
"""

from narrowcast_core.host import Array, Host

SLACK = 8
HEADROOM = 2
"""The least that a weight can grow by, after its scale has moved."""
SMALLEST = 2.0**-120
MANTISSA = 0x7FFFFF


def next_scale(host: Host, scale: Array, amax: Array, top: float) -> Array:
    """`amax` is of the finite values, and `top` the format's maximum."""
    reach = scale * top
    fits = (scale > 0) & (amax <= reach) & ((amax * SLACK >= reach) | (amax == 0))
    least = host.bitcast(host.xp.clip(amax * (HEADROOM / top), SMALLEST, None), "int32")
    mantissa = host.bitcast(scale, "int32") & MANTISSA
    moved = ((least - mantissa + MANTISSA) & ~MANTISSA) | mantissa
    return host.xp.where(fits, scale, host.bitcast(moved, "float32"))
