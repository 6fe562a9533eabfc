"""One copy of a matrix, as the bytes that each rank gives to an all-gather, and back."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from narrowcast_core.cast import Cast, round_up
from narrowcast_core.host import Arrays
from narrowcast_core.layout import Layout
from narrowcast_core.place import Place, copy_axes


class _Item(NamedTuple):
    """An array that is divided among the ranks. All sizes count bytes."""

    array: int
    axis: int
    shape: tuple[int, ...]
    """Of each rank's part, padded."""
    mine: tuple[int, int]
    """Where this rank's part begins in its cover's array, and its length."""
    total: tuple[int, int]
    """The same for all the ranks' parts, in the gathered array."""
    kept: Tensor | None
    """Where those lie among the padded parts, unless there is no padding between them."""


class Parcel:
    """`places` are the ranks' rows of the gathered matrix. Scales that span rows do not travel."""

    def __init__(
        self,
        layout: Layout,
        copy: tuple[Cast, bool],
        places: Sequence[Place],
        rank: int,
        device: torch.device,
    ) -> None:
        specs = Layout(copy[0], None, copy[1]).stored(*places[0].shape)
        self._items: list[_Item] = []
        self._common: list[int] = []
        for i, (spec, axes) in enumerate(zip(specs, copy_axes(*copy), strict=False)):
            if spec is None:
                continue
            at = next(at for at, axis in enumerate(axes) if axis.along == 0)
            if not axes[at].unit:
                self._common.append(i)
                continue
            itemsize = getattr(torch, spec.dtype).itemsize
            shape, step = [spec.shape[0], spec.shape[1] * itemsize], itemsize if at else 1
            spans = [place.owned(axes[at], spec.shape[at]) for place in places]
            lengths = [(stop - start) * step for start, stop in spans]
            shape[at] = most = max(lengths)
            if not most:  # The blocks all begin in an earlier part of the matrix.
                continue
            kept = [r * most + j for r, length in enumerate(lengths) for j in range(length)]
            index = None if kept[-1] == len(kept) - 1 else torch.tensor(kept, device=device)
            begins = (spans[rank][0] - places[rank].cover(layout).origin(axes[at])) * step
            first = min(start for start, stop in spans if start < stop) * step
            mine, total = (begins, lengths[rank]), (first, len(kept))
            self._items.append(_Item(i, at, tuple(shape), mine, total, index))
        self.size = round_up(sum(math.prod(item.shape) for item in self._items), 16)

    def _parts(self, parcels: Tensor) -> list[Tensor]:
        sizes = [math.prod(item.shape) for item in self._items]
        flat = parcels[..., : sum(sizes)].split(sizes, -1)
        return [x.unflatten(-1, item.shape) for x, item in zip(flat, self._items, strict=True)]

    def pack(self, arrays: Arrays, size: int) -> Tensor:
        """From the arrays of this rank's cover. The padding is never read."""
        parcel = torch.empty(size, dtype=torch.uint8, device=arrays[0].device)
        for item, part in zip(self._items, self._parts(parcel), strict=True):
            if length := item.mine[1]:
                mine = _bytes(arrays[item.array]).narrow(item.axis, *item.mine)
                part.narrow(item.axis, 0, length).copy_(mine)
        return parcel

    def common(self, arrays: Arrays) -> Arrays:
        """What `unpack` needs of this rank's arrays."""
        return tuple(arrays[i] for i in self._common)

    def unpack(self, parcels: Tensor, common: Arrays, into: Arrays) -> None:
        """`parcels` has a row for each rank. Autograd must not see the writes."""
        for i, array in zip(self._common, common, strict=True):
            into[i].data.copy_(array)
        for item, parts in zip(self._items, self._parts(parcels), strict=True):
            axis, (_, length) = item.axis, item.total
            target = _bytes(into[item.array].data).narrow(axis, *item.total)
            parts = parts.movedim(0, axis)
            if length == parts.shape[axis] * parts.shape[axis + 1]:
                target.unflatten(axis, parts.shape[axis : axis + 2]).copy_(parts)
            elif item.kept is None:
                target.copy_(parts.flatten(axis, axis + 1).narrow(axis, 0, length))
            else:
                target.copy_(parts.flatten(axis, axis + 1).index_select(axis, item.kept))


def _bytes(array: Tensor) -> Tensor:
    return array.contiguous().view(-1).view(torch.uint8).view(len(array), -1)
