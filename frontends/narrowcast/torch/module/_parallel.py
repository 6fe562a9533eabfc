"""A layer's place in a tensor-parallel group."""

import contextlib
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from narrowcast.torch import _overlap, _seeds
from narrowcast.torch._collectives import as_group, process_group
from narrowcast.torch._host import default_device
from narrowcast.torch.module._initializer import TrackerGetter
from narrowcast_core.checks import check_size
from narrowcast_core.collectives import Group
from narrowcast_core.layers.parallel import Split


class Membership:
    """A process group, which a copy of the layer shares. One that is loaded from a file has it if
    this process has a group of that name and those ranks."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.name, self.size = as_group(group)
        self.rank, self._ranks = group.rank(), dist.get_process_group_ranks(group)

    @property
    def group(self) -> Group:
        return Group(self.name, self.size)

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _rejoin, (self.name, self._ranks)


def _rejoin(name: str, ranks: list[int]) -> Membership | None:
    try:
        found = Membership(process_group(Group(name, len(ranks))))
    except (RuntimeError, ValueError):
        return None
    return found if found._ranks == ranks else None


def set_tensor_model_parallel_attributes(
    tensor: Tensor, is_parallel: bool, dim: int, stride: int
) -> None:
    """Marks a parameter as Megatron-style trainers expect."""
    marks = {"tensor_model_parallel": is_parallel, "partition_dim": dim, "partition_stride": stride}
    vars(tensor).update(marks)


class Marked(torch.nn.Module):
    """A mixin, which keeps the attributes that trainers read on parameters.

    PyTorch drops them wherever it makes a parameter anew.
    """

    sequence_parallel = False
    _partition: Mapping[str, int] | None = None
    """The axis along which each sharded parameter is split. None marks nothing."""

    def _mark_parameters(self) -> None:
        if self._partition is None:
            return
        for name, parameter in self.named_parameters(recurse=False):
            axis = self._partition.get(name, -1)
            set_tensor_model_parallel_attributes(parameter, axis >= 0, axis, 1)
            vars(parameter)["sequence_parallel"] = self.sequence_parallel and axis < 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._mark_parameters()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._mark_parameters()
        return self

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self._mark_parameters()


class Member(torch.nn.Module):
    """A mixin, for Transformer Engine's arguments of tensor parallelism."""

    tp_size = 1
    sequence_parallel = False
    get_rng_state_tracker: Callable[[], Any] | None = None
    _membership: Membership | None = None

    def _join(self, group: Any, size: int, sequence: bool, get_tracker: Any) -> None:
        self.tp_size = check_size("tp_size", size)
        if group is not None:
            self.tp_size = as_group(group).size if size == 1 else self.tp_size
            Member.set_tensor_parallel_group(self, group)
        self.sequence_parallel = bool(sequence) and (self.tp_size > 1 or group is not None)
        if get_tracker is not None:
            self.get_rng_state_tracker = TrackerGetter(get_tracker)

    def _require_parallel_mode(self, set_parallel_mode: bool) -> None:
        self.set_parallel_mode = bool(set_parallel_mode)
        if self.tp_size > 1 and not set_parallel_mode:
            raise ValueError(
                f"{type(self).__name__} with tp_size={self.tp_size} needs set_parallel_mode=True"
            )

    def _share(self, name: str, size: int) -> int:
        """This rank's part of a size."""
        if check_size(name, size) % self.tp_size:
            raise ValueError(f"{name}={size} must be a multiple of tp_size={self.tp_size}")
        return int(size) // self.tp_size

    @property
    def tp_group(self) -> dist.ProcessGroup | None:
        """The tensor-parallel process group, if the layer has one."""
        member = self._membership
        return None if member is None else process_group(member.group)

    def set_tensor_parallel_group(self, tp_group: dist.ProcessGroup | None) -> None:
        """For a layer that was built with `tp_size` alone, and for the layers inside it."""
        member = None if tp_group is None else Membership(tp_group)
        if member and member.size != self.tp_size:
            raise ValueError(
                f"this {type(self).__name__} has tp_size={self.tp_size}, and tp_group has "
                f"{member.size} ranks; build it with tp_size={member.size}"
            )
        self._membership = member
        for child in self.children():
            if setter := getattr(child, "set_tensor_parallel_group", None):
                setter(tp_group)

    def _member(self) -> Membership | None:
        """None for a layer that is not split."""
        if self._membership is None and self.tp_size > 1:
            raise RuntimeError(
                f"this {type(self).__name__} has tp_size={self.tp_size} and no group; "
                "call set_tensor_parallel_group(group) first"
            )
        return self._membership


class SplitLayer(Member, Marked):
    """A mixin, for a layer that holds shards of weights."""

    rng_tracker_name: str | None = None
    _mode: str | None = None
    _overlaps: tuple[str | None, ...] | None = None
    """The names that its chunks go by. None if it has none."""

    def _set_mode(self, mode: str | None, keywords: dict[str, Any], *names: str) -> None:
        """Takes the `ub_` ones from `keywords`."""
        flags, name = _overlap.take_overlap(keywords), keywords.pop("ub_name", None)
        if not isinstance(name, str | None):
            raise TypeError(f"ub_name must be a name, such as 'qkv' or 'proj'; got {name!r}")
        self._mode = mode
        if any(flags[flag] for flag in _overlap.CHUNKED):
            self._overlaps = name, *names
        if mode or self.sequence_parallel:
            self._partition = {}

    def _note_axis(self, name: str, axis: int | None) -> None:
        if self._mode and axis is not None:
            self._partition = {**(self._partition or {}), name: axis}

    def _split(self) -> Split | None:
        if self._mode is None or (member := self._member()) is None:
            return None
        chunks = _overlap.chunks_of(self)
        return Split(member.group, self._mode, self.sequence_parallel, chunks)

    def _weight_stream(self, name: str, device: torch.device) -> AbstractContextManager[Any]:
        """Where a weight's initial values are drawn from. Those of shards must differ."""
        sharded = self.tp_size > 1 and name in (self._partition or ())
        tracked = device.type == default_device().type and (sharded or self.tp_size == 1)
        if tracked and self.get_rng_state_tracker:
            names = [] if self.rng_tracker_name is None else [self.rng_tracker_name]
            return self.get_rng_state_tracker().fork(*names)  # type: ignore[no-any-return]
        if sharded and self._membership:
            return _seeds.seeded(device, _seeds.draw(device, None, self._membership.rank))
        return contextlib.nullcontext()
