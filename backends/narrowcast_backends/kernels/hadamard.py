"""`narrowcast_core.numerics.hadamard`, along the rows of a tile, in the same order of sums."""

import triton
import triton.language as tl

from narrowcast_core.numerics.hadamard import SIGNS

_NEGATIVE = tl.constexpr(sum(1 << i for i, sign in enumerate(SIGNS) if sign < 0))


@triton.jit
def _weights(COLS: tl.constexpr, KIND: tl.constexpr) -> tl.tensor:
    negative: tl.constexpr = _NEGATIVE if KIND == "signed" else 0
    bit = (tl.full([COLS], negative, tl.int32) >> (tl.arange(0, COLS) % 16)) & 1
    return tl.where(bit == 1, -0.25, 0.25)[None, :]


@triton.jit
def _butterflies(v: tl.tensor) -> tl.tensor:
    ROWS: tl.constexpr = v.shape[0]
    COLS: tl.constexpr = v.shape[1]
    for _ in tl.static_range(4):
        even, odd = tl.split(tl.reshape(v, [ROWS, COLS // 16, 8, 2]))
        v = tl.reshape(tl.permute(tl.join(even + odd, even - odd), [0, 1, 3, 2]), [ROWS, COLS])
    return v


@triton.jit
def rotate(v: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND is not None:
        v = _butterflies(v * _weights(v.shape[1], KIND))
        if KIND == "signed":
            v = v.to(tl.bfloat16).to(tl.float32)
    return v


@triton.jit
def unrotate(v: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND is not None:
        v = _butterflies(v) * _weights(v.shape[1], KIND)
    return v
