"""A shard's part of a stored array, as a DTensor of the whole array's shape.

No placement describes it: a scale belongs to the shard that its block begins in, and the others
that the block reaches hold it too. So it tells a distributed checkpoint itself which entries to
write, and which to read. It aliases the shard, and saving needs no collective.
"""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from narrowcast.torch._collectives import process_group
from narrowcast.torch._launch import dense_strides
from narrowcast_core.checks import UnsupportedError
from narrowcast_core.host import Spec
from narrowcast_core.place import Axis, Place, Span

_RUN = 16
"""Saved codes have a last axis of so many bytes."""


class _Cell(NamedTuple):
    spans: tuple[Span, ...]
    owned: bool

    def chunk(self) -> ChunkStorageMetadata:
        starts, stops = zip(*self.spans, strict=True)
        sizes = (stop - start for start, stop in zip(starts, stops, strict=True))
        return ChunkStorageMetadata(torch.Size(starts), torch.Size(sizes))


class Map(NamedTuple):
    """In the axes of the whole array, as that is saved."""

    place: Place
    origin: tuple[int, ...]
    cells: tuple[_Cell, ...]

    @staticmethod
    def of(place: Place, cover: Place, axes: tuple[Axis, ...], whole: Spec, held: Spec) -> "Map":
        """`held` is as it is saved, and `whole` is not."""
        folded = len(held.shape) > len(axes)
        lengths = (held.shape[0], held.shape[1] * _RUN) if folded else held.shape
        origin, segments = [cover.origin(axis) for axis in axes], []
        for axis, size, start, length in zip(axes, whole.shape, origin, lengths, strict=True):
            own, end = place.owned(axis, size), start + length
            own = own if own[0] < own[1] else (end, end)
            found = ((start, own[0]), False), (own, True), ((own[1], end), False)
            segments.append([(span, owned) for span, owned in found if span[0] < span[1]])
        cells = []
        for sides in itertools.product(*segments):
            (first, *rest), owned = zip(*sides, strict=True)
            ends = _folded(*rest[0]) if folded else [rest]
            cells += [_Cell((first, *end), all(owned)) for end in ends]
        return Map(place, (origin[0], origin[1] // _RUN, 0) if folded else (*origin,), (*cells,))


def _folded(start: int, stop: int) -> Iterator[Any]:
    """A span of bytes, as up to three rectangles in the last two axes."""
    while start < stop:
        (run, within), whole = divmod(start, _RUN), (stop - start) // _RUN
        runs, end = (whole, _RUN) if whole and not within else (1, min(stop - run * _RUN, _RUN))
        yield (run, run + runs), (within, end)
        start = (run + runs - 1) * _RUN + end


class Piece(DTensor):
    _map: Map
    _filled: Callable[[], None] | None = None
    """Tells the weight that a loader is writing its codes."""

    @classmethod
    def of(cls, held: Tensor, shape: tuple[int, ...], mesh: Any, where: Map) -> Self:
        meta = TensorMeta(torch.Size(shape), dense_strides(shape), held.dtype)
        spec = DTensorSpec(mesh, (Replicate(),) * mesh.ndim, meta)
        made = cls(held, spec, requires_grad=False)
        made._map = where
        return made

    def _holding(self, held: Tensor) -> Self:
        made = self.of(held, tuple(self.shape), self.device_mesh, self._map)
        made._filled = self._filled if held is self._local_tensor else None
        return made

    def _view(self, cell: _Cell) -> Tensor:
        pairs = zip(cell.spans, self._map.origin, strict=True)
        return self._local_tensor[tuple(slice(a - at, b - at) for (a, b), at in pairs)]

    def __create_write_items__(self, fqn: str, _: Any) -> list[WriteItem]:
        properties = TensorProperties.create_from_tensor(self._local_tensor)
        return [
            WriteItem(
                MetadataIndex(fqn, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in (cell.chunk() for cell in self._map.cells if cell.owned)
        ]

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        """For loading. Optimizers must see the write on every rank, even where nothing is held."""
        torch.autograd.graph.increment_version(self._local_tensor)
        if self._filled:
            self._filled()
        return [cell.chunk() for cell in self._map.cells]

    def __get_tensor_shard__(self, index: MetadataIndex) -> Tensor:
        return self._view(next(c for c in self._map.cells if c.chunk().offsets == index.offset))

    def full_tensor(self, *, grad_placements: Any = None) -> Tensor:
        whole = torch.zeros(self.shape, dtype=self.dtype, device=self.device_mesh.device_type)
        for cell in self._map.cells:
            if cell.owned:
                whole[tuple(itertools.starmap(slice, cell.spans))] = self._view(cell)
        for group in self._map.place.groups:
            dist.all_reduce(whole.view(torch.uint8), dist.ReduceOp.MAX, process_group(group))
        return whole

    def redistribute(self, device_mesh: Any = None, placements: Any = None, **options: Any) -> Any:
        whole = DTensor.from_local(self.full_tensor(), self.device_mesh, self.placements)
        return whole.redistribute(device_mesh, placements, **options)

    def detach(self) -> Self:
        return self._holding(self._local_tensor)

    def clone(self, **options: Any) -> Self:
        return self._holding(self._local_tensor.clone(**options))

    def to(self, *arguments: Any, **options: Any) -> Self:
        return self._holding(self._local_tensor.to(*arguments, **options))

    def cpu(self, *arguments: Any, **options: Any) -> Self:
        return self.to("cpu")

    def new_empty(self, *_: Any, **options: Any) -> Self:
        """As an asynchronous save begins its copy."""
        return self._holding(self._local_tensor.new_empty(0, **options))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self._holding(copy.deepcopy(self._local_tensor, memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Piece.of, (self._local_tensor, tuple(self.shape), self.device_mesh, self._map)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Piece(size={tuple(self.shape)}, origin={self._map.origin}, {self._local_tensor})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if getattr(func, "__name__", "") in _DESCRIPTIONS:
                return func(*args, **(kwargs or {}))
        raise UnsupportedError(
            f"a sharded quantized weight's entries can be saved, loaded and moved, but take no "
            f"{getattr(func, '__name__', func)}; use their full_tensor(), or the parameter itself"
        )


_DESCRIPTIONS = {
    *("__get__", "__hash__", "__len__", "size", "stride", "dim", "numel", "nelement"),
    *("element_size", "data_ptr", "is_floating_point", "is_complex", "is_contiguous"),
}
