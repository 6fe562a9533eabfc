"""Addressing one member of a stack. If that is in parts, a table has their addresses."""

import triton
import triton.language as tl

from narrowcast_backends.kernels import batch
from narrowcast_backends.program import Buffer, Program
from narrowcast_core.ops.grouped import stacks

_STORED = tl.constexpr(stacks.STORED)


def operands(
    program: Program, start: int, end: int | None = None, each: int = stacks.STORED
) -> tuple[list[Buffer | None], int | None]:
    """A buffer for each array of the stack at those positions, and the kernels' `ENTRY`.

    In place of parts comes the table, with the spec of one part.
    """
    given = program.inputs()[start:end]
    if not stacks.in_parts(program.operands[start:end]):
        return given, None
    table = batch.begin(program)
    return [part and Buffer(table.position, part.spec) for part in given[:each]], start


@triton.jit
def member(
    array: tl.tensor, index: tl.tensor, size: tl.tensor,
    ENTRY: tl.constexpr = None, STEP: tl.constexpr = 1,
) -> tl.tensor:  # fmt: skip
    """`size` is a member's elements. Parts are at every `STEP` entries from `ENTRY` on."""
    if ENTRY is None:
        address = array + index.to(tl.int64) * size
    else:
        entry = array.to(tl.pointer_type(tl.int64)) + ENTRY + STEP * index
        address = batch.pointer(entry, array.dtype.element_ty, True)
    return address


@triton.jit
def codes(
    array: tl.tensor, index: tl.tensor, rows: tl.tensor, stride: tl.tensor,
    ENTRY: tl.constexpr = None,
) -> tl.tensor:  # fmt: skip
    return member(array, index, (index.to(tl.int64) * 0 + rows) * stride, ENTRY, _STORED)


@triton.jit
def scales(
    array: tl.tensor, index: tl.tensor, rows: tl.tensor, stride: tl.tensor, COPY: tl.constexpr,
    ENTRY: tl.constexpr = None,
) -> tl.tensor:  # fmt: skip
    """`COPY` is a quantizer's `Copy`, or a product's `Side`."""
    CAST: tl.constexpr = COPY.cast
    down = 1 if CAST.block[0] == 0 else tl.cdiv(rows, CAST.block[0])
    across = 1 if CAST.block[1] == 0 else tl.cdiv(stride * (8 // CAST.element.bits), CAST.block[1])
    return member(array, index, down * across, ENTRY if ENTRY is None else ENTRY + 1, _STORED)


@triton.jit
def tensor_scale(array: tl.tensor, index: tl.tensor, ENTRY: tl.constexpr = None) -> tl.tensor:
    return member(array, index, 1, ENTRY if ENTRY is None else ENTRY + 2, _STORED)
