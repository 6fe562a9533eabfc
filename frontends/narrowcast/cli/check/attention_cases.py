"""FP8 attention's ops, and the shapes of their operands."""

from collections.abc import Iterator

from narrowcast_core.cast import Cast
from narrowcast_core.ops.attention import Attend

TOLERANCE = 8e-3
"""Relative L2. The output is rounded to bfloat16, and an error of 2^-12 in a logit, as from
Hopper's accumulator, rounds one weight in 400 the other way, by a tenth of its size."""


def cases(cast: Cast, length: int) -> Iterator[tuple[str, Attend, list[tuple[int, ...]]]]:
    """`length` is above 128, so that there are blocks that need no mask."""
    for name, op, (b, s, t), (h, g), (d, e) in (
        (
            "causal",
            Attend(cast, "bfloat16", 0.03, right=0),
            (1, length, length),
            (2, 1),
            (128, 128),
        ),
        (
            "window",
            Attend(cast, "float16", 0.1, 140, 3, True, True),
            (2, 9, length),
            (2, 2),
            (20, 9),
        ),
    ):
        sides = (s, h, d), (t, g, d), (t, g, e)
        yield (
            name,
            op,
            [(n, b, *rest) if op.sequence_first else (b, n, *rest) for n, *rest in sides],
        )
