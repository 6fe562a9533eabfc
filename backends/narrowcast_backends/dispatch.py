"""Finds the backends, once, and sends each call to the one for its operands' device."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import os
import re
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from narrowcast_backends import reference
from narrowcast_backends.runtime import Route, Runtime
from narrowcast_backends.target import DeclinedError
from narrowcast_backends.user_kernel import UserKernel
from narrowcast_core.capabilities import (
    ARCHITECTURES,
    CPU,
    Capabilities,
    Version,
    canonical_arch,
)
from narrowcast_core.checks import check_choice
from narrowcast_core.host import Specs
from narrowcast_core.ops.op import Op
from narrowcast_core.plan import Setting

if TYPE_CHECKING:
    from narrowcast_backends.backend import Backend

VENDORS = "cuda", "rocm"
"""Each is a package with `driver.Driver`, `backend.BACKEND` and `targets.TARGETS`."""


class Device(NamedTuple):
    """Where a call's operands live: "cpu", "gpu", or another kind, which gets the reference."""

    kind: str = "cpu"
    ordinal: int = 0
    arch: str = CPU


class FallbackWarning(RuntimeWarning):
    """A call is taking a slower path than was asked for, such as the reference on a GPU."""


def vendor_of(arch: str) -> str:
    return "cuda" if arch.startswith("sm") else "rocm"


def parse_version(text: str) -> Version:
    return tuple(map(int, re.findall(r"\d+", text)[:3]))


