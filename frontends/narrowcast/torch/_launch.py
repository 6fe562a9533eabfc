"""Runs a Program on tensors: on the current stream, with PyTorch's allocator."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from narrowcast_backends.runtime import Executable
from narrowcast_core.host import Arrays

# Private, and what Inductor's own code calls. Host time decides the speed of mid-sized layers.
_guards: Any = torch._C._dynamo.guards
_EMPTY = {"cpu": _guards._empty_strided_cpu, "cuda": _guards._empty_strided_cuda}
_raw_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0)
_current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", lambda: 0)


def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()


def _dense(x: Tensor) -> Tensor:
    """A contiguous view can still start off the 16-byte boundary that kernels assume."""
    if x.is_contiguous() and not x.data_ptr() % 16 and not x.is_neg():
        return x
    return x.detach().clone(memory_format=torch.contiguous_format)


@functools.lru_cache(maxsize=64)
def _table(addresses: tuple[int, ...], device: torch.device, stream: int) -> Tensor:
    """The same layers come back every step, so this copy to the device is made once."""
    table = torch.tensor(addresses, dtype=torch.int64, device="cpu")
    return table if device.type == "cpu" else table.pin_memory().to(device, non_blocking=True)


def launch(executable: Executable, arrays: Arrays) -> Arrays:
    device = arrays[0].device
    ordinal, stream = 0, 0
    if device.type == "cuda":
        ordinal = device.index
        if ordinal != _current_device():
            with torch.cuda.device(ordinal):
                return launch(executable, arrays)
        stream = _raw_stream(ordinal)
    program = executable.program
    if executable.prepared is None:
        executable.prepared = [
            (s.shape, _strides(s.shape), getattr(torch, s.dtype)) for s in program.fresh
        ]

    empty = _EMPTY[device.type]
    buffers = [None if x is None else _dense(x) for x in arrays]
    buffers += [empty(*layout) for layout in executable.prepared]
    addresses = [0 if x is None else x.data_ptr() for x in buffers]
    if program.table is not None:
        table = _table(tuple(addresses[: len(arrays)]), device, stream)
        addresses[program.table] = table.data_ptr()
    executable.runtime.activate(ordinal)
    executable.run(ordinal, stream, addresses)
    return tuple([None if i is None else buffers[i] for i in program.results])
