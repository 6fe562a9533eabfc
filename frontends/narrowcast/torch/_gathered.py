"""The arrays of weights that FSDP gathered as codes, by their memory.

A gather brings only one copy of a weight. Eager and compiled ops both pass through here, so the
other copy comes when one of them reads it, and has no memory until then.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from narrowcast.torch._launch import launch as _launch
from narrowcast_backends.runtime import Executable
from narrowcast_core.host import Arrays


class Source(Protocol):
    def supply(self, array: Tensor, product: bool) -> None:
        """`array` is about to be read, perhaps by a product."""


SOURCES: dict[int, Callable[[], Any]] = {}
"""Weak references."""


def register(source: Source, arrays: Sequence[Tensor]) -> None:
    for key in map(memory, arrays):
        SOURCES[key] = weakref.ref(source, lambda _, key=key: SOURCES.pop(key, None))  # type: ignore[misc]


def memory(array: Tensor) -> int:
    """It outlasts the bytes, which FSDP frees and allocates again."""
    return int(array.untyped_storage()._cdata)


def supply(arrays: Sequence[Any], product: bool = True) -> None:
    for x in arrays if SOURCES else ():
        if type(x) is Tensor and (source := SOURCES.get(memory(x))):
            source().supply(x, product)


def launch(executable: Executable, arrays: Sequence[Any]) -> Arrays:
    """A recorded pass, which may hand on a copy that it does not read."""
    program = executable.program
    read = {i for step in program.steps for i in step.buffers}
    supply([x for i, x in enumerate(arrays) if i in read])
    absent = {i for i, x in enumerate(arrays) if x is not None and not x.data_ptr()} - read
    results = _launch(executable, [None if i in absent else x for i, x in enumerate(arrays)])
    pairs = zip(program.results, results, strict=True)
    return tuple(arrays[i] if i is not None and i in absent else x for i, x in pairs)


@torch.library.custom_op("narrowcast::gathered_values", mutates_args=())
def values(codes: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
    """The high-precision matrix that the codes stand in for."""
    return SOURCES[memory(codes)]().values()  # type: ignore[no-any-return]


@values.register_fake
def _(codes: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
    return codes.new_empty((rows, cols), dtype=dtype)