class Dispatcher:
    """The backends of this process. `backend` and `arch` are the two environment variables."""

    def __init__(self, backend: str | None, arch: str | None) -> None:
        if backend:
            check_choice("NARROWCAST_BACKEND", backend, ("reference", *VENDORS))
        self.requested, self.arch = backend, arch and canonical_arch(arch)
        if self.arch and not re.fullmatch(r"sm\d+|gfx[\da-f]+|cpu", self.arch):
            raise ValueError(
                f"NARROWCAST_ARCH={arch!r} names no architecture; "
                f"unset it, or use one of {', '.join(ARCHITECTURES)}"
            )
        self.backend: Backend | None = None
        self.errors: dict[str, str] = {}
        """By vendor, why its backend is not in use."""
        self.drivers: dict[str, Runtime] = {}
        self.versions: dict[str, Version] = {}
        self.interpreted = False
        self.tuned = True
        self._warned: set[tuple[str, str]] = set()
        for vendor in VENDORS:
            self._discover(vendor)
        if backend in VENDORS and backend is not None:
            self._insist(backend)

    def _discover(self, vendor: str) -> None:
        try:
            driver = importlib.import_module(f"{__package__}.{vendor}.driver").Driver()
            self.drivers[vendor] = driver
            self.versions |= driver.versions()
            if self.backend or self.requested not in (None, vendor):
                self.errors[vendor] = f"the {self.requested or self.name} backend was chosen"
            else:
                self._load(vendor, driver)
        except Exception as error:  # What a missing driver raises varies by binding and version.
            self.errors[vendor] = _explain(error, vendor)

    def _load(self, vendor: str, runtime: Runtime) -> None:
        self.versions["triton"] = parse_version(importlib.import_module("triton").__version__)
        self.backend = importlib.import_module(f"{__package__}.{vendor}.backend").BACKEND(runtime)

    def _insist(self, vendor: str) -> None:
        """A backend asked for by name runs on its GPU, or in the interpreter, or raises."""
        present = [gpu.arch for gpu in self.drivers[vendor].gpus] if vendor in self.drivers else []
        if not self.arch or self.arch in present:
            if self.backend is None:
                raise RuntimeError(
                    f"NARROWCAST_BACKEND={vendor}, but that backend did not load: "
                    f"{self.errors[vendor]}. Unset it, or also set NARROWCAST_ARCH to interpret it"
                )
            return
        targets = importlib.import_module(f"{__package__}.{vendor}.targets").TARGETS
        check_choice(f"with NARROWCAST_BACKEND={vendor}, NARROWCAST_ARCH", self.arch, targets)
        try:
            interpreter = importlib.import_module(f"{__package__}.interpreter")
            self._load(vendor, interpreter.Interpreter(targets[self.arch]))
        except ImportError as error:
            raise ImportError(
                f"cannot interpret {self.arch}: {_explain(error, 'triton')}"
            ) from error
        self.interpreted = True

    @property
    def name(self) -> str:
        return self.backend.name if self.backend else "reference"

    def default_device(self) -> Device:
        """This machine's first GPU, as the drivers report it."""
        gpus = [gpu for driver in self.drivers.values() for gpu in driver.gpus]
        return Device("gpu", 0, gpus[0].arch) if gpus else Device()

    def capabilities(self, device: Device) -> Capabilities:
        if self.arch or device.kind != "gpu":
            return Capabilities(self.arch or CPU)
        return Capabilities(device.arch, self.versions, self.obstacle(device))

    def admit_if_forced(self, setting: Setting) -> None:
        """A forced architecture holds for every device. Otherwise the gate waits for a layer's."""
        if self.arch:
            Capabilities(self.arch).admit(setting)

    def obstacle(self, device: Device) -> str:
        """Why no backend serves this GPU; empty if one does."""
        vendor = vendor_of(device.arch)
        if self.interpreted:
            return f"the {self.name} backend is interpreting {self.arch}, on the CPU"
        return (
            f"the {vendor} backend is not in use: {self.errors[vendor]}"
            if vendor in self.errors
            else ""
        )

    def serves(self, device: Device) -> bool:
        """Whether calls on `device` go to kernels."""
        if self.interpreted:
            return device.kind == "cpu"
        return device.kind == "gpu" and not self.obstacle(device)

    def route(self, op: Op, specs: Specs, device: Device) -> Route:
        """Checks the operands, and picks how to run the op. Callers cache the answer."""
        results = op.infer(specs)
        idle = isinstance(op, UserKernel) and op.idle
        if idle or any(0 in spec.shape for spec in specs + results if spec):
            return reference.route(op)  # There is nothing to launch.
        if isinstance(op, UserKernel) and device.kind != "cpu":  # Only a CPU can interpret it.
            if not (self.backend and self.serves(device)):
                why = self.obstacle(device) if device.kind == "gpu" else "no backend serves it"
                raise RuntimeError(f"a Triton kernel cannot run on this {device.kind}: {why}")
            return self.backend.route(op, specs, device.ordinal)
        if self.backend and self.serves(device):
            try:
                return self.backend.route(op, specs, device.ordinal, self.tuned)
            except DeclinedError as reason:
                self.warn(type(op).__name__, f"the {self.name} backend declined it: {reason}")
            except Exception as error:
                self.warn(type(op).__name__, f"the {self.name} backend failed: {error!r}")
        elif device.kind == "gpu" and self.requested != "reference":
            self.warn("Everything", self.obstacle(device))
        return reference.route(op)

    def warn(self, what: str, reason: str) -> None:
        if (what, reason) not in self._warned:
            message = f"{what} runs on narrowcast's slow reference backend: {reason}"
            warnings.warn(message, FallbackWarning, stacklevel=2)
            self._warned.add((what, reason))

    def portable(self) -> Dispatcher:
        """The same backend without its vendor's BLAS binding: the path that ROCm always takes."""
        other = copy.copy(self)
        other.tuned = False
        return other


def _explain(error: Exception, extra: str) -> str:
    if isinstance(error, ModuleNotFoundError):
        extra = "triton" if error.name in ("triton", "ml_dtypes") else extra
        return f"{error}; install narrowcast[{extra}]"
    return " ".join(f"{type(error).__name__}: {error}".split())


_overrides: list[Dispatcher] = []


@functools.cache
def _from_environment() -> Dispatcher:
    backend, arch = (os.environ.get(f"NARROWCAST_{n}", "").strip() for n in ("BACKEND", "ARCH"))
    return Dispatcher(backend.lower() or None, arch or None)


def current() -> Dispatcher:
    return _overrides[-1] if _overrides else _from_environment()


@contextlib.contextmanager
def using(dispatcher: Dispatcher) -> Iterator[None]:
    """For `narrowcast check` and `bench`. It covers all threads, since backward has its own."""
    _overrides.append(dispatcher)
    try:
        yield
    finally:
        _overrides.pop()
