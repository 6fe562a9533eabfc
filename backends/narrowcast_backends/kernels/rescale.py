"""Many tensors times one factor: a launch for each pair of dtypes."""

import math
from collections import defaultdict

import triton
import triton.language as tl

from narrowcast_backends.kernels import batch
from narrowcast_backends.program import Program
from narrowcast_backends.target import Target
from narrowcast_core.cast import cdiv
from narrowcast_core.host import Specs
from narrowcast_core.ops.rescale import PAIRS, Rescale


@triton.jit
def rescale_kernel(
    table: tl.tensor, factor: tl.tensor, flag: tl.tensor, records: tl.tensor, count: tl.tensor,
    SOURCE: tl.constexpr, OUT: tl.constexpr, WHOLE: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    tile, addresses, sizes = batch.find(table, records, count, 1)
    index = tile.to(tl.int64) * COLS + tl.arange(0, COLS)
    inside = index < batch.size(sizes, WHOLE)
    v = tl.load(batch.pointer(addresses, SOURCE, True) + index, inside, 0.0).to(tl.float32)
    tl.store(batch.pointer(addresses + 1, OUT, True) + index, (v * tl.load(factor)).to(OUT), inside)
    tl.store(flag, 1, tl.sum(v * 0.0) != 0)  # Zero times an inf or a NaN is NaN.


def lower(op: Rescale, specs: Specs, target: Target) -> Program:
    program, tile = Program(specs), batch.tile(target)
    factor, flag, *pairs = filter(None, program.inputs())
    table, kinds = batch.begin(program), defaultdict(list)
    for i, (source, out) in enumerate(zip(pairs[::2], pairs[1::2], strict=True)):
        size = math.prod(source.spec.shape)
        kind = getattr(tl, source.spec.dtype), getattr(tl, out.spec.dtype), size % 16 == 0
        kinds[kind].append((cdiv(size, tile.cols), PAIRS + 2 * i, size))
    for kind, tensors in kinds.items():
        programs, where = batch.enlist(program, tensors)
        constants = dict(zip(("SOURCE", "OUT", "WHOLE"), kind, strict=True), COLS=tile.cols)
        buffers = {"table": table, "factor": factor, "flag": flag}
        program.launch(rescale_kernel, programs, tile, **buffers, **where, **constants)
    return program.returning(flag, *pairs[1::2])
