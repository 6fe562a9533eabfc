"""Holds interpreted kernels to their buffers, as compute-sanitizer would on a GPU.

Triton's interpreter reads and writes whatever address it is given. Here each pointer argument
carries its buffer's number in its high bits, which arithmetic keeps, so an access is held to that
very buffer, and not to its neighbour in the scratch. One through a table of addresses has no
number, and must lie within one of the program's operands.
"""

import contextvars
import functools
import math

import numpy as np
import pytest
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from narrowcast_backends import interpreter
from narrowcast_backends.program import Launch
from narrowcast_backends.runtime import Executable

_SHIFT = 48
_ADDRESS = np.uint64(2**_SHIFT - 1)
_running = contextvars.ContextVar("running", default=None)
"""A step's name; and for each number, the names and ranges of addresses that it may reach."""


class OverrunError(Exception):
    """A step reached memory that is not its own."""


def _extent(name, address, spec):
    return name, address, address + math.prod(spec.shape) * np.dtype(spec.dtype).itemsize


def _check(verb, number, start, end):
    step, extents = _running.get()
    allowed = extents[number] if number < len(extents) else ()
    if not any(first <= start and end <= last for _, first, last in allowed):
        name, first, last = min(allowed or extents[-1], key=lambda each: abs(each[1] - start))
        raise OverrunError(
            f"{step} {verb} bytes {start - first} to {end - first} of {name}, "
            f"which has {last - first}"
        )


def _checked(verb, pointers, mask):
    """The pointers without their numbers."""
    if _running.get() is None:
        return pointers
    used = pointers.data if mask is None else pointers.data[mask.data.astype(bool, copy=False)]
    if used.size:
        size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        low, high = int(used.min()), int(used.max())
        # `tl.where` may choose among buffers.
        for number in range(low >> _SHIFT, (high >> _SHIFT) + 1)[:64]:
            own = used if low >> _SHIFT == high >> _SHIFT else used[used >> _SHIFT == number]
            if own.size:
                start, last = (low, high) if own is used else (int(own.min()), int(own.max()))
                _check(verb, number, start - (number << _SHIFT), last + size - (number << _SHIFT))
    return TensorHandle(pointers.data & _ADDRESS, pointers.dtype)


def _guard(program, step, call, stream, *addresses):
    specs = [*program.operands, *program.fresh]
    names = [f"buffer {i}" for i in step.buffers]
    if launch := isinstance(step, Launch):
        names = [name for name, _ in step.kernel.types]
    own, listed = [], []
    for name, position, address in zip(names, step.buffers, addresses, strict=False):
        spec = specs[position]
        if position == program.table:
            spec = spec._replace(shape=(len(program.operands) + len(program.records),))
            entries = zip(_view(address, *spec).tolist(), program.operands, strict=False)
            listed = [_extent(f"operand {i}", *x) for i, x in enumerate(entries) if all(x)]
        own.append(_extent(name, address, spec))
    if launch:
        title, extents = step.kernel.function.__name__, [listed, *([each] for each in own)]
        addresses = [address + (i << _SHIFT) for i, address in enumerate(addresses, 1)]
    else:
        title, extents = type(step).__name__, [own]
    token = _running.set((title, extents))
    try:
        call(stream, *addresses)
    finally:
        _running.reset(token)


_view = interpreter.view


def _checked_view(address, shape, dtype):
    """What a library's model takes the library to touch."""
    found = _view(address, shape, dtype)
    if _running.get():
        _check("uses", 0, address, address + found.nbytes)
    return found


@pytest.fixture(autouse=True)
def within_bounds(monkeypatch):
    bind = Executable.bind

    def guarded(self, device):
        calls = bind(self, device)
        if getattr(self.runtime.bind, "__func__", None) is not interpreter.Interpreter.bind:
            return calls
        return [
            (functools.partial(_guard, self.program, step, call), pick)
            for step, (call, pick) in zip(self.program.steps, calls, strict=True)
        ]

    def patch(name, verb, at, mask):
        stock = getattr(InterpreterBuilder, name)

        def access(self, *arguments, **named):
            given = list(arguments)
            given[at] = _checked(verb, given[at], mask and given[mask])
            return stock(self, *given, **named)

        monkeypatch.setattr(InterpreterBuilder, name, access)

    monkeypatch.setattr(Executable, "bind", guarded)
    monkeypatch.setattr(interpreter, "view", _checked_view)
    patch("create_masked_load", "reads", 0, 1)  # Those with no mask come here too.
    patch("create_masked_store", "writes", 0, 2)
    patch("create_atomic_rmw", "updates", 1, 3)
    patch("create_atomic_cas", "updates", 0, None)
