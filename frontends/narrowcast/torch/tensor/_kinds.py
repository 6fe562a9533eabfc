"""Transformer Engine's tensor classes. Each only names a family of Casts, and shows its arrays."""

import enum
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from narrowcast.torch import _gathered
from narrowcast.torch.tensor._storage import KINDS
from narrowcast.torch.tensor._tensor import QuantizedTensor
from narrowcast_core.cast import MX_RULES, Cast, cdiv
from narrowcast_core.layout import Layout
from narrowcast_core.quantized import Quantized, copy_of

_Kind = TypeVar("_Kind", bound=type[QuantizedTensor])


class DType(enum.IntEnum):
    """The element formats. On a chip whose FP8 is FNUZ, the first two stand for that."""

    kFloat8E4M3 = 7
    kFloat8E5M2 = 8
    kFloat4E2M1 = 10


FORMATS = {DType.kFloat8E4M3: "e4m3", DType.kFloat8E5M2: "e5m2", DType.kFloat4E2M1: "e2m1"}


def _names(takes: Callable[[Cast], bool]) -> Callable[[_Kind], _Kind]:
    def register(kind: _Kind) -> _Kind:
        KINDS.append((takes, kind))
        return kind

    return register


class _Shown(QuantizedTensor):
    """The arrays as bytes, without padding. A columnwise one is that of the transpose."""

    def _copy(self, turned: bool) -> tuple[Tensor, Tensor] | tuple[None, None]:
        q = self._unwrap()
        layout = q._layout
        cast = (layout.second if layout.transposed != turned else None) or layout.first
        if (stored := copy_of(q, cast, turned)) is None:
            return None, None
        _gathered.supply(stored, product=False)
        rows, cols = Quantized(Layout(cast, None, turned), q._spec, q._host, stored)._size
        codes, scales = stored[0].view(torch.uint8), stored[1]
        codes = codes if cast.hadamard else codes[:, : cdiv(cols * cast.element.bits, 8)]
        if cast.byte_scales:
            scales = scales[:, : cdiv(cols, cast.block[1])]
            if cast.block[0] > 1:  # Microscaled products read a scale for every row.
                scales = scales.repeat_interleave(cast.block[0], 0)[:rows]
        return codes if turned else codes.view(*self.shape[:-1], codes.shape[1]), scales

    @property
    def _fp8_dtype(self) -> DType:
        name = self._layout.first.format.removesuffix("fnuz")
        return next(key for key, known in FORMATS.items() if known == name)

    _fp4_dtype = _fp8_dtype
    _rowwise_data = property(lambda self: self._copy(False)[0])
    _rowwise_scale_inv = property(lambda self: self._copy(False)[1])
    _columnwise_data = property(lambda self: self._copy(True)[0])
    _columnwise_scale_inv = property(lambda self: self._copy(True)[1])


@_names(lambda cast: not cast.packed and cast.block == (0, 0))
class Float8Tensor(_Shown):
    """FP8 with one scale."""

    _data = _Shown._rowwise_data
    _scale_inv = property(lambda self: self._arrays()[1].view(1))


@_names(lambda cast: not cast.packed and not cast.byte_scales and 0 not in cast.block)
class Float8BlockwiseQTensor(_Shown):
    """FP8 with an fp32 scale for each block."""


@_names(lambda cast: not cast.packed and cast.scale in MX_RULES)
class MXFP8Tensor(_Shown):
    """FP8 with a power-of-two scale for each block. Its columnwise arrays are not transposed."""

    def _copy(self, turned: bool) -> tuple[Tensor, Tensor] | tuple[None, None]:
        copy = super()._copy(turned)
        return (copy[0].T.view(self.shape), copy[1].T) if turned and copy[0] is not None else copy


@_names(lambda cast: cast.scale == "nvfp4")
class NVFP4Tensor(_Shown):
    """FP4 with an E4M3 scale for each block, under one fp32 scale."""
