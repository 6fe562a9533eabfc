"""What a quantized tensor holds, and how it is read and written.

The arrays stand for one matrix. A tensor is either all of it, or a window onto it: sizes, strides
and an offset, as for any view. So every view is free, and sees every write. A shard of a larger
matrix holds the arrays of its cover, and is a window onto its own rows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from narrowcast.torch import _gathered
from narrowcast.torch._host import dtype_name, random_key
from narrowcast.torch._launch import dense_strides
from narrowcast.torch._layer_host import LAYER_HOST
from narrowcast.torch.tensor import _sharing
from narrowcast_core.cast import Cast, cdiv
from narrowcast_core.checks import UnsupportedError
from narrowcast_core.collectives import Group
from narrowcast_core.formats import FLOAT_MAX
from narrowcast_core.host import Arrays, Spec
from narrowcast_core.layout import ABSENT, Layout
from narrowcast_core.place import Place
from narrowcast_core.quantized import Quantized, as_matrix, recast, store

ARRAYS = "_codes", "_scales", "_tensor_scale", "_codes_t", "_scales_t", "_tensor_scale_t"
_arrays_of: Callable[[Storage], Arrays] = attrgetter(*ARRAYS)
KINDS: list[tuple[Callable[[Cast], bool], Any]] = []
"""The classes, each with the Casts that it takes. A later one comes before an earlier."""


class Window(NamedTuple):
    rows: int
    cols: int
    """Of the whole matrix."""
    offset: int


@dataclass
class Initial:
    """The values that a weight was first given, on the CPU, until something else is written."""

    values: Tensor | None = None


def _is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    axes = zip(shape, strides, dense_strides(shape), strict=True)
    return 0 in shape or all(size == 1 or stride == dense for size, stride, dense in axes)


def as_integers(array: Tensor) -> Tensor:
    """FP8 has few kernels, and `Module.to` leaves the dtype of integers alone."""
    return array.view(torch.uint8) if array.element_size() == 1 else array.view(torch.int32)


def own_memory(array: Tensor) -> Tensor:
    return array.clone(memory_format=torch.contiguous_format)


def some_rows(cast: Cast, stored: Arrays, top: int, count: int) -> Arrays:
    """The codes, scales and tensor scale of `count` rows of a copy, from a block's edge."""
    codes, scales, tensor_scale = stored
    if high := cast.block[0]:
        scales = scales.narrow(int(cast.scales_transposed), top // high, cdiv(count, high))
    return codes[top : top + count], scales, tensor_scale


def _key(layout: Layout, device: torch.device) -> Tensor | None:
    return random_key(device) if any(cast.stochastic for cast in layout.casts()) else None


def quantize_values(
    x: Tensor, layout: Layout, multiplier: Tensor | None = None, group: Group | None = None
) -> Quantized:
    """With a `group`, a scale for the whole tensor is fitted to the values of all its ranks."""
    amaxes = _sharing.tensor_amaxes(x, layout, group) if group else (None, None)
    return store(LAYER_HOST, x, layout, multiplier, _key(layout, x.device), amaxes=amaxes)


def _geometry(layout: Layout, place: Place) -> tuple[Sequence[int], Sequence[int], Window | None]:
    """The shape, strides and window of a shard."""
    cover = place.cover(layout)
    offset = (place.spans[0][0] - cover.spans[0][0]) * cover.size[1]
    return (
        place.size,
        dense_strides(place.size),
        None if cover == place else Window(*cover.size, offset),
    )


class Storage(Tensor):
    _layout: Layout
    _window: Window | None
    _initial: Initial | None
    """Shared with the views."""
    _multiplier: Callable[[Tensor], Tensor | None] | None = None
    """Chooses the scale of what is written, if a `Float8Quantizer` made it. Views share it too."""
    _place: Place | None = None
    """Of a shard, and its views. A write to one is a collective, if it shares a scale."""
    _stands_in = False
    """Whether FSDP gathered these codes for a high-precision weight, whose values it can fetch."""

    @classmethod
    def _make(
        cls,
        layout: Layout,
        arrays: Arrays,
        dtype: torch.dtype,
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
        window: Window | None = None,
    ) -> Self:
        made: Self = Tensor._make_wrapper_subclass(
            next(kind for takes, kind in reversed(KINDS) if takes(layout.first)),
            shape,
            strides,
            window.offset if window else None,
            dtype=dtype,
            device=arrays[0].device,
        )
        made._hold(layout, arrays)
        made._window, made._initial = window, None
        return made

    @classmethod
    def _wrap(cls, q: Quantized) -> Self:
        return cls._make(q._layout, q._stored, getattr(torch, q._spec.dtype), q.shape)

    @classmethod
    def _blank(
        cls, layout: Layout, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Self:
        """All zeros."""
        arrays = tuple(
            spec and torch.zeros(spec.shape, dtype=getattr(torch, spec.dtype), device=device)
            for spec in layout.stored(*as_matrix(tuple(shape)))
        )
        return cls._make(layout, arrays, dtype, shape)

    @classmethod
    def _shard(cls, layout: Layout, arrays: Arrays, dtype: torch.dtype, place: Place) -> Self:
        """`arrays` are those of the cover."""
        made = cls._make(layout, arrays, dtype, *_geometry(layout, place))
        made._place = place
        return made

    def _is_shard(self) -> bool:
        """And not just a view of one."""
        if self._place is None:
            return False
        size, _, window = _geometry(self._layout, self._place)
        return (self.shape, self._window) == (size, window) and self.is_contiguous()

    def _cut(self, place: Place) -> Self:
        """A copy of the shard at `place`, of this matrix or of the one that this is a shard of."""
        layout, held = self._layout, self._place or Place.whole(*place.shape)
        if reason := place.obstacle(layout):
            raise ValueError(
                f"a quantized weight cannot be sharded so: {reason}. "
                "Split it over fewer ranks, or keep it in high precision"
            )
        views = _sharing.slice_cover(
            layout, self._arrays(), held.cover(layout), place.cover(layout)
        )
        made = self._shard(layout, views, self.dtype, place)._map(own_memory)
        made._initial = self._initial and Initial()
        if made._initial and self._initial and self._initial.values is not None:
            pairs = zip(place.spans, held.spans, strict=True)
            index = tuple(slice(start - at, stop - at) for (start, stop), (at, _) in pairs)
            made._initial.values = self._initial.values[index].clone()
        return made

    def _kin(self, made: Self) -> Self:
        """`made`, which stands for the same matrix."""
        if self._place or self._stands_in:
            made._place = self._place
            made._stands_in = self._stands_in and made._arrays()[0] is self._arrays()[0]
        return made

    def _hold(self, layout: Layout, arrays: Arrays) -> None:
        self._layout = layout
        self.__dict__.update(zip(ARRAYS, arrays, strict=True))

    def _arrays(self) -> Arrays:
        return _arrays_of(self)

    def _with(self, arrays: Arrays, dtype: torch.dtype | None = None) -> Self:
        """The same view of other arrays."""
        geometry = self.shape, self.stride(), self._window
        return self._kin(self._make(self._layout, arrays, dtype or self.dtype, *geometry))

    def _map(self, move: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> Self:
        """`move` sees each array as integers."""
        _gathered.supply(self._arrays(), product=False)
        arrays = (x if x is None else move(as_integers(x)).view(x.dtype) for x in self._arrays())
        return self._with(tuple(arrays), dtype)

    def _alias(self) -> Self:
        made = self._with(self._arrays())
        made._initial, made._multiplier = self._initial, self._multiplier
        return made

    def _viewed_as(self, geometry: Tensor) -> Self:
        rows, cols = self._extent()
        shape, strides, offset = geometry.shape, geometry.stride(), geometry.storage_offset()
        whole = as_matrix(shape) == (rows, cols) and not offset and _is_dense(shape, strides)
        window = None if whole else Window(rows, cols, int(offset))
        made = self._make(self._layout, self._arrays(), self.dtype, shape, strides, window)
        made._initial, made._multiplier = self._initial, self._multiplier
        return self._kin(made)

    def _extent(self) -> tuple[int, int]:
        return self._window[:2] if self._window else as_matrix(self.shape)

    def _whole(self) -> Quantized:
        """All that the arrays hold."""
        shape = self._extent() if self._window else tuple(self.shape)
        spec = Spec(shape, dtype_name(self.dtype))
        return Quantized(self._layout, spec, LAYER_HOST, self._arrays())

    def _part(self, base: Tensor) -> Tensor:
        """This view of a plain tensor that is laid out as the whole."""
        if self._window is None:
            return base
        offset = base.storage_offset() + self._window.offset
        return base.as_strided(self.shape, self.stride(), offset)

    def _resolve(self) -> Quantized | None:
        """Its own codes: there are none for a view that cuts through blocks or along rows."""
        whole = self._whole()
        if self._window is None:
            return whole
        (rows, cols, offset), layout = self._window, self._layout
        spec = whole._spec._replace(shape=tuple(self.shape))
        if (
            spec.shape == (cols, rows)
            and not offset
            and _is_dense(whole.shape, self.stride()[::-1])
        ):
            return replace(whole, _layout=layout.flipped(), _spec=spec)
        (count, width), high = as_matrix(spec.shape), layout.first.block[0]
        if layout.transposed or not cols or width != cols or offset % (cols * (high or 1)):
            return None
        if not _is_dense(spec.shape, self.stride()):
            return None
        stored = *some_rows(layout.first, whole._stored[:3], offset // cols, count), *ABSENT
        return replace(whole, _layout=Layout(layout.first), _spec=spec, _stored=stored)

    def _unwrap(self) -> Quantized:
        if (q := self._resolve()) is None:
            raise UnsupportedError(
                "this view cuts through blocks or along rows, so it has no codes of its own; "
                "take them from the whole tensor, or quantize the view"
            )
        return q

    def _read(self, dtype: torch.dtype) -> Tensor:
        if dtype_name(dtype) not in FLOAT_MAX:
            return self._read(torch.float32).to(dtype)
        if self._stands_in:
            whole = _gathered.values(self._arrays()[0], *self._extent(), self.dtype)
            return self._part(whole).contiguous().view(self.shape).to(dtype)
        if (q := self._resolve()) is not None:
            return q.dequantize(dtype)  # type: ignore[no-any-return]
        return self._part(self._whole().dequantize(dtype)).contiguous()

    def _write(self, source: Tensor) -> None:
        """`copy_`. The codes of a quantized source are kept, where this layout can hold them."""
        if self._is_shard():
            return self._write_shard(source)
        if self._window or self._place:
            base = self._whole().dequantize()
            self._part(base).copy_(source)
            return self._write_whole(base)
        given = source._resolve() if isinstance(source, Storage) else None
        if given is not None and given.shape == self.shape:
            moved = self._wrap(given)._map(lambda array: array.to(self.device))
            return self._set_codes(recast(moved._whole(), self._layout))
        if isinstance(source, Storage):
            source = source._read(torch.float32)
        return self._write_whole(self._as_values(source))

    def _as_values(self, source: Tensor) -> Tensor:
        kind = source.dtype if dtype_name(source.dtype) in FLOAT_MAX else torch.float32
        return source.to(self.device, kind).expand(self.shape)

    def _write_shard(self, source: Tensor) -> None:
        if isinstance(source, Storage):
            alike = (source._layout, source._place) == (self._layout, self._place)
            if alike and source._is_shard():
                return self._set_arrays(source._arrays())
            source = source._read(torch.float32)
        if source.dtype is torch.uint8 and source.dim() == 3:
            raise UnsupportedError(
                "broadcast_from_rank0 cannot carry a quantized weight's codes with their scales; "
                "give every rank the full state dict, or pass it through dequantize_state_dict"
            )
        return self._quantize_shard(self._as_values(source))

    def _quantize_shard(self, values: Tensor) -> None:
        assert self._place
        if not values.is_meta:
            part, key = _sharing.Part(values, self._place), _key(self._layout, values.device)
            self._set_arrays(_sharing.quantize_shard(part, self._layout, key=key))

    def _write_whole(self, values: Tensor) -> None:
        if self._place:
            cover = self._place.cover(self._layout)
            top = self._place.spans[0][0] - cover.spans[0][0]
            return self._quantize_shard(values.reshape(cover.size)[top:][: self._place.size[0]])
        multiplier = self._multiplier(values) if self._multiplier else None
        return self._set_codes(quantize_values(values, self._layout, multiplier))

    def _set_codes(self, q: Quantized) -> None:
        self._set_arrays(q._stored)

    def _set_arrays(self, arrays: Arrays) -> None:
        """In place, since views and CUDA graphs hold the addresses."""
        for mine, new in zip(self._arrays(), arrays, strict=True):
            if mine is not None and mine is not new:
                mine.copy_(new)
                torch.autograd.graph.increment_version(mine)  # A backward pass may have saved it.
        self._forget_initial()

    def _keep_initial(self, values: Tensor) -> None:
        """If it was asked to keep them."""
        if self._initial and not values.is_meta:
            self._initial.values = values.detach().to("cpu", copy=True)

    def _forget_initial(self) -> None:
        if self._initial:
            self._initial.values = None

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        names = [name for name in ARRAYS if getattr(self, name) is not None]
        return names, (self._layout, self.dtype, self._window, self._place, self._stands_in)

    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
        """Inside a DTensor, a compiler heeds the next method only if this gives a new object."""
        x = super().contiguous(memory_format=memory_format)
        traced = type(self._arrays()[0]) is not Tensor
        return x.detach() if x is self and traced and not self.requires_grad else x

    def __coerce_tangent_metadata__(self) -> Tensor:
        """Tells a compiler that the gradient is plain. It goes on to ask for the inner tensors."""
        tangent = torch.empty_like(self)
        tangent.__tensor_flatten__ = lambda: ([], None)  # type: ignore[attr-defined]
        return tangent

    @classmethod
    def __tensor_unflatten__(
        cls, arrays: dict[str, Tensor], context: Any, shape: Sequence[int], strides: Sequence[int]
    ) -> Self:
        layout, dtype, window, *kin = context
        made = cls._make(layout, tuple(map(arrays.get, ARRAYS)), dtype, shape, strides, window)
        made._place, made._stands_in = kin
        return made
