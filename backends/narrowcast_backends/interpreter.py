"""Stands in for a GPU: runs a backend's own programs on host memory, in Triton's interpreter."""

import contextlib
import ctypes
import dataclasses
import functools
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol, cast

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from narrowcast_backends.compiler import TRITON_LOCK
from narrowcast_backends.program import Launch, Step
from narrowcast_backends.runtime import Call, Gpu, Runtime
from narrowcast_backends.target import Target
from narrowcast_core.capabilities import Version

_FLOATS: dict[str, Any] = {
    "fp32": np.float32,
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
    "fp8e4b8": ml_dtypes.float8_e4m3fnuz,
    "fp8e5b16": ml_dtypes.float8_e5m2fnuz,
}

_ELEMENTS: dict[str, Any] = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m1": ml_dtypes.float4_e2m1fn,
}


class Modelled(Protocol):
    """A step that is no kernel, but can compute on host memory what its library would."""

    def model(self, view: Any, *addresses: int) -> None: ...


def view(address: int, shape: tuple[int, ...], dtype: str) -> Any:
    kind = np.dtype(dtype)
    memory = (ctypes.c_char * (math.prod(shape) * kind.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), kind).reshape(shape)


class Interpreter(Runtime):
    platform = "cpu"

    def __init__(self, target: Target) -> None:
        self._target = target
        self.gpus: Sequence[Gpu] = (Gpu("Triton's interpreter", target.arch),)

    def versions(self) -> dict[str, Version]:
        return {}

    def target(self, device: int) -> Target:
        return self._target

    def activate(self, device: int) -> None:
        """There is only the one device."""

    def active(self) -> int:
        return 0

    def bind(self, step: Step, device: int) -> Call:
        if isinstance(step, Launch):
            return functools.partial(_interpret, step)

        def call(stream: int, *addresses: int) -> None:
            with _ieee():
                cast(Modelled, step).model(view, *addresses)

        return call


@contextlib.contextmanager
def _ieee() -> Iterator[None]:
    """Keeps subnormals, as a GPU does: XLA's CPU threads are set to flush them to zero."""
    libm, saved = _libm(), ctypes.create_string_buffer(64)
    libm.fegetenv(saved)
    libm.fesetenv(ctypes.c_void_p(-1))  # FE_DFL_ENV
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        libm.fesetenv(saved)


@functools.cache
def _libm() -> ctypes.CDLL:
    return ctypes.CDLL("libm.so.6")


class _Pointer(NamedTuple):
    address: int
    type: str

    def tensor(self) -> Any:
        kind = tl.str_to_ty(self.type, None)
        return tl.tensor(interpreter.TensorHandle(np.array([self.address], np.uint64), kind), kind)


