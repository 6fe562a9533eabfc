"""Runs a Program on tensors: on the current stream, with PyTorch's allocator."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowcast.torch._upload import Mirror, is_capturing, upload
from narrowcast_backends.memory import plan_memory
from narrowcast_backends.program import Program
from narrowcast_backends.runtime import Executable
from narrowcast_core.host import Arrays, Spec

# Private, and what Inductor's own code calls. Host time decides the speed of mid-sized layers.
_guards: Any = torch._C._dynamo.guards
raw_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0)
_current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", lambda: 0)

IN_GRAPH = ContextVar("in_graph", default=False)
"""Inductor warms a CUDA graph up in its own pool, and raises if an op keeps any of that memory."""


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class _Prepared(NamedTuple):
    """A Program's buffers, by position. One more, which stays None, follows them."""

    given: list[int]
    blanks: list[None]
    """For all but the operands."""
    scratch: int
    shared: list[tuple[int, int]]
    """Those in the scratch, and their offsets."""
    steps: list[Any]
    """For each: the layouts of the tensors to make before it, and what to free after it."""
    results: list[int]


def _prepare(program: Program) -> _Prepared:
    first, fresh = len(program.operands), list(program.fresh)
    if program.table is not None:
        fresh[program.table - first] = Spec((0,), "int64")  # It has memory of its own.
        program = dataclasses.replace(program, fresh=fresh)

    def layout(position: int) -> tuple[Any, ...]:
        shape, dtype = fresh[position - first]
        return position, shape, dense_strides(shape), getattr(torch, dtype)

    scratch, offsets, born, dead = plan_memory(program, lambda name: getattr(torch, name).itemsize)
    apart = {position for step in born for position in step}
    return _Prepared(
        [i for i, spec in enumerate(program.operands) if spec],
        [None] * (len(fresh) + 1),
        scratch,
        [(i, offset) for i, offset in enumerate(offsets, first) if i not in apart],
        [(list(map(layout, made)), freed) for made, freed in zip(born, dead, strict=True)],
        [-1 if i is None else i for i in program.results],
    )


@functools.lru_cache(maxsize=64)
def _table(addresses: tuple[int, ...], device: torch.device, stream: int) -> Tensor:
    """The same layers come back every step, so this copy to the device is made once."""
    return upload(addresses, torch.int64, device)


def launch(executable: Executable, arrays: Sequence[Any]) -> Arrays:
    """An operand that had to be copied is updated in the copy, which the results then hold."""
    ordinal = arrays[0].get_device()
    if ordinal < 0:
        ordinal, stream, empty = 0, 0, _guards._empty_strided_cpu
    elif ordinal == _current_device():
        stream, empty = raw_stream(ordinal), _guards._empty_strided_cuda
    else:
        with torch.cuda.device(ordinal):
            return launch(executable, arrays)
    program = executable.program
    if executable.prepared is None:
        executable.prepared = _prepare(program)
    given, blanks, scratch_size, shared, steps, results = executable.prepared

    buffers = [*arrays, *blanks]
    addresses = [0] * len(buffers)
    for i in given:
        if (x := arrays[i]) is not None:
            if not (address := x.data_ptr()):
                raise TypeError(
                    f"a {type(x).__name__} has no memory for a kernel; pass a plain one"
                )
            # A contiguous view can still start off the 16-byte boundary that kernels assume.
            if address % 16 or not x.is_contiguous() or x.is_neg():
                buffers[i] = x.detach().clone(memory_format=torch.contiguous_format)
                address = buffers[i].data_ptr()
            addresses[i] = address
    if scratch_size:
        scratch = empty((scratch_size,), (1,), torch.uint8)
        base = scratch.data_ptr()
        for i, offset in shared:
            addresses[i] = base + offset
    if program.table is not None:
        entries, device = addresses[: len(arrays)] + program.records, arrays[0].device
        if IN_GRAPH.get() or is_capturing(device):
            table = Mirror(torch.int64, device).holding(entries)
        else:
            table = _table(tuple(entries), device, stream)
        addresses[program.table] = table.data_ptr()
    executable.runtime.activate(ordinal)
    for (call, pick), (born, dead) in zip(executable.bind(ordinal), steps, strict=True):
        for i, shape, strides, dtype in born:
            buffers[i] = empty(shape, strides, dtype)
            addresses[i] = buffers[i].data_ptr()
        call(stream, *pick(addresses))
        for i in dead:
            buffers[i] = None  # The allocator reuses it only for later work on this stream.
    return tuple(map(buffers.__getitem__, results))
