"""Runs a layer's passes under an inspection, a trial of recipes, or a profiler's range."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd import profiler

from narrowcast._inspection import session
from narrowcast.torch import _two_states
from narrowcast.torch._host import device_capabilities
from narrowcast.torch._layer_host import LAYER_HOST, is_eager, is_real, run_pass
from narrowcast.torch._names import product_names
from narrowcast.torch.module._scaled import Scaled
from narrowcast_core.host import Arrays
from narrowcast_core.inspection.probes import Label, Probe, probed
from narrowcast_core.plan import Setting

Note: TypeAlias = tuple[str, ...]
"""The mode, the layer's title in a profile, and the names of its products."""
Runner: TypeAlias = Callable[..., Arrays]

_mode = ""
"""Stands for the recipes to try; empty while nothing watches. Compiled code guards on it."""
_CANDIDATES: dict[str, tuple[Setting, ...]] = {}
"""By mode, with the latest last."""
_REMEMBERED = 64
_serials = itertools.count()
_LABELS: dict[tuple[Label, ...], int] = {}
_BY_NUMBER: list[tuple[Label, ...]] = []


@contextlib.contextmanager
def watching(candidates: tuple[Setting, ...]) -> Iterator[None]:
    global _mode
    known = (mode for mode, each in _CANDIDATES.items() if each == candidates)
    mode = next(known, None) or str(next(_serials))
    _CANDIDATES[mode] = _CANDIDATES.pop(mode, candidates)
    if len(_CANDIDATES) > _REMEMBERED:
        del _CANDIDATES[next(iter(_CANDIDATES))]
    _mode = mode
    try:
        yield
    finally:
        _mode = ""


def note(owner: Scaled, second: Scaled | None = None) -> Note | None:
    """None if nothing watches. A compiled graph has no ranges, so profiling recompiles none."""
    if not _mode and (torch.compiler.is_dynamo_compiling() or not profiler._is_profiler_enabled):
        return None
    names = product_names(owner)
    title = names[0] if len(names) == 1 else names[0].rpartition(".")[0]
    if second is not None:
        names += product_names(second)
        title = "+".join(filter(None, names))
    return _mode, title or type(owner).__name__, *names


def _report(anchor: Tensor, number: int, found: list[Tensor]) -> Tensor:
    session.receive(_BY_NUMBER[number], [each.clone() for each in found])
    return anchor.clone(memory_format=torch.contiguous_format)


_report_op = torch.library.custom_op(
    "narrowcast::report", _report, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
_report_op.register_fake(lambda anchor, *_: anchor.new_empty(anchor.shape))


def _send(labels: tuple[Label, ...], found: Arrays, anchor: Tensor) -> Tensor:
    if is_real(anchor):
        session.receive(labels, found)
        return anchor
    if labels not in _LABELS:
        _LABELS[labels] = len(_BY_NUMBER)
        _BY_NUMBER.append(labels)
    return _report_op(anchor, _LABELS[labels], list(found))  # type: ignore[no-any-return]


@dataclass(frozen=True)
class _Watcher:
    """Stands for `run_pass`."""

    title: str
    probe: Probe | None

    def __call__(self, function: Runner, static: Any, x: Tensor, state: Any, *rest: Any) -> Arrays:
        with self._range(function.__name__ == "_forward", x):
            if self.probe is None:
                return run_pass(function, static, x, state, *rest)
            watched = probed(static[0], self.probe), *static[1:]
            host, state = _two_states.as_one(LAYER_HOST, state)
            return function(watched, host, x, state, *rest)[:-1]

    def _range(self, forward: bool, x: Tensor) -> Any:
        if not (profiler._is_profiler_enabled and is_eager(x)):
            return contextlib.nullcontext()
        return profiler.record_function(f"{self.title} {'forward' if forward else 'backward'}")


def runner(note: Note, device: torch.device) -> Runner:
    mode, title, *names = note
    if not mode or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        return _Watcher(title, None)
    candidates = session.plans(_CANDIDATES[mode], names, device_capabilities(device))
    return _Watcher(title, Probe(tuple(names), candidates, _send))


def tries(run: Runner) -> bool:
    """Whether backward will run the layer again, and so needs all its operands."""
    return isinstance(run, _Watcher) and bool(run.probe and run.probe.candidates)
