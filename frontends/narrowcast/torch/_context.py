"""Which recipe is in force for this call: by `autocast`, `convert`, or the original of a replay.

Compiled code reads `_context.key`, `.source`, `.calibration` and `.replaying`. They come from the
module's `__getattr__`, which Dynamo guards on without tracing it.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
import threading
import weakref
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from narrowcast.torch import _checkpoints, _recipes_in_step
from narrowcast.torch._amaxes import Reduction
from narrowcast.torch._delayed import Backward, Region
from narrowcast.torch._tracing import is_tracing
from narrowcast_core.numerics.delayed import AMAX, DEFAULT_LENGTH, History
from narrowcast_core.plan import Plan, Recipe, Setting

SETTINGS: dict[str, Setting] = {}
"""By key. Recipes that differ only in how scales are updated share one, and so a compiled graph."""

BY_NAME = "*"
"""Ends the key of a recipe that gives each layer a key of its own."""

EXPLICIT = "autocast"


def state_width(plan: Plan) -> int:
    """The columns of delayed state that a plan needs; 0 if it has no delayed scales."""
    return AMAX + max(plan.history.length, DEFAULT_LENGTH) if plan.delayed else 0


@dataclass(frozen=True)
class Lease:
    """`key` is in `SETTINGS` for at least as long as this lives."""

    key: str


_leases: MutableMapping[Setting, Lease] = weakref.WeakValueDictionary()
_registered: set[Lease] = set()
_serials = itertools.count()
_lock = threading.Lock()


def lend(setting: Setting) -> Lease:
    """A recipe that goes by name may hold a function that is new at every step, so its key ends."""
    casts = replace(setting.plan, history=History()).name
    key = f"{setting.label}_{casts}_{state_width(setting.plan)}_{setting.emulate}"
    if not setting.by_name:
        SETTINGS.setdefault(key, setting)
        return Lease(key)
    with _lock:
        if (lease := _leases.get(setting)) is None:
            lease = _leases[setting] = Lease(f"{key}_{next(_serials)}{BY_NAME}")
            SETTINGS[lease.key] = setting
            weakref.finalize(lease, SETTINGS.pop, lease.key).atexit = False
    return lease


def register(setting: Setting) -> str:
    """A key that never ends, for a graph or a binding to hold."""
    _registered.add(lease := lend(setting))
    return lease.key


class Scope(NamedTuple):
    """One `autocast`, or one call of a converted module. A disabled one has no key."""

    key: str | None = None
    recipe: Recipe | None = None
    region: Region | None = None
    opened_region: bool = False
    replay: int = id(None)
    """The identity of the checkpoint during whose replay it was entered."""
    source: str = ""
    """`EXPLICIT`, or the name of the binding that `convert` made. Empty outside any scope."""
    group: Any = None
    """The `amax_reduction_group` of this scope, or of one around it."""
    calibration: str | None = None
    """In a disabled one, the key of the recipe whose amaxes the layers still record."""
    lease: Lease | None = None


_NO_SCOPE = Scope()


@dataclass
class Tape:
    """What a checkpoint or an autograd node remembers of its forward pass."""

    outer: Scope
    thread: int
    regions: list[Region] = field(default_factory=list)
    """Those that were opened inside it, in order."""
    cursor: tuple[int, int] = (-1, 0)
    """A backward pass, and how many of `regions` its replay has opened."""

    def next_region(self) -> Region | None:
        task = torch._C._current_graph_task_id()
        count = self.cursor[1] if self.cursor[0] == task else 0
        self.cursor = task, count + 1
        return self.regions[count % len(self.regions)] if self.regions else None


class _Local(threading.local):
    def __init__(self) -> None:
        self.stack: list[tuple[Scope, FrameType | None]] = []
        """With the frame, if any, that a scope must not outlive."""
        self.outside = Region()
        """Where compiled graphs record outside any scope, until `settle`."""


_local = _Local()


def _is_running(wanted: FrameType) -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame is not wanted:
        frame = frame.f_back
    return frame is wanted


def _stack() -> list[tuple[Scope, FrameType | None]]:
    """A hook cannot be sure of leaving its scope: after a KeyboardInterrupt no other hook runs."""
    stack = _local.stack
    while stack and (frame := stack[-1][1]) and not _is_running(frame):
        _close(stack.pop()[0], failed=True)
    return stack


def tape_of(owner: Any) -> Tape | None:
    return getattr(owner, "narrowcast_tape", None)


def scope_in(replayed: Any) -> Scope:
    """The one in force, given `_checkpoints.replayed()`."""
    if stack := _local.stack:
        scope, frame = stack[-1]
        if frame is None and scope.replay == id(replayed):
            return scope
        if _stack() and stack[-1][0].replay == id(replayed):
            return stack[-1][0]
    tape = tape_of(replayed)
    return tape.outer if tape else Scope(region=_local.outside)


def current() -> Scope:
    return scope_in(_checkpoints.replayed())


def is_replaying() -> bool:
    return tape_of(_checkpoints.replayed()) is not None


def is_graphed() -> bool:
    """In `make_graphed_callables`. Its backward graph cannot draw the forward's numbers again."""
    return not is_tracing() and getattr(current().region, "two_graphs", False)


