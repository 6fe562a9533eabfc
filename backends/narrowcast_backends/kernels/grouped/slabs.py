"""The tables of `Groups`. Each slab's program scans all the sizes, and so waits for no other."""

import triton
import triton.language as tl

from narrowcast_backends.program import Program
from narrowcast_backends.target import Target, Tile
from narrowcast_core.host import Specs
from narrowcast_core.ops.grouped import slabs as core

SLAB = tl.constexpr(core.SLAB)
GROUP, START, END, ORIGIN = map(tl.constexpr, (core.GROUP, core.START, core.END, core.ORIGIN))
_TILE = Tile(1, core.SLAB, 4)


@triton.jit
def read(slabs: tl.tensor, slab: tl.tensor) -> tl.tuple:
    """Its group, its first row, the row past its last, and its origin."""
    entry = slabs + 4 * slab
    return (
        tl.load(entry + GROUP),
        tl.load(entry + START),
        tl.load(entry + END),
        tl.load(entry + ORIGIN),
    )


@triton.jit
def span(spans: tl.tensor, group: tl.tensor) -> tl.tuple:
    return tl.load(spans + 2 * group), tl.load(spans + 2 * group + 1)


@triton.jit
def slabs_kernel(
    sizes: tl.tensor, slabs: tl.tensor, spans: tl.tensor, places: tl.tensor,
    groups: tl.tensor, rows: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    slab, each = tl.program_id(0), tl.arange(0, BLOCK)
    size = tl.load(sizes + each, each < groups, 0).to(tl.int64)
    size = tl.where(each == groups, rows, tl.minimum(tl.maximum(size, 0), rows))
    total = tl.cumsum(size, 0)
    starts, ends = tl.minimum(total - size, rows).to(tl.int32), tl.minimum(total, rows).to(tl.int32)
    counts = (ends - starts + SLAB - 1) // SLAB
    lasts = tl.cumsum(counts, 0)
    firsts = lasts - counts
    tl.store(spans + 2 * each, firsts, (each < groups) & (slab == 0))
    tl.store(spans + 2 * each + 1, lasts, (each < groups) & (slab == 0))

    group = tl.sum(((lasts <= slab) & (each < groups)).to(tl.int32))
    origin = (slab - tl.sum(tl.where(each == group, firsts, 0))) * SLAB
    end = tl.sum(tl.where(each == group, ends, 0))
    start = tl.minimum(tl.sum(tl.where(each == group, starts, 0)) + origin, end)
    end = tl.minimum(start + SLAB, end)
    entry, row = slabs + 4 * slab, tl.arange(0, SLAB)
    tl.store(entry + GROUP, group)
    tl.store(entry + START, start)
    tl.store(entry + END, end)
    tl.store(entry + ORIGIN, origin)
    tl.store(places + start + row, slab * SLAB + row, start + row < end)


def lower(op: core.Slabs, specs: Specs, target: Target) -> Program:
    program = Program(specs)
    slabs, spans, places = map(program.allocate, filter(None, op.infer(specs)))
    groups = spans.spec.shape[0]
    program.launch(
        slabs_kernel,
        slabs.spec.shape[0],
        _TILE,
        sizes=program.inputs()[0],
        slabs=slabs,
        spans=spans,
        places=places,
        groups=groups,
        rows=places.spec.shape[0],
        BLOCK=max(triton.next_power_of_2(groups + 1), 32),
    )
    return program.returning(slabs, spans, places)
