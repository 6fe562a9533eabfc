"""Gathers a weight as codes, through FSDP2's all-gather extension.

FSDP's gather carries one copy: the first for forward, and any second for backward. What else is
read, as by a checkpoint's replay or by a backward that FSDP does not gather for, is gathered then.
It comes for all the weights that FSDP gathers together, since ranks may read different ones, or in
another order. That also starts the gather of whatever was read next the last time.
"""

import abc
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.distributed.fsdp._fully_shard._fsdp_param import (
    FSDPParam,
    alloc_storage,
    free_storage,
)
from torch.distributed.fsdp._fully_shard._fsdp_state import _get_module_fsdp_state

from narrowcast.torch import _checkpoints, _gathered
from narrowcast.torch._collectives import as_group
from narrowcast.torch._host import HOST
from narrowcast.torch.distributed._parcels import Parcel
from narrowcast.torch.distributed._places import place_of
from narrowcast.torch.tensor._tensor import QuantizedTensor, local
from narrowcast_core.collectives import Started
from narrowcast_core.host import Arrays
from narrowcast_core.layout import Layout
from narrowcast_core.place import Place, chunks, copies, multiples


def tensor_parallel_rows(param: FSDPParam) -> tuple[int, int]:
    """Which part of the parameter's rows FSDP was given, and of how many equal ones."""
    outer = getattr(param, "_unsharded_dtensor_spec", None) or getattr(param, "_tp_spec", None)
    if outer is None:
        return 0, 1
    top, bottom = place_of(outer.shape, outer.mesh, outer.placements).spans[0]
    return top // max(bottom - top, 1), outer.num_shards_map[0]


def obstacle(param: FSDPParam, layout: Layout, place: Place) -> str | None:
    """Why FSDP cannot gather the parameter at `place` as codes, if so."""
    if not hasattr(param.mesh_info, "shard_process_group"):
        return "it is replicated, not sharded; use DistributedDataParallel"
    if param.fsdp_placement.dim:
        return "shard_placement_fn shards it by columns; return Shard(0) for it"
    if param.post_forward_mesh_info not in (None, param.mesh_info):
        return "FSDP takes no number as reshard_after_forward for codes; pass True or False"
    return uneven(layout, place.shape[0], tensor_parallel_rows(param)[1]) or place.obstacle(layout)


def uneven(layout: Layout, rows: int, ways: int) -> str | None:
    if ways > 1 and rows % (ways * (step := multiples(layout)[0])):
        return f"tensor parallelism cuts its {rows} rows into parts that are no multiple of {step}"
    return None


def groups_in(model: torch.nn.Module) -> Iterator[Any]:
    """FSDP's records of what it gathers together. Each has its `fsdp_params`."""
    for state in dict.fromkeys(filter(None, map(_get_module_fsdp_state, model.modules()))):
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        yield from filter(None, groups)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class Hooked(FSDPParam):
    """FSDP looks for its hooks on the local tensor, which would lose them whenever it is moved."""

    _hooks: "_Hooks"
    _together: Any
    """One of `groups_in`."""

    @property
    def _sharded_local_tensor(self) -> Any:
        return self._hooks


class _Ready(NamedTuple):
    """FSDP passes the gathered parameter through `as_strided`, which would drop its offset."""

    weight: Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any, kwargs: Any = None) -> Tensor:
        return args[0].weight  # type: ignore[no-any-return]


class _Hooks:
    def __init__(self, matrix: "Matrix", part: int) -> None:
        self.matrix, self._part = matrix, part

    def to(self, *_: Any, **__: Any) -> "_Hooks":
        """From the CPU, where FSDP offloads a shard. The matrix sees to that."""
        return self

    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[tuple[Tensor], Any]:
        return self.matrix.send(self._part)

    def fsdp_post_all_gather(
        self, outputs: Sequence[Tensor], note: Any, dtype: torch.dtype, *, out: Any = None
    ) -> Any:
        self.matrix.receive(self._part, outputs[0], *note)
        return None if out is not None else self.matrix.parameter(self._part)


