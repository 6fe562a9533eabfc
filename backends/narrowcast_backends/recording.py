"""Joins the ops of a layer's pass into one Program, so that an eager step looks up nothing else.

The pass is run once on stand-ins for its arrays. After that it costs the host its allocations and
its launches, and no more.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn, cast

from narrowcast_backends.dispatch import Device, Dispatcher
from narrowcast_backends.program import Program
from narrowcast_backends.runtime import Executable, Runtime
from narrowcast_core.host import Arrays, Host, Spec, Specs
from narrowcast_core.ops.op import Op


class _NotRecordableError(Exception):
    """The pass needs the framework between its launches."""


def _refuse(*_: Any) -> NoReturn:
    raise _NotRecordableError


@dataclasses.dataclass(eq=False)
class _StandIn:
    spec: Spec

    __getattr__ = __getitem__ = _refuse


def _specs(arrays: Iterable[_StandIn | None]) -> Specs:
    return tuple(x.spec if x else None for x in arrays)


# A new row count changes no route of a weight's, and layers of one width share their input's.
_route = functools.lru_cache(maxsize=256)(Dispatcher.route)


class Recording(NamedTuple):
    executable: Executable
    conversions: list[tuple[int, str]]
    """Operands that the host must convert to a dtype. The results follow the pass's operands."""
    ops: list[Op]


class _Recorder:
    __getattr__ = _refuse

    def __init__(self, dispatcher: Dispatcher, device: Device, specs: Specs) -> None:
        self._dispatcher, self._device = dispatcher, device
        self.operands = [spec and _StandIn(spec) for spec in specs]
        self.fresh: list[_StandIn] = []
        self.conversions: list[tuple[int, str]] = []
        self.calls: list[tuple[Op, Executable, list[_StandIn | None]]] = []

    def run(self, op: Op, *arrays: _StandIn | None) -> Arrays:
        route = _route(self._dispatcher, op, _specs(arrays), self._device)
        if not isinstance(route, Executable) or route.program.table is not None:
            _refuse()
        fresh = [_StandIn(spec) for spec in route.program.fresh]
        self.fresh += fresh
        self.calls.append((op, route, buffers := [*arrays, *fresh]))
        return tuple(None if i is None else buffers[i] for i in route.program.results)

    def astype(self, x: _StandIn, dtype: str) -> _StandIn:
        if x.spec.dtype == dtype:
            return x
        if x not in self.operands:
            _refuse()
        self.conversions.append((self.operands.index(x), dtype))
        self.operands.append(made := _StandIn(Spec(x.spec.shape, dtype)))
        return made

    def program(self, results: Arrays) -> tuple[Program, Runtime]:
        position = {x: i for i, x in enumerate([*self.operands, *self.fresh]) if x}
        program = Program(_specs(self.operands), [x.spec for x in self.fresh])
        for _, executable, buffers in self.calls:
            moved = [position[x] if x else -1 for x in buffers]
            program.steps += [
                dataclasses.replace(cast(Any, step), buffers=tuple(moved[i] for i in step.buffers))
                for step in executable.program.steps
            ]
        program.results = tuple(x and position[x] for x in results)
        return program, self.calls[0][1].runtime


def record(
    function: Callable[..., Arrays], specs: Specs, dispatcher: Dispatcher, device: Device
) -> Recording | None:
    """`function(host, *arrays)` as one Program, or None if it is not all launches."""
    if not dispatcher.serves(device):
        return None
    recorder = _Recorder(dispatcher, device, specs)
    try:
        results = function(cast(Host, recorder), *recorder.operands)
    except _NotRecordableError:
        return None
    if not recorder.calls:
        return None
    executable = Executable(*recorder.program(results), device.ordinal)
    return Recording(executable, recorder.conversions, [op for op, _, _ in recorder.calls])
