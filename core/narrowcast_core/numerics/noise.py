"""Random numbers for stochastic rounding.

Each is a hash of a key and the element's position, so it depends on no tile, shard, backend or
framework. A key is int32 `[seed, seed, first row, first column]`.
"""

from typing import TypeAlias

from narrowcast_core.host import Array, Host
from narrowcast_core.numerics.elements import NOISE_BITS

MULTIPLIERS = 0x7FEB352D, 0x846CA68B - 2**32  # Chris Wellons' "lowbias32" constants, as int32.

Gaps: TypeAlias = tuple[tuple[tuple[int, int], ...], ...]
"""For a shard's rows and for its columns, pairs `(run, gap)`: after each run, others hold a gap."""
NO_GAPS: Gaps = (), ()


def _scramble(h: Array) -> Array:
    h = h * MULTIPLIERS[0]
    h ^= (h >> 15) & 0x1FFFF
    h *= MULTIPLIERS[1]
    return h


def mix(h: Array) -> Array:
    h = _scramble(h ^ ((h >> 16) & 0xFFFF))
    return h ^ ((h >> 16) & 0xFFFF)


def uniform(
    host: Host,
    key: Array,
    stream: int,
    shape: tuple[int, int],
    transposed: bool,
    gaps: Gaps = NO_GAPS,
) -> Array:
    """Integers below `2**NOISE_BITS`, for one copy of a matrix. `shape` is the copy's."""
    lines = []
    for axis, size in enumerate(shape):
        local = host.arange(size, key)
        index = local + key[2 + (axis ^ transposed)]
        for run, gap in gaps[axis ^ transposed]:
            index += local // run * gap
        salt = 4 * stream + 2 * transposed + axis + 1
        lines.append(mix(mix(index ^ mix(key[0] + salt)) + key[1]))
    h = _scramble(lines[0][:, None] ^ lines[1][None, :])
    h >>= 32 - NOISE_BITS
    h &= (1 << NOISE_BITS) - 1
    return h
