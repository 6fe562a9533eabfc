"""One call of a function as CUDA graphs: forward, and backward.

The graphs hold the kernels, which record delayed amaxes. The updates of the scales stay outside, so
each replay tells the running `autocast`, or backward pass, what the captured layers told theirs.
"""

import contextlib
import gc
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from narrowcast.torch import _checkpoints, _context
from narrowcast.torch._amaxes import Reduction
from narrowcast.torch._delayed import Backward, Pending, Region
from narrowcast.torch._layer_host import claim
from narrowcast_core.numerics.delayed import History
from narrowcast_core.ops.update_scales import HEAD

_serials = itertools.count()


class Capturer:
    """A stream and a memory pool. Tests put a recorder of CPU operations in its place."""

    @staticmethod
    def available() -> bool:
        return torch.cuda.is_available()

    def __init__(self, pool: Any, device: torch.device) -> None:
        self._pool, self._device = pool or torch.cuda.graph_pool_handle(), device
        self._stream = torch.cuda.Stream(device)

    @contextlib.contextmanager
    def warming_up(self) -> Iterator[None]:
        torch.cuda.synchronize(self._device)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.synchronize(self._device)

    @contextlib.contextmanager
    def capturing(self) -> Iterator[Any]:
        graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # Destroying an old graph would end the capture.
        try:
            with torch.cuda.device(self._device), torch.cuda.graph(graph, self._pool, self._stream):
                yield graph
        finally:
            if collects:
                gc.enable()


def _rule(scope: _context.Scope) -> History | None:
    plan = scope.recipe.plan() if scope.recipe else None
    return plan.history if plan and plan.delayed else None


class _Listener(Pending):
    """Notes what it is told, and moves no scale."""

    told: list[tuple[Tensor, range, float]]

    def add(self, state: Tensor, slots: range, top: float) -> None:
        self.told.append((state, slots, top))
        super().add(state, slots, top)

    def retell(self, pending: Pending, captured: History | None, running: History | None) -> None:
        """The running scope's rule replaces the captured one's, but not that of a scope inside."""
        for state, slots, top in self.told:
            rule = self.rules[address := state.data_ptr()]
            pending.rules.setdefault(address, running if running and rule == captured else rule)
            pending.add(state, slots, top)


class _Forward(_Listener, Region):
    two_graphs = True

    def __init__(self) -> None:
        super().__init__()
        self.told, self.in_graph = [], True

    def add(self, state: Tensor, slots: range, top: float) -> None:
        # The scales will have moved by the time that the backward graph recomputes this.
        if state.data_ptr() not in self._before and _checkpoints.hooked():
            self._before[state.data_ptr()] = state.data[None, :, :HEAD].clone(), 0
        super().add(state, slots, top)


class _Backward(_Listener, Backward):
    def __init__(self) -> None:
        super().__init__(threading.get_ident())
        self.told = []
        self.claimed: list[tuple[Tensor, bool]] = []

    def clears(self, buffer: Tensor, stale: bool) -> bool:
        """Not in the graph: the weight may be tied to one whose gradient is there already."""
        self.claimed.append((buffer, stale))
        return False


class Pass:
    """Run `forward`, then `backward`, each in a context that may be a capture."""

    def __init__(self, scope: _context.Scope, wanted: list[Tensor]) -> None:
        self._region, self._pending, self._wanted = _Forward(), _Backward(), wanted
        self._region.reduction = _context.reduction_for(scope)
        self._scope, self._rule = scope._replace(region=self._region), _rule(scope)
        self._trains, self.serial = torch.is_grad_enabled(), next(_serials)
        self._graphs: list[Any] = []
        self.gradients: list[Tensor | None] = [None] * len(wanted)

    def forward(self, function: Callable[[], Any], context: Any) -> None:
        try:
            with context as graph, _context.within(self._scope):
                self.results, self.structure = tree_flatten(function())
        finally:
            self._region.abandon()
        self._graphs.append(graph)
        self.outputs = [x for x in self.results if isinstance(x, Tensor)]
        self.differentiable = [x.requires_grad for x in self.outputs]

    def backward(self, context: Any, retain: bool) -> None:
        outputs = [x for x in self.outputs if x.requires_grad]
        self._given = [torch.zeros_like(x) for x in outputs]
        if outputs and self._wanted:
            plain = torch.autocast(outputs[0].device.type, enabled=False)  # As in a training step.
            try:
                with context as graph, self._pending.held(), plain:
                    found = torch.autograd.grad(
                        outputs, self._wanted, self._given, retain, allow_unused=True
                    )
            finally:
                self._pending.abandon()
            self._graphs.append(graph)
            self.gradients = list(found)
        self.retained = outputs if retain else None
        """Keeps the saved tensors' memory from the graphs that are captured later."""
        self.outputs = [x.data for x in self.outputs]  # A returned bias keeps its own version.
        self.results = [... if isinstance(x, Tensor) else x for x in self.results]

    def _reduction(self, scope: _context.Scope) -> Reduction | None:
        """The running scope's. If that has no delayed scales, the function has its own inside."""
        running = scope.region.reduction if scope.region else None
        return running if running or _rule(scope) else self._region.reduction

    def replay_forward(self, scope: _context.Scope) -> None:
        if not self._region.told:
            self._graphs[0].replay()
            return
        region = scope.region if scope.region and scope.source else Region()
        if region.reduction is None and (reduction := self._reduction(scope)):
            region.reduction = reduction
            if self._trains:
                reduction.begin()
        self._graphs[0].replay()
        self._region.retell(region, self._rule, _rule(scope))
        region.needs_grad |= self._region.needs_grad
        if region is not scope.region and self._trains:
            region.update()

    def replay_backward(self, tape: _context.Tape, gradients: list[Tensor]) -> None:
        torch._foreach_copy_(self._given, gradients)
        if self._pending.claimed:
            claim(self._pending.claimed)
        self._graphs[1].replay()
        if self._pending.told:
            pending = Backward.of(tape.thread)
            pending.reduction = self._reduction(tape.outer) or pending.reduction
            self._pending.retell(pending, self._rule, _rule(tape.outer))
