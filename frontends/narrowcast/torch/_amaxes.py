"""Delayed amaxes, maxed over a group of ranks in one collective a step.

A forward pass's update is put off until backward ends, or the next training pass begins, whichever
is first. No scale is read for training in between, so the results are those of one device.

Ranks may run different layers, so the collective has a place for every layer on a roster that they
agree on once. A layer that did not run contributes zeros, and takes the others' amaxes.
"""

from __future__ import annotations

import gc
import hashlib
import weakref
from collections.abc import MutableMapping
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from narrowcast.torch import _agreement, _recipes_in_step
from narrowcast.torch._collectives import as_group
from narrowcast.torch._host import HOST, default_device, device_capabilities
from narrowcast_core.agreement import describe
from narrowcast_core.layers.linear import Linear
from narrowcast_core.numerics.delayed import AMAX, TENSORS
from narrowcast_core.plan import Setting

if TYPE_CHECKING:
    from narrowcast.torch._delayed import Pending

_WHAT = "reducing delayed scaling's amaxes"
_layers: MutableMapping[Any, None] = weakref.WeakKeyDictionary()
"""In the order in which they were built."""


def register(layer: torch.nn.Module) -> None:
    """Of every module with delayed state, as it is built or copied."""
    _layers[layer] = None


def _alive(device: torch.device) -> list[Any]:
    layers = list(_layers)
    states = (vars(layer).get("_scaling") for layer in layers)
    found = zip(layers, states, strict=True)
    return [layer for layer, x in found if x is not None and x.device.type == device.type]


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def _summary(layers: list[Any]) -> str:
    kinds = [(type(layer).__name__, len(layer._scaling)) for layer in layers]
    return f"{len(layers)} layers ({_digest(kinds)})"


