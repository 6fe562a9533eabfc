"""Weights as `[out, in]` on the CPU, in PyTorch, where their rows are regrouped."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from narrowcast.jax import _arrange
from narrowcast.jax import _quantized as in_jax
from narrowcast.torch._host import HOST
from narrowcast.torch.tensor import QuantizedTensor
from narrowcast_core.cast import Cast
from narrowcast_core.host import Arrays, Spec
from narrowcast_core.layout import ABSENT, Layout
from narrowcast_core.numerics import elements
from narrowcast_core.quantized import Quantized

Rows = Tensor | Quantized


def tensor(x: Any) -> Tensor:
    """NumPy's own dtypes lack bfloat16 and FP8, so arrays cross as bytes."""
    x = np.array(x, order="C")
    return torch.from_numpy(x.view(np.uint8)).view(getattr(torch, x.dtype.name))


def array(x: Tensor) -> Any:
    data = x.contiguous().flatten().view(torch.uint8).numpy()
    return data.view(jnp.dtype(HOST.spec(x).dtype)).reshape(x.shape).copy()


def from_torch(x: Tensor) -> Rows:
    x = x.detach().cpu()
    return replace(x._unwrap(), _host=HOST) if isinstance(x, QuantizedTensor) else x


def to_torch(x: Rows) -> Tensor:
    return QuantizedTensor._wrap(x) if isinstance(x, Quantized) else x


def shape_of(shape: tuple[int, ...], summed: int) -> tuple[int, ...]:
    """A Flax parameter's, as PyTorch has it."""
    rows = math.prod(shape[summed:])
    return (rows, math.prod(shape[:summed])) if summed else (rows,)


def from_flax(x: Any, summed: int) -> Rows:
    shape = shape_of(x.shape, summed)
    x = _arrange.matrix(x, range(summed), range(summed, x.ndim), transposed=True)
    if not in_jax.is_quantized(x):
        return tensor(x).T.reshape(shape)
    stored = tuple(None if leaf is None else tensor(leaf) for leaf in x._stored)
    return Quantized(x._layout.flipped(), Spec(shape, x._spec.dtype), HOST, stored)


def to_flax(x: Rows, shape: tuple[int, ...], summed: int) -> Any:
    if not isinstance(x, Quantized):
        return array(x).T.reshape(shape)
    stored = tuple(None if leaf is None else array(leaf) for leaf in x._stored)
    spec = Spec(shape, x._spec.dtype)
    return in_jax.Quantized._of(Quantized(x._layout.flipped(), spec, HOST, stored, summed))


def gather(parts: Sequence[Rows], rows: Tensor) -> Rows:
    """Those rows of the stacked parts. They stay codes if each block has one scale to keep."""
    if len(parts) == 1 and torch.equal(rows, torch.arange(parts[0].shape[0])):
        return parts[0]
    held = [part for part in parts if isinstance(part, Quantized)]
    if len(held) == len(parts) and len({q._layout for q in held}) == 1:
        layout, spec = held[0]._layout, held[0]._spec
        if not layout.transposed and (first := _copy(layout.first, held, rows, 0)):
            second = layout.second and _copy(layout.second, held, rows, 1)
            layout = layout if second else Layout(layout.first)
            spec = spec._replace(shape=(len(rows), spec.shape[1]))
            return Quantized(layout, spec, HOST, (*first, *(second or ABSENT)))
    values = [x.dequantize(torch.float32) if isinstance(x, Quantized) else x for x in parts]
    return torch.cat(values)[rows]


def _copy(cast: Cast, parts: Sequence[Quantized], rows: Tensor, axis: int) -> Arrays | None:
    """The first copy, or the second, in which a weight's rows lie along `axis` 1."""
    if axis and cast.hadamard:
        return None
    side = cast.block[axis]

    def blocks(count: int) -> Tensor:
        return torch.arange(count) // (side or count)

    def by_row(q: Quantized) -> Arrays:
        """With an entry for each row along axis 0, whatever its block."""
        (codes, scale, whole), count = q._stored[3 * axis : 3 * axis + 3], q.shape[0]
        codes = elements.unpack(HOST, codes, cast.element).movedim(axis, 0)[:count]
        scale = scale.movedim(axis ^ cast.scales_transposed, 0)[blocks(count)]
        return codes, scale, (torch.ones(1) if whole is None else whole).expand(count)

    codes, scale, whole = (torch.cat(each)[rows] for each in zip(*map(by_row, parts), strict=True))
    shared = scale[:: side or len(rows)]
    if not torch.equal(shared[blocks(len(rows))], scale) or (whole != whole[0]).any():
        return None
    size = (len(rows), parts[0].shape[1])[:: -1 if axis else 1]
    _, grid, has_whole = cast.stored(*size)
    assert grid
    codes = HOST.pad(codes.movedim(0, axis), size[0], cast.width(size[1]))
    scale = HOST.pad(shared.movedim(0, axis ^ cast.scales_transposed), *grid.shape)
    codes = elements.pack(HOST, codes.contiguous(), cast.element)
    return codes, scale.contiguous(), has_whole and whole[:1]
