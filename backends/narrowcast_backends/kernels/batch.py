"""One launch for many tensors, through a table: their addresses, then a record for each tensor.

A record is the tensor's first program, the position of its first operand, and any sizes.
"""

from collections.abc import Sequence

import triton
import triton.language as tl

from narrowcast_backends.program import Buffer, Program
from narrowcast_backends.target import Target, Tile
from narrowcast_core.host import Spec

ELEMENTS = 4096
"""The most to a program: 16 a thread, which leaves a step's four fp32 arrays in the registers."""


def tile(target: Target, rows: int = 1, elements: int = ELEMENTS) -> Tile:
    return Tile(rows, elements // rows, 256 // target.warp_size)


def begin(program: Program) -> Buffer:
    table = program.allocate(Spec((len(program.operands),), "int64"))
    program.table = table.position
    return table


def enlist(program: Program, tensors: Sequence[tuple[int, ...]]) -> tuple[int, dict[str, int]]:
    """From each tensor's count of programs and the rest of its record: their sum, and `find`'s."""
    where = {"records": len(program.operands) + len(program.records), "count": len(tensors)}
    programs = 0
    for count, *rest in tensors:
        program.records += programs, *rest
        programs += count
    return programs, where


@triton.jit
def find(table: tl.tensor, records: tl.tensor, count: tl.tensor, SIZES: tl.constexpr) -> tl.tuple:
    """This program's number within its tensor, and where that one's addresses and sizes are."""
    low, high = count * 0, count
    while high - low > 1:
        middle = (low + high) // 2
        past = tl.load(table + records + middle * (2 + SIZES)) > tl.program_id(0)
        low, high = tl.where(past, low, middle), tl.where(past, middle, high)
    record = table + records + low * (2 + SIZES)
    return tl.program_id(0) - tl.load(record).to(tl.int32), table + tl.load(record + 1), record + 2


@triton.jit
def pointer(entry: tl.tensor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    address = tl.load(entry).to(tl.pointer_type(DTYPE))
    if ALIGNED:
        address = tl.multiple_of(address, 16)
    return address


@triton.jit
def size(entry: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    value = tl.load(entry)
    if ALIGNED:
        value = tl.multiple_of(value, 16)
    return value
