"""Runs an op on logits where they lie: they are the largest tensor of a step, so none is copied."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from narrowcast.torch._host import HOST, describe
from narrowcast_backends import dispatch
from narrowcast_core.host import Arrays
from narrowcast_core.ops.cross_entropy import Objective, OnLogits, Window

PIECE = 2**20
"""The most logits that the reference widens to fp32 at a time, unless one token has more."""


@functools.lru_cache(maxsize=1024)
def op_of(kind: type[OnLogits], objective: Objective, window: Window | None = None) -> OnLogits:
    """An op works out its name once."""
    return kind(objective, window)


def _window(x: Tensor) -> Window | None:
    """From the 16-byte boundary before `x`. None leaves `x` to the launcher, which may copy it."""
    start = min(x.data_ptr() % 16 // x.element_size(), int(x.storage_offset()))
    if (x.is_contiguous() and not start) or x.stride(-1) != 1 or not x.numel():
        return None
    axes: list[tuple[int, int]] = []
    for size, stride in zip(x.shape[:-1], x.stride(), strict=False):
        if axes and axes[-1][1] == size * stride:
            axes[-1] = axes[-1][0] * size, stride
        elif size > 1:
            axes.append((size, stride))
    if len(axes) > 2:
        return None
    (outer, a), (inner, b) = [(1, 0), (1, 0), *axes][-2:]
    return Window((outer, inner, x.shape[-1]), (a, b), start)


def _pieces(arrays: Arrays) -> Iterator[Arrays]:
    """Halves them along the axes of the tokens, until the first, the logits, is small."""
    x = arrays[0]
    axis = next((axis for axis, size in enumerate(x.shape[:-1]) if size > 1), None)
    if axis is None or x.numel() <= PIECE:
        yield arrays
    else:
        for half in zip(*(each.chunk(2, axis) for each in arrays), strict=True):
            yield from _pieces(half)


def _piecewise(op: OnLogits, x: Tensor, first: Tensor | None, *rest: Tensor) -> Arrays:
    specs = op.infer(tuple(None if each is None else HOST.spec(each) for each in (x, first, *rest)))
    results = [spec and x.new_empty(spec.shape, dtype=getattr(torch, spec.dtype)) for spec in specs]
    for part, *others in _pieces((x, *rest, *(each for each in results if each is not None))):
        found = [
            each for each in HOST.run(op, part, first, *others[: len(rest)]) if each is not None
        ]
        for into, values in zip(others[len(rest) :], found, strict=True):
            into.copy_(values)
    return tuple(results)


def run(op: OnLogits, x: Tensor, *rest: Tensor) -> Arrays:
    if not dispatch.current().serves(describe(x.device)):
        return (HOST.run if x.numel() <= PIECE else _piecewise)(op, x, *rest)
    if window := _window(x):
        op = op_of(type(op), op.objective, window)
        x = x.detach().as_strided((window.end,), (1,), x.storage_offset() - window.start)
    return HOST.run(op, x, *rest)
