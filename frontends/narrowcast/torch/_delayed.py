"""When delayed scales move: as a forward region closes, and as the outermost backward ends."""

import contextlib
import itertools
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from functools import lru_cache
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from narrowcast.torch._amaxes import Reduction
from narrowcast.torch._host import HOST
from narrowcast_core.host import Arrays
from narrowcast_core.numerics.delayed import AMAX, DEFAULT_LENGTH, MULTIPLIER, TENSORS, History
from narrowcast_core.ops.update_scales import UpdateScales

_serials = itertools.count()
_update = lru_cache(maxsize=64)(UpdateScales)


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def fresh_state(device: torch.device, products: int = 1) -> Tensor:
    with torch.inference_mode(False):
        shape = TENSORS * products, AMAX + DEFAULT_LENGTH
        state = torch.zeros(shape, dtype=torch.float32, device=device)
        state[:, MULTIPLIER] = 1
    return state


class Pending:
    """The layers' states that have recorded an amax, and await one update."""

    reduction: Reduction | None = None
    """Where the states whose rule says so have their amaxes maxed over the ranks."""

    def __init__(self) -> None:
        self.rules: dict[int, History] = {}
        """By a state's address. A state needs its rule only by the time of the update."""
        self._states: dict[int, tuple[Tensor, list[float]]] = {}
        self._before: dict[int, tuple[Tensor, int]] = {}

    def add(self, state: Tensor, slots: range, top: float) -> None:
        if (address := state.data_ptr()) not in self._states:
            self._states[address] = state, [0.0] * state.shape[0]
        self._states[address][1][slots.start : slots.stop : slots.step] = [top] * len(slots)

    def states(self) -> dict[int, Tensor]:
        return {address: state for address, (state, _) in self._states.items()}

    def update(self) -> None:
        """Moves the scales, or leaves that to the reduction."""
        self.move(but_shared=self.reduction is not None)
        if self.reduction:
            self.reduction.defer(self)

    def _take(self, state: Tensor) -> tuple[Any, ...]:
        """What it must share with the other states of a launch."""
        address = state.data_ptr()
        return self.rules[address], tuple(self._states.pop(address)[1]), state.device, state.shape

    def _launch(self, kind: tuple[Any, ...], states: list[Tensor], *given: Tensor) -> None:
        heads = HOST.run(_update(*kind[:2], bool(given)), *states, *given)[-1]
        for i, state in enumerate(states):
            self._before.setdefault(state.data_ptr(), (heads, i))

    def move(self, but_shared: bool = False) -> None:
        """One launch for all the layers that are alike, which is usually all of them."""
        groups = defaultdict(list)
        for address, (state, _) in list(self._states.items()):
            if not (but_shared and self.rules[address].reduce):
                groups[self._take(state)].append(state)
        for kind, states in groups.items():
            self._launch(kind, states)

    def complete(self, state: Tensor, rule: History, maxima: Sequence[float]) -> None:
        """Has every row of `state` updated, as given wherever this rank's own passes do not say."""
        address = state.data_ptr()
        known = self._states[address][1] if address in self._states else maxima
        self._states[address] = state, [own or top for own, top in zip(known, maxima, strict=True)]
        self.rules.setdefault(address, rule)

    def move_to(self, states: Sequence[Tensor | None], amaxes: Tensor, rows: list[int]) -> None:
        """As `move`, by these amaxes, of which each state has so many rows."""
        kinds, start = [None if x is None else self._take(x) for x in states], 0
        for kind, run in itertools.groupby(range(len(states)), kinds.__getitem__):
            alike: list[Any] = [(states[i], rows[i]) for i in run]
            end = start + sum(count for _, count in alike)
            if kind:
                given = amaxes[start:end].view(len(alike), -1).to(kind[2])
                self._launch(kind, [state for state, _ in alike], given)
            start = end

    def absorb(self, other: "Pending") -> None:
        for address, (state, maxima) in other._states.items():
            self.complete(state, other.rules[address], maxima)
        other._states.clear()

    def abandon(self) -> None:
        for state, maxima in self._states.values():
            for slot, top in enumerate(maxima):
                if top:
                    state.data[slot, AMAX] = 0
        self._states.clear()

    def as_it_was(self, state: Tensor) -> Tensor:
        """A state with the scales from before the update. Recording into it changes nothing."""
        if (found := self._before.get(state.data_ptr())) is None:
            return state
        return found[0][found[1]]

    def learn(self, later: "Pending") -> None:
        """Lets `rules` and `as_it_was` answer for the states that only `later` has updated."""
        self.rules = later.rules | self.rules
        self._before = later._before | self._before
        self.reduction = self.reduction or later.reduction


