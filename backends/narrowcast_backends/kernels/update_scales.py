"""The delayed-scaling update: one launch for all layers, through a table of their addresses."""

from dataclasses import dataclass

import triton
import triton.language as tl

from narrowcast_backends.kernels import scales
from narrowcast_backends.kernels.scales import AMAX, FITTED, FP32_MAX, MULTIPLIER, PAST
from narrowcast_backends.program import Buffer, Program
from narrowcast_backends.target import DeclinedError, Target, Tile
from narrowcast_core.host import Spec, Specs
from narrowcast_core.ops.update_scales import HEAD, UpdateScales

_HEAD = tl.constexpr(HEAD)
_TILE = Tile(1, 1024, 4)


@dataclass(frozen=True)
class Maxima:
    """Triton would take a bare tuple for several arguments."""

    tops: tuple[float, ...]
    """Those of a state's first rows, which the others repeat."""
    period: int

    @staticmethod
    def of(tops: tuple[float, ...]) -> "Maxima":
        count = len(tops)
        period = next(n for n in range(1, count + 1) if tops[:n] * (count // n) == tops)
        return Maxima(tops[:period], period)


@triton.jit
def _advance(
    row: tl.tensor, now: tl.tensor, width: tl.tensor, length: tl.tensor,
    TOP: tl.constexpr, HEADROOM: tl.constexpr, MOST_RECENT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    s = scales.current_multiplier(row, TOP)
    if now > 0:
        amax, oldest = now, width - (length - 1)
        for start in range(PAST, width, BLOCK):
            i = start + tl.arange(0, BLOCK)
            kept = (i >= oldest) & (i < width)
            if not MOST_RECENT:
                amax = tl.maximum(amax, tl.max(tl.load(row + i, kept, 0.0)))
            newer = tl.load(row + i + 1, kept & (i + 1 < width), now)
            tl.debug_barrier()  # The shift is in place: a block is read whole, then written.
            tl.store(row + i, tl.where(kept, newer, 0.0), i < width)
        fitted = tl.minimum(scales.divide(TOP * HEADROOM, amax), FP32_MAX)
        tl.store(row + MULTIPLIER, tl.where(amax < float("inf"), fitted, s))
        tl.store(row + FITTED, TOP)
        tl.store(row + AMAX, 0.0)


@triton.jit
def update_scales_kernel(
    table: tl.tensor, given: tl.tensor, heads: tl.tensor,
    rows: tl.tensor, width: tl.tensor, length: tl.tensor,
    MAXIMA: tl.constexpr, HEADROOM: tl.constexpr, MOST_RECENT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    layer, slot = tl.program_id(0) // rows, tl.program_id(0) % rows
    row = tl.load(table + layer).to(tl.pointer_type(tl.float32)) + slot * width
    head = tl.arange(0, _HEAD)
    tl.store(heads + tl.program_id(0) * _HEAD + head, tl.load(row + head))
    now = tl.load(row + AMAX) if given is None else tl.load(given + tl.program_id(0))
    tl.debug_barrier()
    PERIOD: tl.constexpr = MAXIMA.period
    for which in tl.static_range(PERIOD):
        if MAXIMA.tops[which] > 0:  # noqa: SIM102 (one is decided at compile time)
            if slot % PERIOD == which:
                _advance(row, now, width, length, MAXIMA.tops[which], HEADROOM, MOST_RECENT, BLOCK)


def lower(op: UpdateScales, specs: Specs, target: Target) -> Program:
    if callable(op.rule.amax) or op.rule.multiplier:
        raise DeclinedError("the recipe's own functions can only run in the framework")
    program = Program(specs)
    states = [buffer for buffer in program.inputs() if buffer]
    table: Buffer = program.allocate(Spec((len(states),), "int64"))
    given = states.pop() if op.given else None
    heads = program.allocate(Spec((len(states), len(op.maxima), HEAD), "float32"))
    program.table = table.position
    program.launch(
        update_scales_kernel,
        len(op.maxima) * len(states),
        _TILE,
        table=table,
        given=given,
        heads=heads,
        rows=len(op.maxima),
        width=states[0].spec.shape[1],
        length=op.rule.length,
        MAXIMA=Maxima.of(op.maxima),
        HEADROOM=2.0**-op.rule.margin,
        MOST_RECENT=op.rule.amax == "most_recent",
        BLOCK=_TILE.cols,
    )
    return program.returning(*states, heads)
