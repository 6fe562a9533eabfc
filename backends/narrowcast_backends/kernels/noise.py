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
def _line(
    key: tl.tensor, index: tl.tensor, STREAM: tl.constexpr, COPY: tl.constexpr, AXIS: tl.constexpr
) -> tl.tensor:
    index += tl.load(key + 2 + (AXIS ^ COPY))
    seed = mix(tl.load(key) + (4 * STREAM + 2 * COPY + AXIS + 1))
    return mix(mix(index ^ seed) + tl.load(key + 1))


@triton.jit
def uniform(
    key: tl.tensor, r: tl.tensor, c: tl.tensor, STREAM: tl.constexpr, COPY: tl.constexpr
) -> tl.tensor:
    h = _line(key, r, STREAM, COPY, 0)[:, None] ^ _line(key, c, STREAM, COPY, 1)[None, :]
    return (_scramble(h) >> 8) & 0xFFFFFF
