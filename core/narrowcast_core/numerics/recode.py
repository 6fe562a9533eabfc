"""Between the OCP and FNUZ forms of an FP8 format, where the same bits mean twice or half as much.

A block keeps its bytes and takes the factor into its scale wherever that is exact. Otherwise it
keeps its scale, and its values are rounded to the other format, which moves only the very smallest.
"""

import math

from narrowcast_core.cast import Cast
from narrowcast_core.formats import E8M0_NAN
from narrowcast_core.host import Array, Arrays, Host
from narrowcast_core.numerics import blocks, elements


def are_twins(a: Cast, b: Cast) -> bool:
    """Whether they are stored alike, but for one being FNUZ."""
    return a.format != b.format and a.storage("fnuz") == b.storage("fnuz")


def _rescaled(host: Host, cast: Cast, scale: Array, step: int) -> tuple[Array, Array]:
    """The scales times `2**step`, and where that is exact."""
    if cast.byte_scales:
        byte = host.astype(scale, "int32")
        moved = byte + step
        return host.astype(moved, "uint8"), (moved >= 0) & (moved < E8M0_NAN) & (byte < E8M0_NAN)
    moved = scale * 2.0**step
    return moved, (moved < math.inf) & (moved >= 2.0**-126)


def recode(host: Host, source: Cast, target: Cast, stored: Arrays) -> Arrays:
    """The codes, scales and tensor scale under `source`, as they are under its twin."""
    old, new = source.element, target.element
    step = new.bias - old.bias
    values = elements.decode(host, elements.unpack(host, stored[0], old), old)
    scale = stored[1].T if source.scales_transposed else stored[1]
    size = host.xp.abs(values)
    moved, exact = _rescaled(host, source, scale, step)
    exact &= blocks.amax(host, size, source.block) * 2.0**-step <= new.max
    factor = host.xp.where(exact, 2.0**-step, host.xp.ones_like(exact, dtype=size.dtype))
    scaled = blocks.split(host, size, source.block) * blocks.spread(factor)
    code = elements.round_size(host, blocks.join(scaled, *size.shape), new)
    code = elements.add_sign(host, code, values, size < math.inf, new)
    scale = host.xp.where(exact, moved, scale)
    scale = scale.T if source.scales_transposed else scale
    return elements.pack(host, host.contiguous(code), new), host.contiguous(scale), None
