"""A matrix seen as a grid of blocks."""

import math

from narrowcast_core.cast import block_grid
from narrowcast_core.host import Array, Host


def split(host: Host, x: Array, block: tuple[int, int]) -> Array:
    """`[rows, cols]` as `[block row, row, block column, column]`; zeros fill the edge blocks."""
    down, across = block_grid(block, *x.shape)
    high, wide = (
        max(min(side or size, size), 1) for side, size in zip(block, x.shape, strict=True)
    )
    return host.pad(x, down * high, across * wide).reshape(down, high, across, wide)


def join(blocks: Array, rows: int, cols: int) -> Array:
    down, high, across, wide = blocks.shape
    return blocks.reshape(down * high, across * wide)[:rows, :cols]


def spread(per_block: Array) -> Array:
    """One value a block, shaped to broadcast against `split`."""
    return per_block[:, None, :, None]


def amax(host: Host, size: Array, block: tuple[int, int], *, keep_nan: bool = False) -> Array:
    """The largest of each block of magnitudes. NaN is skipped or, if kept, counts as infinite."""
    size = host.xp.nan_to_num(size, nan=math.inf if keep_nan else 0.0, posinf=math.inf)
    return host.xp.amax(split(host, size, block), (1, 3))
