"""Running a Program on raw addresses. This is all that a frontend needs to launch one."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, Protocol, TypeAlias

from narrowcast_backends.program import Launch, Program, Step
from narrowcast_backends.target import Target
from narrowcast_core.capabilities import Version
from narrowcast_core.host import Arrays, Host

Call: TypeAlias = Callable[..., None]
"""Takes a stream handle, then the addresses of a step's buffers."""


class Gpu(NamedTuple):
    name: str
    arch: str


class Runtime(Protocol):
    """A vendor's driver, or the interpreter that stands in for it."""

    platform: str
    """XLA's name for where the buffers live."""
    gpus: Sequence[Gpu]

    def versions(self) -> dict[str, Version]: ...

    def target(self, device: int) -> Target: ...

    def activate(self, device: int) -> None:
        """Makes `device` this thread's. A new thread has none, nor may autograd's."""

    def active(self) -> int: ...

    def workspace(self, problem: Any, device: int) -> int:
        """The bytes of scratch memory that the vendor's BLAS wants, or DeclinedError."""
        return 0

    def bind(self, step: Step, device: int) -> Call:
        """Compiles, loads or plans. It leaves the thread's device as it was."""


class Launcher(Host, Protocol):
    def launch(self, executable: Executable, arrays: Arrays) -> Arrays:
        """Allocates the program's fresh buffers, and runs it on the framework's stream."""


Route: TypeAlias = Callable[[Launcher, Arrays], Arrays]
"""One way to run one op, at fixed shapes."""


_Picker: TypeAlias = Callable[[Sequence[int]], Any]


def _picker(positions: tuple[int, ...]) -> _Picker:
    """For a single position, `itemgetter` would give an item, not a sequence."""
    return (
        itemgetter(*positions)
        if positions[1:]
        else itemgetter(slice(positions[0], positions[0] + 1))
    )


class Executable:
    """A Program and the runtime for it. Each device binds the steps once."""

    def __init__(self, program: Program, runtime: Runtime, device: int) -> None:
        self.program, self.runtime = program, runtime
        self.prepared: Any = None  # The frontend's, for what it works out once.
        self._calls: dict[int, list[tuple[Call, _Picker]]] = {}
        self.bind(device)

    def bind(self, device: int) -> list[tuple[Call, _Picker]]:
        if device in self._calls:
            return self._calls[device]
        calls = [
            (self.runtime.bind(step, device), _picker(step.buffers)) for step in self.program.steps
        ]
        return self._calls.setdefault(device, calls)

    def __call__(self, host: Launcher, arrays: Arrays) -> Arrays:
        return host.launch(self, arrays)

    def run(self, device: int, stream: int, addresses: Sequence[int]) -> None:
        """`device` must be active."""
        for call, pick in self.bind(device):
            call(stream, *pick(addresses))


def checked(result: tuple[Any, ...]) -> Any:
    """Both vendors' bindings return `(status, *values)`."""
    if result[0]:
        raise RuntimeError(f"the GPU driver returned {result[0]!r}")
    return result[1] if len(result) > 1 else None


def kernel_call(launch: Launch, start: Callable[..., Any], function: Any, metadata: Any) -> Call:
    """`start` is `cuLaunchKernel` or `hipModuleLaunchKernel`, which take the same arguments."""
    # An 8-byte slot an argument (little-endian, so an int32 reads its low half), and two null
    # slots for the scratch pointers that Triton appends to every kernel.
    values = [*(0 for _ in launch.buffers), *launch.sizes, 0, 0]
    slots = (ctypes.c_uint64 * len(values))(*values)
    first = ctypes.addressof(slots)
    table = (ctypes.c_void_p * len(values))(*range(first, first + ctypes.sizeof(slots), 8))
    fill = struct.Struct(f"{len(launch.buffers)}Q").pack_into
    threads = metadata.num_warps * metadata.target.warp_size
    head = function, launch.programs, 1, 1, threads, 1, 1, metadata.shared
    lock = threading.Lock()  # The launch releases the GIL before it reads the slots.

    def call(stream: int, *addresses: int) -> None:
        with lock:
            fill(slots, 0, *addresses)
            result = start(*head, stream, ctypes.addressof(table), 0)
        if result[0]:
            checked(result)

    return call
