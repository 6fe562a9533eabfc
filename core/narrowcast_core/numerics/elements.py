"""Between fp32 values and element codes.

Rounding is done with integers, because the frameworks' casts differ in whether they saturate and
in how many times they round. Augmented assignments spare PyTorch a temporary each.
"""

from narrowcast_core.formats import Element
from narrowcast_core.host import Array, Host

NOISE_BITS = 24


def round_size(host: Host, size: Array, element: Element, noise: Array = None) -> Array:
    """The uint8 codes of magnitudes: saturated, then nearest-even, or stochastic given `noise`."""
    drop = 23 - element.mantissa
    lowest = (128 - element.bias) << 23  # The bits of the smallest normal value.
    size = host.xp.clip(size, None, element.max)
    binade = host.bitcast(host.xp.clip(size, 2.0 ** (1 - element.bias), None), "int32")
    binade &= 0x7F800000
    if noise is None:
        # The last place of this power of two is one step of the format, so the sum rounds.
        binade += drop << 23
        size += host.bitcast(binade, "float32")
        code = host.bitcast(size, "int32")
        code -= binade
        binade -= lowest + (drop << 23)
    else:
        size *= host.bitcast(((127 + element.mantissa) << 23) - binade + (127 << 23), "float32")
        code = host.astype(size, "int32")
        size -= host.astype(code, "float32")
        size *= 2.0**NOISE_BITS
        code += host.astype(host.astype(noise, "float32") < size, "int32")
        binade -= lowest
    binade >>= drop
    code += binade
    return host.astype(code, "uint8")


def add_sign(host: Host, code: Array, x: Array, finite: Array, element: Element) -> Array:
    """Completes the codes of `abs(x)` with its sign, and with NaN where it is not finite."""
    negative = host.xp.signbit(x)
    if element.fnuz:
        negative &= code != 0
    code |= host.astype(negative, "uint8") << (element.bits - 1)
    return host.xp.where(finite, code, element.nan_code)


def pack(host: Host, code: Array, element: Element) -> Array:
    """One uint8 code an element, to its stored form."""
    if element.bits == 4:
        return code[:, 0::2] | (code[:, 1::2] << 4)
    return host.bitcast(code, element.dtype)


def unpack(host: Host, stored: Array, element: Element) -> Array:
    if element.bits == 4:
        pairs = host.xp.stack([stored & 15, stored >> 4], -1)
        return pairs.reshape(stored.shape[0], 2 * stored.shape[1])
    return host.bitcast(stored, "uint8")


def decode(host: Host, code: Array, element: Element) -> Array:
    """One uint8 code an element, to fp32."""
    return host.take(host.constant(element.values, "float32", code), code)
