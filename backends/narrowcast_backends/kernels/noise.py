"""`narrowcast_core.numerics.noise`, inside a kernel."""

import triton
import triton.language as tl

from narrowcast_core.numerics.noise import MULTIPLIERS

_FIRST, _SECOND = map(tl.constexpr, MULTIPLIERS)


@triton.jit
def _scramble(h: tl.tensor) -> tl.tensor:
    h = tl.mul(h, _FIRST, sanitize_overflow=False)
    return tl.mul(h ^ ((h >> 15) & 0x1FFFF), _SECOND, sanitize_overflow=False)


@triton.jit
def mix(h: tl.tensor) -> tl.tensor:
    h = _scramble(h ^ ((h >> 16) & 0xFFFF))
    return h ^ ((h >> 16) & 0xFFFF)


@triton.jit
def _line(key: tl.tensor, local: tl.tensor, COPY: tl.constexpr, AXIS: tl.constexpr) -> tl.tensor:
    SIDE: tl.constexpr = AXIS ^ COPY.number
    index = local + tl.load(key + 2 + SIDE)
    for i in tl.static_range(len(COPY.gaps[SIDE])):
        index += local // COPY.gaps[SIDE][i][0] * COPY.gaps[SIDE][i][1]
    seed = mix(tl.load(key) + (4 * COPY.slot + 2 * COPY.number + AXIS + 1))
    return mix(mix(index ^ seed) + tl.load(key + 1))


@triton.jit
def uniform(key: tl.tensor, r: tl.tensor, c: tl.tensor, COPY: tl.constexpr) -> tl.tensor:
    h = _line(key, r, COPY, 0)[:, None] ^ _line(key, c, COPY, 1)[None, :]
    return (_scramble(h) >> 8) & 0xFFFFFF
