"""Discovery and launches, through the CUDA driver API. Discovery creates no context."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

from cuda.bindings import driver

from narrowcast_backends.cuda import cublaslt
from narrowcast_backends.cuda.gemm import Gemm, Problem
from narrowcast_backends.cuda.targets import TARGETS
from narrowcast_backends.program import Kernel, Launch, Step
from narrowcast_backends.runtime import Call, Gpu, Runtime, checked, kernel_call
from narrowcast_backends.target import Target, find_target
from narrowcast_core.capabilities import Version

_DEFAULT_SHARED_MEMORY = 48 * 1024


def _describe(ordinal: int) -> Gpu:
    device, attributes = checked(driver.cuDeviceGet(ordinal)), driver.CUdevice_attribute
    major, minor = (
        checked(driver.cuDeviceGetAttribute(attribute, device))
        for attribute in (
            attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        )
    )
    name = checked(driver.cuDeviceGetName(256, device)).split(b"\0")[0].decode()
    return Gpu(name, f"sm{major}{minor}")


@functools.cache
def _context(device: int) -> Any:
    """The primary context, which is the one that both frameworks use."""
    return checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device))))


@contextlib.contextmanager
def _on(device: int) -> Iterator[None]:
    checked(driver.cuCtxPushCurrent(_context(device)))
    try:
        yield
    finally:
        checked(driver.cuCtxPopCurrent())


@functools.cache
def _load(kernel: Kernel, target: Target, device: int) -> tuple[Any, Any]:
    from narrowcast_backends.compiler import compile_kernel  # Discovery works without Triton.

    compiled = compile_kernel(kernel, target)
    meta = compiled.metadata
    library = checked(driver.cuLibraryLoadData(compiled.asm["cubin"], None, None, 0, None, None, 0))
    handle = checked(driver.cuLibraryGetKernel(library, meta.name.encode()))
    if meta.shared > _DEFAULT_SHARED_MEMORY:
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuKernelSetAttribute(limit, meta.shared, handle, device))
    return driver.CUfunction(int(handle)), meta


class Driver(Runtime):
    platform = "CUDA"

    def __init__(self) -> None:
        checked(driver.cuInit(0))
        self.gpus: Sequence[Gpu] = [_describe(i) for i in range(checked(driver.cuDeviceGetCount()))]
        if not self.gpus:
            raise RuntimeError("the driver reports no GPU")

    def versions(self) -> dict[str, Version]:
        number = checked(driver.cuDriverGetVersion())
        return {"cuda": (number // 1000, number % 1000 // 10)}

    def target(self, device: int) -> Target:
        target = find_target(TARGETS, self.gpus[device].arch)
        # Triton 3.6 keeps the FP8 conversions of the first target that a process compiles for.
        return replace(target, converts=()) if len({gpu.arch for gpu in self.gpus}) > 1 else target

    def activate(self, device: int) -> None:
        checked(driver.cuCtxSetCurrent(_context(device)))

    def active(self) -> int:
        return int(checked(driver.cuCtxGetDevice()))

    def workspace(self, problem: Problem, device: int) -> int:
        with _on(device):
            return cublaslt.plan(problem, device, cublaslt.WORKSPACE_LIMIT).workspace

    def bind(self, step: Step, device: int) -> Call:
        with _on(device):
            if isinstance(step, Launch):
                loaded = _load(step.kernel, self.target(device), device)
                return kernel_call(step, driver.cuLaunchKernel, *loaded)
            gemm = cast(Gemm, step)
            best = cublaslt.plan(gemm.problem, device, cublaslt.WORKSPACE_LIMIT)
            # JAX sizes the workspace on one device, and may then run on another.
            fits = best.workspace <= gemm.workspace
            return best if fits else cublaslt.plan(gemm.problem, device, gemm.workspace)
