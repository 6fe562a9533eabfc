"""Sums and maxima that are taken on the device, and can be merged across calls and ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from narrowcast_core.arranged import plain_scales
from narrowcast_core.cast import Cast
from narrowcast_core.host import Array, Arrays, Host
from narrowcast_core.numerics import blocks, elements, scales
from narrowcast_core.ops.amax import prepare


class Tally(NamedTuple):
    """Of a tensor. All but the first two are of its finite, nonzero values, as they were rounded.

    `signal` is the sum of their squares, and `noise` that of their errors.
    """

    amax: float = 0.0
    nonfinite: float = 0.0
    scale: float = 0.0
    rounded: float = 0.0
    underflowed: float = 0.0
    saturated: float = 0.0
    signal: float = 0.0
    noise: float = 0.0

    @staticmethod
    def read(found: Sequence[float]) -> Tally:
        """From `of_values` or `of_codes`. The squares are in a unit that keeps them within fp32."""
        if len(found) == 2:
            return Tally(*found)
        *counts, signal, noise, unit = found
        return Tally(*counts)._replace(signal=signal * unit**2, noise=noise * unit**2)

    def merged(self, other: Tally) -> Tally:
        sums = Tally(*(a + b for a, b in zip(self, other, strict=True)))
        return sums._replace(amax=max(self.amax, other.amax), scale=max(self.scale, other.scale))


def _count(host: Host, where: Array) -> Array:
    return host.astype(where, "float32").sum()


def of_values(host: Host, x: Array) -> Array:
    """The finite amax, and the count of the rest, of an array that is not empty."""
    xp, x = host.xp, host.astype(x, "float32")
    finite = xp.isfinite(x)
    return xp.stack([xp.where(finite, xp.abs(x), 0).max(), _count(host, ~finite)])


def of_codes(host: Host, cast: Cast, x: Array, stored: Arrays) -> Array:
    """Compares a matrix with its codes, scales and tensor scale, after any Hadamard transform.

    A value saturates if it would have rounded beyond the format's largest, had there been more.
    """
    xp, element, (codes, scale, tensor_scale) = host.xp, cast.element, stored
    head, x = of_values(host, x), prepare(host, cast, host.astype(x, "float32"))
    code = elements.decode(host, elements.unpack(host, codes, element), element)
    scale = blocks.spread(scales.decode(host, cast, plain_scales(cast, scale, *code.shape)))
    scale = scale if tensor_scale is None else scale * tensor_scale[0]
    q = blocks.split(host, host.pad(code, *x.shape), cast.block) * scale
    x = blocks.split(host, x, cast.block)
    live = (x != 0) & xp.isfinite(x) & xp.isfinite(q)
    size, kept = xp.where(live, xp.abs(x), 0), xp.where(live, xp.abs(q), 0)
    beyond = element.max + 2.0 ** (element.emax - element.mantissa - 1)
    unit = xp.clip(size.max(), 2.0**-100, 2.0**100)
    rest = (
        xp.where(live, scale, 0).max(),
        _count(host, live),
        _count(host, live & (kept == 0)),
        _count(host, (kept > 0) & (size > beyond * scale)),
        ((size / unit) ** 2).sum(),
        (((kept - size) / unit) ** 2).sum(),
        unit,
    )
    return xp.concatenate([head, xp.stack(rest)])


class Deviation(NamedTuple):
    """Of a product from its value in high precision: the sums of its lines' relative errors."""

    by_rows: float = 0.0
    rows: float = 0.0
    by_columns: float = 0.0
    columns: float = 0.0
    nonfinite: float = 0.0

    def merged(self, other: Deviation) -> Deviation:
        return Deviation(*(a + b for a, b in zip(self, other, strict=True)))

    @property
    def error(self) -> float:
        return max(self.by_rows / (self.rows or 1), self.by_columns / (self.columns or 1))


def of_product(host: Host, got: Array, exact: Array) -> Array:
    """A line's error is relative to that line, and at most 1, so a huge one hides no other."""
    xp, got, exact = host.xp, host.astype(got, "float32"), host.astype(exact, "float32")
    found = []
    for a, b in (got, exact), (got.swapaxes(-1, -2), exact.swapaxes(-1, -2)):
        unit = xp.amax(xp.abs(b), -1)[..., None]
        error = xp.sqrt((((a - b) / unit) ** 2).sum(-1) / ((b / unit) ** 2).sum(-1))
        live = unit[..., 0] > 0
        found += [xp.where(live, xp.where(error < 1, error, 1), 0).sum(), _count(host, live)]
    return xp.stack([*found, _count(host, ~xp.isfinite(exact))])