class Reduction:
    """One group's."""

    _all: ClassVar[MutableMapping[Any, Reduction]] = weakref.WeakKeyDictionary()

    def __init__(self, group: dist.ProcessGroup, setting: Setting) -> None:
        self._reference = weakref.ref(group)
        self._roster: list[tuple[weakref.ref[Any], int]] | None = None
        """Each layer and its rows. One that is gone keeps its place: it may live elsewhere."""
        self._device = default_device()
        self._owed: list[Pending] = []
        self._hooks: list[Any] = []
        self._setting = setting

    @classmethod
    def of(cls, group: dist.ProcessGroup, setting: Setting) -> Reduction:
        if group not in cls._all:
            cls._all[group] = cls(group, setting)
        return cls._all[group]

    @property
    def _group(self) -> dist.ProcessGroup:
        if (group := self._reference()) is None:
            raise RuntimeError(f"{_WHAT} needs a process group that has been destroyed")
        return group

    def covers(self, group: dist.ProcessGroup) -> bool:
        ranks = dist.get_process_group_ranks
        return set(ranks(group)) <= set(ranks(self._group))

    def begin(self, setting: Setting | None = None) -> None:
        """A training pass begins."""
        if self._owed:
            self.settle()
        self._setting = setting or self._setting

    def defer(self, pending: Pending) -> None:
        self._owed.append(pending)

    def await_backward(self, arrive: Any, model: torch.nn.Module | None) -> None:
        """Where it may reach none of our layers, any parameter's gradient shows that it began."""
        for x in gc.get_objects() if model is None else model.parameters():
            if type(x) is torch.nn.Parameter and x.requires_grad:
                self._hooks.append(x.register_hook(arrive))

    def settle(self) -> None:
        """Reduces what is owed, and moves the scales. Every rank calls it equally often."""
        owed, self._owed = self._owed, []
        while self._hooks:
            self._hooks.pop().remove()
        whole, *others = owed
        for other in others:
            whole.absorb(other)
        if self._is_stale(whole.states()):
            self._enrol(whole.states())
        self._reduce(whole)
        whole.move()  # Any whose layer is gone.
        for other in others:
            other.learn(whole)

    def _members(self) -> list[tuple[Any, int]]:
        return [(layer(), rows) for layer, rows in self._roster or ()]

    def _is_stale(self, ran: dict[int, Tensor]) -> bool:
        """Whether a layer that ran is not on the roster; or, if none ran, any layer."""
        if self._roster is None:
            return True
        members = {layer for layer, _ in self._members() if hasattr(layer, "_scaling")}
        strangers = ran.keys() - {layer._scaling.data_ptr() for layer in members}
        if ran and not strangers:
            return False
        new = (layer for layer in _alive(self._device_of(ran)) if layer not in members)
        return any(not ran or layer._scaling.data_ptr() in strangers for layer in new)

    def _device_of(self, ran: dict[int, Tensor]) -> torch.device:
        if ran:
            return next(iter(ran.values())).device
        return self._device if _alive(self._device) else torch.device("cpu")

    def _exchange(self, layers: list[Any]) -> list[dict[str, str]]:
        heads = [layer._scaling[:, :AMAX].tolist() for layer in layers]
        recipe = describe(self._setting)
        note = {"recipe": recipe, "layers": _summary(layers), "scales": _digest(heads)}
        group = self._group
        notes = _agreement.exchange(
            group, _WHAT, note, topic="amaxes", watch=lambda: _recipes_in_step.check(group)
        )
        _agreement.compare(group, _WHAT, [{"recipe": note["recipe"]} for note in notes])
        return notes

    def _enrol(self, ran: dict[int, Tensor]) -> None:
        """Layers are matched by the order in which they were built."""
        self._device = device = self._device_of(ran)

        def after_collecting() -> list[Any]:
            gc.collect()
            return _alive(device)

        def in_use() -> list[Any]:  # Some ranks hold models of their own.
            known = {layer for layer, _ in self._members()}
            return [x for x in _alive(device) if x in known or x._scaling.data_ptr() in ran]

        for find in partial(_alive, device), after_collecting, in_use:
            notes = self._exchange(layers := find())
            if len({note["layers"] for note in notes}) == 1:
                break
            layers.clear()
        else:
            raise ValueError(
                f"{_WHAT} needs every rank to hold the same layers; got "
                f"{', '.join(sorted({note['layers'] for note in notes}))}. Give autocast an "
                "amax_reduction_group whose ranks do, or use DelayedScaling(reduce_amax=False)"
            )
        layers.sort(key=lambda layer: len(layer._scaling))  # Those that are alike share a launch.
        self._roster = [(weakref.ref(layer), len(layer._scaling)) for layer in layers]
        if len({note["scales"] for note in notes}) > 1:
            self._follow_first_rank(layers)

    def _follow_first_rank(self, layers: list[Any]) -> None:
        """As DDP has done with the weights, which only that rank may have loaded."""
        group = self._group
        own = [layer._scaling.shape[1] for layer in layers]
        widths = _agreement.exchange(group, _WHAT, own, topic="amaxes")[0]
        for layer, width in zip(layers, widths, strict=True):
            state = layer._state(width, layer._scaling.device).data
            given = state.new_empty(len(state), width) if group.rank() else state.clone()
            dist.broadcast(given, group=group, group_src=0)
            state[:, AMAX + 1 :] = 0
            state[:, :AMAX], state[:, AMAX + 1 - width :] = given[:, :AMAX], given[:, AMAX + 1 :]

    def _reduce(self, pending: Pending) -> None:
        members, ran, device = self._members(), pending.states(), self._device
        if not members:
            return
        states = [getattr(layer, "_scaling", None) for layer, _ in members]
        zeros = torch.zeros(members[-1][1], dtype=torch.float32, device=device)
        seen = [
            x.data[:, AMAX].to(device) if x is not None and x.data_ptr() in ran else zeros[:rows]
            for x, (_, rows) in zip(states, members, strict=True)
        ]
        wire = HOST.collectives
        amaxes = wire.wait(wire.all_max(torch.cat(seen), as_group(self._group)))

        plan = device_capabilities(device).admit(self._setting)
        usual = Linear(plan, "float32", None, None, None).delayed_maxima()
        width = AMAX + plan.history.length
        for i, (state, (layer, rows)) in enumerate(zip(states, members, strict=True)):
            if state is None or state.device.type != device.type:
                states[i] = None
                continue
            if state.data_ptr() not in ran:
                states[i] = state = layer._state(width, state.device)
            pending.complete(state, self._setting.plan.history, usual * (rows // TENSORS))
        pending.move_to(states, amaxes, [rows for _, rows in members])