def _interpret(launch: Launch, stream: int, *addresses: int) -> None:
    kernel = launch.kernel
    values = zip(kernel.types, (*addresses, *launch.sizes), strict=True)
    arguments = {
        name: _Pointer(value, kind).tensor() if kind[0] == "*" else value
        for (name, kind), value in values
    }
    with TRITON_LOCK, _like_a_gpu(), _ieee(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN")
        executor = interpreter.GridExecutor(
            _rewritten(kernel.function.fn), kernel.function.arg_names, (launch.programs,)
        )
        executor(**arguments, **dict(kernel.constants))


@functools.cache
def _rewritten(function: Any) -> Any:
    return interpreter.InterpretedFunction(function).rewrite()


def _convert(data: Any, source: Any, result: Any, rounding: Any) -> Any:
    values = data.view(_FLOATS[source.name]).astype(np.float32)
    if result.is_fp8():
        top = float(ml_dtypes.finfo(_FLOATS[result.name]).max)
        values = np.clip(values, -top, top)
    return (
        np.asarray(values).astype(_FLOATS[result.name]).view(f"u{result.primitive_bitwidth // 8}")
    )


def _dot(builder: Any, a: Any, b: Any, c: Any, *options: Any) -> Any:
    a, b = (t.data.view(_FLOATS[t.dtype.name]).astype(np.float32) for t in (a, b))
    return interpreter.TensorHandle(a @ b + c.data, c.dtype.scalar)


def _scaled(codes: Any, scale: Any, name: Any) -> Any:
    """`[rows, k]` in fp32, as the OCP microscaling specification reads them."""
    stored, name = codes.view(np.uint8), getattr(name, "value", name)
    if name == "e2m1":
        stored = np.stack([stored & 15, stored >> 4], -1).reshape(len(stored), -1)
    values = stored.view(_ELEMENTS[name]).astype(np.float32)
    kind = ml_dtypes.float8_e4m3fn if scale.dtype.is_fp8() else ml_dtypes.float8_e8m0fnu
    scales = scale.handle.data.view(kind).astype(np.float32)
    return values * scales.repeat(values.shape[1] // scales.shape[1], 1)


def _dot_scaled(a: Any, a_scale: Any, lhs: Any, b: Any, b_scale: Any, rhs: Any, c: Any) -> Any:
    y = _scaled(a.handle.data, a_scale, lhs) @ _scaled(b.handle.data.T, b_scale, rhs).T
    return tl.tensor(interpreter.TensorHandle(y + c.handle.data, tl.float32), c.type)


def _to_e2m1(assembly: Any, constraints: str, arguments: Any, *_: Any) -> Any:
    """The kernels' one piece of assembly. It gives the code in both halves of a byte."""
    (v,) = arguments
    values = np.clip(np.nan_to_num(v.handle.data, nan=6), -6, 6)
    pair = values.astype(ml_dtypes.float4_e2m1fn).view(np.uint8).astype(np.int32) * 0x11
    return tl.tensor(interpreter.TensorHandle(pair, tl.int32), tl.block_type(tl.int32, v.shape))


@contextlib.contextmanager
def _like_a_gpu() -> Iterator[None]:
    """Mends the stock interpreter for the length of one launch, and leaves Triton as it was.

    It rounds ties away, truncates bfloat16, spreads NaN through `maximum`, and lacks the FNUZ
    types, the scaled product and assembly. It also expects kernels that were defined under
    TRITON_INTERPRET, which cannot compile.
    """
    stock, builder = interpreter._patch_lang, interpreter.InterpreterBuilder
    running = interpreter.interpreter_builder

    def patch_language(function: Any) -> Any:
        # `triton.language.standard` reaches the builtins through `core`, and we through `tl`.
        inner, scope = stock(tl.cdiv.fn), stock(function)
        to_ir, restore = tl.dtype.to_ir, scope.restore
        scope.set_attr(tl.dtype, "to_ir", lambda t, b: t if t.is_fp8() else to_ir(t, b))
        scope.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
        scope.set_attr(tl, "dot_scaled", _dot_scaled)
        scope.set_attr(tl, "inline_asm_elementwise", _to_e2m1)
        scope.restore = lambda: (restore(), inner.restore())
        return scope

    stock_splat = builder.create_splat

    def splat(self: Any, kind: Any, scalar: Any) -> Any:
        if scalar.data.dtype == np.bool_:  # A comparison's result is labelled as its operands are.
            scalar = interpreter.TensorHandle(scalar.data, tl.int1)
        return stock_splat(self, kind, scalar)

    patches = [
        (builder, "create_splat", splat),
        (interpreter, "_patch_lang", patch_language),
        (interpreter, "_convert_float", _convert),
        # Its checks for integer overflow only ever fire in debug mode, but double the time.
        (running, "options", dataclasses.replace(running.options, sanitize_overflow=False)),
        (builder, "create_dot", _dot),
        (builder, "create_maxnumf", lambda self, a, b: self.binary_op(a, b, np.fmax)),
        (builder, "create_minnumf", lambda self, a, b: self.binary_op(a, b, np.fmin)),
        (JITFunction, "__call__", lambda self, *a, **k: _rewritten(self.fn)(*a, **k)),
    ]
    with contextlib.ExitStack() as undo:
        for owner, name, replacement in patches:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacement)
        yield
