"""Reads a quantized tensor as the matrix that a product needs, without rounding it again."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import lax

from narrowcast.jax._host import HOST
from narrowcast.jax._quantized import Quantized, is_quantized, stacked
from narrowcast_core import quantized
from narrowcast_core.host import Array, Spec
from narrowcast_core.layout import ABSENT, Layout
from narrowcast_core.numerics import elements


def matrix(x: Any, rows: Sequence[int], cols: Sequence[int], transposed: bool) -> Any:
    """`x`, with those axes joined. If it stays quantized, its first copy is `transposed` or not.

    It cannot stay so if it is a stack, or if its Hadamard transform runs the other way.
    """
    shape = _joined(x, rows, cols)
    return reshaped(ordered(x, rows, cols, transposed), lambda array: array.reshape(shape))


def ordered(x: Any, rows: Sequence[int], cols: Sequence[int], transposed: bool) -> Any:
    """As `matrix`, but an array, or a handle, only has its axes put in order."""
    order = [*rows, *cols]
    if is_quantized(x) and not x._stack:
        q = _turned(x._checked(), list(rows), list(cols), transposed)
        if q is None and not x.cast.hadamard:
            q = _regrouped(x, order, 0, len(rows), transposed)
        if q is not None:
            handle = None if x._handle is None else x._handle.transpose(order)
            spec = Spec(_joined(x, rows, cols), x._spec.dtype)
            return replace(q, _spec=spec, _split=1, _handle=handle)
    return (x.dequantize() if is_quantized(x) else x).transpose(order)


def reshaped(x: Any, reshape: Callable[[Array], Array]) -> Any:
    """For what `ordered` gave."""
    if is_quantized(x):
        return replace(x, _handle=reshaped(x._handle, reshape))
    return None if x is None else reshape(x)


def _joined(x: Any, *sides: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(x.shape[axis] for axis in axes) for axes in sides)


def batch_first(x: Any, batch: Sequence[int]) -> Any:
    """`x`, with those axes moved to the front. If it stays quantized, they are its stack."""
    order = [*batch, *(axis for axis in range(x.ndim) if axis not in batch)]
    if not is_quantized(x):
        return x.transpose(order)
    if list(batch) == list(range(len(x._stack))):
        return x
    if x._stack or x.cast.hadamard:
        return x.dequantize().transpose(order)
    handle = None if x._handle is None else x._handle.transpose(order)
    return replace(_regrouped(x, order, len(batch), 1, True), _handle=handle)


def _turned(q: Quantized, rows: list[int], cols: list[int], transposed: bool) -> Quantized | None:
    """From a copy as it is stored, or from its transpose. The result has its own shape."""
    own = list(range(q._split)), list(range(q._split, q.ndim))
    if (rows, cols) not in (own, own[::-1]):
        return None
    layout, stored = q._layout, q._stored
    if (layout.transposed ^ ((rows, cols) != own)) != transposed:
        if layout.second:
            layout, stored = Layout(layout.second, layout.first), (*stored[3:], *stored[:3])
        elif layout.first.mirrors:
            stored = quantized.recast(q, layout.flipped())._stored
        else:
            return None
    return replace(q, _layout=replace(layout, transposed=transposed), _stored=stored)


def _regrouped(
    q: Quantized, order: Sequence[int], depth: int, split: int, transposed: bool
) -> Quantized:
    """The same codes in any order. Blocks do not survive that, so each code gets its own scale."""
    cast, (_, scale, tensor_scale, *_) = q._layout.first, q._checked()._stored
    whole = cast.block == (0, 0)
    codes = q.codes().reshape(q.shape).transpose(order)
    if not whole:
        scale = scale.T if cast.scales_transposed else scale
        down, across = (
            jnp.arange(size) // (side or max(size, 1))
            for size, side in zip(q._size, cast.block, strict=True)
        )
        scale = scale[down][:, across]
        scale = (scale.T if q._layout.transposed else scale).reshape(q.shape).transpose(order)
        cast = replace(cast, block=(1, 1))

    def lay(x: Array) -> Array:
        x = x.reshape(quantized.as_matrix(x.shape, split))
        x = x.T if transposed else x
        return HOST.pad(x, x.shape[0], cast.width(x.shape[1]))

    def one(codes: Array, scale: Array) -> Quantized:
        if not whole:
            scale = lay(scale).T if cast.scales_transposed else lay(scale)
        stored = elements.pack(HOST, lay(codes), cast.element), scale, tensor_scale, *ABSENT
        spec = Spec(codes.shape, q._spec.dtype)
        return Quantized(Layout(cast, None, transposed), spec, HOST, stored, split)

    scale = lax.broadcast(scale, codes.shape[:depth]) if whole else scale
    return stacked(one, depth)(codes, scale)  # type: ignore[no-any-return]