class Region(Pending):
    """One outermost enabled `autocast`, or call of a converted module.

    A compiler keeps no order but that of the data, so a graph cannot open a region before its
    layers run. They record in one that each thread keeps for calls outside any scope, and the graph
    closes it after them, with an op that takes their results and names their rules.
    """

    needs_grad = False
    calibrating = False
    _uneven: torch.nn.Module | None = None
    """The DDP model that ran, if it lets its ranks' backward passes differ."""

    def __init__(self) -> None:
        super().__init__()
        self.in_graph = _is_capturing()
        self.weights: dict[int, Arrays] = {}
        """The cached codes that each layer used, by the layer's identity, for its replay."""

    def add(self, state: Tensor, slots: range, top: float) -> None:
        if (model := DistributedDataParallel._active_ddp_module) and model.find_unused_parameters:
            self._uneven = model
        super().add(state, slots, top)

    def update(self) -> None:
        idle, model, self._uneven = not self._states, self._uneven, None
        if idle and self.reduction is None:
            return
        super().update()
        if (idle or model) and (reduction := self.reduction):
            thread = threading.get_ident()
            reduction.await_backward(
                lambda _: setattr(Backward.of(thread), "reduction", reduction), model
            )

    def expect_gradient(self) -> None:
        """A layer with delayed scales is training."""
        self.needs_grad = True
        if not self.in_graph and _is_capturing():
            raise RuntimeError(
                "delayed scales move as autocast ends, so this graph would never move them; enter "
                "autocast inside torch.cuda.graph, or use make_graphed_callables"
            )

    def split(self, rules: Mapping[int, History]) -> "Region":
        """Keeps the states at these addresses. The others go on in the region that is returned."""
        self.rules.update(rules)
        rest = Region()
        rest._states = {at: self._states.pop(at) for at in self._states.keys() - rules.keys()}
        return rest


class Backward(Pending):
    """One outermost backward pass, including those that reentrant checkpoints run inside it."""

    # The engine's callback holds the only reference, so a pass that fails leaves nothing open.
    _open: ClassVar[MutableMapping[int, "Backward"]] = weakref.WeakValueDictionary()
    _lock = threading.Lock()

    def __init__(self, thread: int) -> None:
        super().__init__()
        self._thread, self.serial = thread, next(_serials)
        self._written: set[int] = set()

    @classmethod
    def of(cls, thread: int) -> "Backward":
        """`thread` ran the forward pass. The engine's own threads are shared by all callers."""
        with cls._lock:
            if (running := cls._open.get(thread)) is None:
                running = cls._open[thread] = cls(thread)
                torch.autograd.Variable._execution_engine.queue_callback(running._close)
            return running

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """It stands for its thread's backward passes inside, whose ends then move no scale."""
        self._open[self._thread] = self
        try:
            yield
        finally:
            del self._open[self._thread]

    def _close(self) -> None:
        self._open.pop(self._thread, None)
        self.update()
        if self.reduction:
            self.reduction.settle()

    def clears(self, buffer: Tensor, stale: bool) -> bool:
        """Whether a write to `buffer` is to zero it. Only the first may."""
        first = buffer.data_ptr() not in self._written
        self._written.add(buffer.data_ptr())
        return first and stale
