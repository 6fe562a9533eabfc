"""Runs a Program on tensors: on the current stream, with PyTorch's allocator."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowcast_backends.program import Program
from narrowcast_backends.runtime import Executable
from narrowcast_core.cast import round_up
from narrowcast_core.host import Arrays

# Private, and what Inductor's own code calls. Host time decides the speed of mid-sized layers.
_guards: Any = torch._C._dynamo.guards
_raw_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0)
_current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", lambda: 0)

_SCRATCH_ALIGNMENT = 256  # What cuBLASLt asks of its workspace.


class _Memory(NamedTuple):
    """Each result gets a tensor of its own. All other fresh buffers share one allocation."""

    results: list[tuple[int, tuple[Any, ...]]]
    scratch: int
    offsets: list[int]


def _plan_memory(program: Program) -> _Memory:
    results, scratch, offsets = [], 0, []
    for position, (shape, name) in enumerate(program.fresh, len(program.operands)):
        dtype = getattr(torch, name)
        offsets.append(scratch)
        if position in program.results:
            strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
            results.append((position, (shape, strides, dtype)))
        else:
            scratch += round_up(math.prod(shape) * dtype.itemsize, _SCRATCH_ALIGNMENT)
    return _Memory(results, scratch, offsets)


@functools.lru_cache(maxsize=64)
def _table(addresses: tuple[int, ...], device: torch.device, stream: int) -> Tensor:
    """The same layers come back every step, so this copy to the device is made once."""
    table = torch.tensor(addresses, dtype=torch.int64, device="cpu")
    return table if device.type == "cpu" else table.pin_memory().to(device, non_blocking=True)


def launch(executable: Executable, arrays: Sequence[Any]) -> Arrays:
    """An operand that had to be copied is updated in the copy, which the results then hold."""
    ordinal = arrays[0].get_device()
    if ordinal < 0:
        ordinal, stream, empty = 0, 0, _guards._empty_strided_cpu
    elif ordinal == _current_device():
        stream, empty = _raw_stream(ordinal), _guards._empty_strided_cuda
    else:
        with torch.cuda.device(ordinal):
            return launch(executable, arrays)
    program = executable.program
    if executable.prepared is None:
        executable.prepared = _plan_memory(program)
    results, scratch_size, offsets = executable.prepared

    buffers, addresses = list(arrays), [0] * len(arrays)
    for i, x in enumerate(arrays):
        if x is not None:
            address = x.data_ptr()
            # A contiguous view can still start off the 16-byte boundary that kernels assume.
            if address % 16 or not x.is_contiguous() or x.is_neg():
                buffers[i] = x.detach().clone(memory_format=torch.contiguous_format)
                address = buffers[i].data_ptr()
            addresses[i] = address
    scratch = empty((scratch_size,), (1,), torch.uint8) if scratch_size else None
    base = 0 if scratch is None else scratch.data_ptr()
    addresses += [base + offset for offset in offsets]
    buffers += [None] * len(offsets)
    for i, layout in results:
        buffers[i] = result = empty(*layout)
        addresses[i] = result.data_ptr()
    if program.table is not None:
        table = _table(tuple(addresses[: len(arrays)]), arrays[0].device, stream)
        addresses[program.table] = table.data_ptr()
    executable.runtime.activate(ordinal)
    executable.run(ordinal, stream, addresses)
    return tuple([None if i is None else buffers[i] for i in program.results])