class Matrix(abc.ABC):
    """A weight, or the parts that a layer stacks by rows."""

    _last_read: ClassVar[tuple[int, Any]] = -1, None
    """A backward pass, and the matrix that it last had to gather for."""
    stands_in: ClassVar[bool]

    def __init__(self, params: Sequence[Any]) -> None:
        self.params = params
        self.group = as_group(params[0].mesh_info.shard_process_group)
        self.device = params[0].device
        self._sent = 0
        self._common: dict[int, Arrays] = {}
        """By part. FSDP's next gather could reuse their memory before they have been read."""
        self._present: set[int] = set()
        self._started: dict[int, list[tuple[Started, Arrays]]] = {}
        self._next: tuple[Any, int] | None = None
        for part, param in enumerate(params):
            param._hooks = _Hooks(self, part)

    @property
    @abc.abstractmethod
    def layout(self) -> Layout: ...

    @abc.abstractmethod
    def codes(self, part: int, copy: int) -> Arrays:
        """The arrays of this rank's cover."""

    def begin_forward(self) -> None:
        """The weight may have changed."""
        for started, _ in (each for parts in self._started.values() for each in parts):
            HOST.collectives.wait(started)
        self._started.clear()

    def multiplied(self) -> None:  # noqa: B027 (most have nothing to do)
        """A forward product reads the codes."""

    @property
    def dtype(self) -> torch.dtype:
        param = self.params[0]
        return param.mp_policy.param_dtype or param.sharded_param.dtype  # type: ignore[no-any-return]

    @functools.cached_property
    def spans(self) -> list[tuple[int, int]]:
        """The rows of each part, in the gathered matrix."""
        rows = [param._orig_size[0] for param in self.params]
        return [(sum(rows[:i]), sum(rows[: i + 1])) for i in range(len(rows))]

    @functools.cached_property
    def _whole(self) -> QuantizedTensor:
        shape = self.spans[-1][1], self.params[0]._orig_size[1]
        with torch.inference_mode(False):
            whole = QuantizedTensor._blank(self.layout, shape, self.dtype, self.device)
        whole._stands_in = self.stands_in
        if self.stands_in or self.layout.second:
            _gathered.register(self, [x for x in whole._arrays() if x is not None])
        return whole

    @functools.cached_property
    def _parcels(self) -> list[list[Parcel]]:
        """By part, then by copy."""
        rank, found = HOST.collectives.index(self.group), []
        whole = Place.whole(self.spans[-1][1], self.params[0]._orig_size[1])
        for span in self.spans:
            shards = chunks(span, self.group.size)
            places = [whole._replace(spans=(rows, whole.spans[1])) for rows in shards]
            where = places, rank, self.device
            found.append([Parcel(self.layout, copy, *where) for copy in copies(self.layout)])
        return found

    def _copy(self, copy: int) -> list[Tensor]:
        return [x for x in self._whole._arrays()[3 * copy :][:3] if x is not None]

    def _pack(self, part: int, copy: int, size: int) -> tuple[Tensor, Arrays]:
        parcel, arrays = self._parcels[part][copy], self.codes(part, copy)
        return parcel.pack(arrays, size), parcel.common(arrays)

    def _unpack(self, part: int, copy: int, parcels: Tensor, common: Arrays) -> None:
        for array in (into := self._copy(copy)):
            alloc_storage(array)
        self._parcels[part][copy].unpack(parcels.view(self.group.size, -1), common, tuple(into))
        self._present.add(copy)

    @torch.no_grad()
    def send(self, part: int) -> tuple[tuple[Tensor], Any]:
        """FSDP's buffers keep the size that they are first given."""
        if not self._sent % len(self.params) and not in_backward():
            self.begin_forward()
        self._sent += 1
        copy = int(in_backward() and self.layout.second is not None)
        parcel, common = self._pack(part, copy, max(each.size for each in self._parcels[part]))
        return (parcel,), (copy, common)

    @torch.no_grad()
    def receive(self, part: int, parcels: Tensor, copy: int, common: Arrays) -> None:
        self._present.clear()
        self._common[part] = common
        self._unpack(part, copy, parcels, common)
        for array in parcels, *self._copy(1 - copy):
            free_storage(array)

    def parameter(self, part: int) -> tuple[Any, list[Tensor]]:
        """What the layer sees, and the arrays that FSDP is to free."""
        with torch.inference_mode(False):
            rows = self._whole._viewed_as(
                torch.empty(self._whole.shape, device="meta")[slice(*self.spans[part])]
            )
        return _Ready(rows), self._copy(0) + self._copy(1)

    @functools.cached_property
    def _peers(self) -> list["Matrix"]:
        """Those that FSDP gathers with it, and itself."""
        params = self.params[0]._together.fsdp_params
        return list(dict.fromkeys(p._hooks.matrix for p in params if isinstance(p, Hooked)))

    def _lacks(self, copy: int) -> bool:
        arrays = self._copy(copy)
        return bool(arrays) and not (copy in self._present and arrays[0].untyped_storage().nbytes())

    def _start(self, copy: int) -> None:
        if copy not in self._started:
            packed = (self._pack(i, copy, each[copy].size) for i, each in enumerate(self._parcels))
            gather = HOST.collectives.all_gather
            self._started[copy] = [(gather(x, self.group), common) for x, common in packed]

    def _start_next(self, copy: int) -> None:
        """As the first of its peers, which have just had to gather that copy in a backward pass."""
        task, (before, last) = torch._C._current_graph_task_id(), Matrix._last_read
        if before == task and last():
            last()._next = weakref.ref(self), copy
        Matrix._last_read = task, weakref.ref(self)
        if self._next and (following := self._next[0]()):
            for peer in following._peers:
                if peer.layout.second:
                    peer._start(self._next[1])
        self._next = None

    @torch.no_grad()
    def _fetch(self, copy: int) -> None:
        lacking = [peer for peer in self._peers if peer._lacks(copy)]
        for peer in lacking:
            peer._start(copy)
        if in_backward():
            self._peers[0]._start_next(copy)
        for peer in lacking:
            for part, (started, common) in enumerate(peer._started.pop(copy)):
                peer._unpack(part, copy, HOST.collectives.wait(started), common)

    def supply(self, array: Tensor, product: bool) -> None:
        memory = _gathered.memory(array)
        copy = int(any(_gathered.memory(x) == memory for x in self._copy(1)))
        wanted = [copy]
        if product and not in_backward() and memory == _gathered.memory(self._copy(0)[0]):
            self.multiplied()
            if self.layout.second and _checkpoints.packs_saved():
                wanted.append(1)  # Such a hook would read it where no op of ours does.
        for each in wanted:
            if self._lacks(each):
                self._fetch(each)


class Stored(Matrix):
    """A weight that is held as codes."""

    stands_in = False

    def _shard(self) -> Any:
        return local(self.params[0].sharded_param)

    @property
    def layout(self) -> Layout:
        return self._shard()._layout  # type: ignore[no-any-return]

    def codes(self, part: int, copy: int) -> Arrays:
        arrays = self._shard()._arrays()[3 * copy :][:3]
        return tuple(x if x is None else x.to(self.device, non_blocking=True) for x in arrays)