def __getattr__(name: str) -> Any:
    if name == "key":
        return scope_in(_checkpoints.replayed()).key
    if name == "source":
        scope = current()
        if scope.source and not scope.key:
            remember()  # No layer will, and a replay would then take up the bound recipe.
        return scope.source
    if name == "calibration":
        return current().calibration
    if name == "replaying":
        return is_replaying()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def remember() -> Tape:
    """Tells the checkpoints around this call what their replays will need. Returns the same."""
    if _checkpoints.are_absent():
        return Tape(scope_in(None), threading.get_ident())
    replayed = _checkpoints.replayed()
    scope, thread = scope_in(replayed), threading.get_ident()
    if original := tape_of(replayed):
        thread = original.thread
        if _checkpoints.current_node() is not None:
            Backward.of(thread)  # Now, before a reentrant checkpoint starts a backward of its own.
    for frame in _checkpoints.hooked():
        if tape_of(frame) is None:
            frame.narrowcast_tape = Tape(scope, thread)
    for ctx in _checkpoints.functions():
        if tape_of(ctx):
            break  # And so do all those around it.
        ctx.narrowcast_tape = Tape(scope, thread)
    return Tape(scope, thread)


def _world() -> Any:
    """The default group, if there are other ranks."""
    world = dist.group.WORLD if dist.is_available() else None
    return world if world is not None and world.size() > 1 else None


def _is_training() -> bool:
    return torch.is_grad_enabled() or _checkpoints.will_replay()


def _meet_ranks(region: Region, opened: bool, setting: Setting, named: Any) -> None:
    group, training = named or _world(), region.calibrating or _is_training()
    if opened and training:
        _recipes_in_step.begin(group, setting, named is not None)
    if not _recipes_in_step.reduces(setting):
        return
    reduction = Reduction.of(group, setting)
    if region.reduction is None:
        region.reduction = reduction
        if training:
            reduction.begin(setting)
    elif region.reduction is not reduction:
        raise ValueError(
            "autocasts that are nested share one reduction, so they cannot differ in "
            "amax_reduction_group; give it to the outermost"
        )


def reduction_for(scope: Scope) -> Reduction | None:
    """The one that entering `scope` would give its region."""
    key, group = scope.key or scope.calibration, scope.group or _world()
    if not (key and group and scope.recipe):
        return None
    setting = Setting.of(scope.recipe, SETTINGS[key].emulate)
    return Reduction.of(group, setting) if _recipes_in_step.reduces(setting) else None


def reduces_over(group: dist.ProcessGroup) -> bool:
    """Whether the delayed scales in force are kept equal on all of that group's ranks."""
    scope = current()
    if group.size() == 1 or scope.recipe is None:  # A converted model, compiled: see `settle`.
        return True
    reduction = scope.region and scope.region.reduction
    return bool(reduction and scope.recipe.plan().history.reduce and reduction.covers(group))


def enter(
    key: str | None,
    recipe: Recipe | None,
    source: str = EXPLICIT,
    frame: FrameType | None = None,
    group: Any = None,
    calibrating: bool = False,
    enabled: bool = True,
    lease: Lease | None = None,
) -> None:
    """Only one that is `calibrating` has a key though it is not `enabled`."""
    if plain := _checkpoints.are_absent():
        outer, replayed, original = scope_in(None) if _local.stack else _NO_SCOPE, None, None
    else:
        outer, replayed = remember().outer, _checkpoints.replayed()
        original = tape_of(replayed)
    region, opened, group = outer.region if outer.source else None, False, group or outer.group
    if key and region is None:
        region = original.next_region() if original else None
        if region is None:
            region, opened = Region(), True
        for checkpoint in () if plain else (*_checkpoints.hooked(), *_checkpoints.functions()):
            checkpoint.narrowcast_tape.regions.append(region)
    if region and calibrating:
        region.calibrating = True
    if recipe and region and (group or _world()) and original is None:
        _meet_ranks(region, opened, Setting.of(recipe, SETTINGS[key or ""].emulate), group)
    key, calibration = (key, None) if enabled else (None, key)
    scope = Scope(key, recipe, region, opened, id(replayed), source, group, calibration, lease)
    _local.stack.append((scope, frame))


@contextlib.contextmanager
def within(scope: Scope) -> Iterator[None]:
    """Whatever is around it. Its region is the caller's to end."""
    _local.stack.append((scope, None))
    try:
        yield
    finally:
        _stack().pop()


def leave(failed: bool, frame: FrameType | None = None) -> None:
    """Leaves the innermost scope, if it was entered with this `frame`."""
    stack = _stack()
    if stack and stack[-1][1] is frame:
        _close(stack.pop()[0], failed)


def _close(scope: Scope, failed: bool) -> None:
    if scope.region is None or not scope.opened_region:
        return
    if failed:
        scope.region.abandon()
    elif scope.region.needs_grad or scope.region.calibrating or _is_training():
        scope.region.update()
        if scope.region.calibrating and scope.region.reduction:
            scope.region.reduction.settle()  # No backward pass need follow.


def settle(addresses: list[int], setting: Setting, grad_enabled: bool) -> None:
    """Ends the call of a converted module that was traced whole, and so entered no scope."""
    if is_replaying():
        return
    rules = dict.fromkeys(addresses, setting.plan.history)
    region, _local.outside = _local.outside, _local.outside.split(rules)
    if grad_enabled or _checkpoints.will_replay():
        if world := _world():
            _recipes_in_step.begin(world, setting, False)
            if _recipes_in_step.reduces(setting):
                region.reduction = Reduction.of(world, setting)
                region.reduction.begin(setting)
        region.update()
    # A graph or a checkpoint may hold several such calls, and its tape has only the first's region.
    for owner in *_checkpoints.hooked(), *_checkpoints.functions():
        if (tape := tape_of(owner)) and tape.outer.region:
            tape.outer.region.learn(region)


def reset() -> None:
    _local.stack.clear()
