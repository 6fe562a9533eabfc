"""When a Program's buffers must exist, for a frontend that allocates them itself."""

import math
from collections.abc import Callable
from typing import NamedTuple

from narrowcast_backends.program import Program
from narrowcast_core.cast import round_up

SHARED_BELOW = 2**20
"""Bytes. Smaller temporaries share one allocation, which saves host time and costs little room."""
_ALIGNMENT = 256  # What cuBLASLt asks of its workspace.


class Memory(NamedTuple):
    """Results and large temporaries are allocated as late, and freed as early, as can be."""

    scratch: int
    offsets: list[int]
    """Into the scratch, for each fresh buffer that lives there."""
    born: list[list[int]]
    """For each step, the positions to allocate before it."""
    dead: list[list[int]]
    """And those to free after it."""


def plan_memory(program: Program, itemsize: Callable[[str], int]) -> Memory:
    scratch, offsets = 0, []
    born: list[list[int]] = [[] for _ in program.steps]
    dead: list[list[int]] = [[] for _ in program.steps]
    for position, (shape, dtype) in enumerate(program.fresh, len(program.operands)):
        size, is_result = math.prod(shape) * itemsize(dtype), position in program.results
        offsets.append(scratch)
        if not is_result and size < SHARED_BELOW:
            scratch += round_up(size, _ALIGNMENT)
        elif position != program.table:
            uses = [i for i, step in enumerate(program.steps) if position in step.buffers]
            born[uses[0]].append(position)
            dead[uses[-1]] += [] if is_result else [position]
    return Memory(scratch, offsets, born, dead)
