"""Discovery and launches, through hip-python."""

import contextlib
import functools
import importlib.util
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

from hip import hip

from narrowcast_backends.program import Kernel, Launch, Step
from narrowcast_backends.rocm.targets import TARGETS
from narrowcast_backends.runtime import Call, Gpu, Runtime, checked, kernel_call
from narrowcast_backends.target import DeclinedError, Target, find_target
from narrowcast_core.capabilities import Version, canonical_arch


def _loaded_runtimes() -> set[str]:
    return set(re.findall(r"/.*/libamdhip64[^/\s]*$", Path("/proc/self/maps").read_text(), re.M))


@contextlib.contextmanager
def _preferring_the_loaded_runtime() -> Iterator[None]:
    """PyTorch's wheel has its own HIP runtime, and a stream means nothing to another copy.

    hip-python 7 opens the library by name, and so finds that one; 10 looks for a path of its own.
    """
    loaded = _loaded_runtimes()
    if not loaded or importlib.util.find_spec("rocm") is None:
        yield
        return
    paths: Any = importlib.import_module("rocm.bindings.util.paths")
    stock, paths.get_library_path = paths.get_library_path, lambda *_, **__: min(loaded).encode()
    try:
        yield
    finally:
        paths.get_library_path = stock


def _text(value: Any) -> str:
    return (value if isinstance(value, str) else value.decode()).split("\0")[0]


def _describe(ordinal: int) -> Gpu:
    try:
        found = checked(hip.hipGetDeviceProperties(ordinal))
    except TypeError:  # Before 10.0, hip-python fills in the caller's struct.
        found = hip.hipDeviceProp_t()
        checked(hip.hipGetDeviceProperties(found, ordinal))
    return Gpu(_text(found.name), canonical_arch(_text(found.gcnArchName)))


@functools.cache
def _load(kernel: Kernel, target: Target, device: int) -> tuple[Any, Any, bytes]:
    """A module belongs to the active device. The runtime may read the code later, so it is kept."""
    from narrowcast_backends.compiler import compile_kernel  # Discovery works without Triton.

    if len(runtimes := _loaded_runtimes()) > 1:
        raise DeclinedError(
            f"this process has two HIP runtimes, {sorted(runtimes)}; import and start the "
            "framework before the first call into narrowcast"
        )
    compiled = compile_kernel(kernel, target)
    code, meta = compiled.asm["hsaco"], compiled.metadata
    module = checked(hip.hipModuleLoadData(code))
    return checked(hip.hipModuleGetFunction(module, meta.name.encode())), meta, code


def _start(*arguments: Any) -> Any:
    """hip-python wants None, not 0, for the last argument, `extra`."""
    return hip.hipModuleLaunchKernel(*arguments[:-1], None)


class Driver(Runtime):
    platform = "ROCM"

    def __init__(self) -> None:
        with _preferring_the_loaded_runtime():
            count = checked(hip.hipGetDeviceCount())
        self.gpus: Sequence[Gpu] = [_describe(i) for i in range(count)]
        if not self.gpus:
            raise RuntimeError("the driver reports no GPU")

    def versions(self) -> dict[str, Version]:
        number = checked(hip.hipRuntimeGetVersion())
        return {"hip": (number // 10_000_000, number // 100_000 % 100)}

    def target(self, device: int) -> Target:
        return find_target(TARGETS, self.gpus[device].arch)

    def activate(self, device: int) -> None:
        checked(hip.hipSetDevice(device))

    def active(self) -> int:
        return int(checked(hip.hipGetDevice()))

    def bind(self, step: Step, device: int) -> Call:
        launch, previous = cast(Launch, step), self.active()
        self.activate(device)
        try:
            function, meta, _ = _load(launch.kernel, self.target(device), device)
        finally:
            self.activate(previous)
        return kernel_call(launch, _start, function, meta)
