"""One call of a function as CUDA graphs: forward, and backward.

The graphs hold the kernels, which record delayed amaxes. The updates of the scales stay outside, so
each replay tells the running `autocast`, or backward pass, what the captured layers told theirs.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from narrowcast.torch import _context
from narrowcast.torch._delayed import Backward, Pending, Region
from narrowcast_core.plan import Recipe


class Capturer:
    """A stream and a memory pool. Tests put a recorder of CPU operations in its place."""

    @staticmethod
    def available() -> bool:
        return torch.cuda.is_available()

    def __init__(self, pool: Any) -> None:
        self._pool, self._stream = pool or torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    @contextlib.contextmanager
    def warming_up(self) -> Iterator[None]:
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.synchronize()

    @contextlib.contextmanager
    def capturing(self) -> Iterator[Any]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, self._stream):
            yield graph


class _Listener(Pending):
    """Notes what it is told, and moves no scale."""

    told: list[tuple[Tensor, range, float]]

    def add(self, state: Tensor, slots: range, top: float) -> None:
        self.told.append((state, slots, top))
        super().add(state, slots, top)

    def retell(self, pending: Pending, scope: _context.Scope) -> None:
        plan = scope.recipe.plan() if scope.recipe else None
        for state, slots, top in self.told:
            address = state.data_ptr()
            rule = plan.history if plan and plan.delayed else self.rules[address]
            pending.rules.setdefault(address, rule)
            pending.add(state, slots, top)


class _Forward(_Listener, Region):
    def __init__(self) -> None:
        super().__init__()
        self.told, self.in_graph = [], True


class _Backward(_Listener, Backward):
    def __init__(self) -> None:
        super().__init__(threading.get_ident())
        self.told = []


class Pass:
    """Run `forward`, then `backward`, each in a context that may be a capture."""

    def __init__(self, key: str | None, recipe: Recipe | None, wanted: list[Tensor]) -> None:
        self._region, self._pending, self._wanted = _Forward(), _Backward(), wanted
        self._scope = _context.Scope(key, recipe, self._region, source=_context.EXPLICIT)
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
            try:
                with context as graph, self._pending.held():
                    found = torch.autograd.grad(
                        outputs, self._wanted, self._given, retain, allow_unused=True
                    )
            finally:
                self._pending.abandon()
            self._graphs.append(graph)
            self.gradients = list(found)
        self._retained = outputs if retain else None
        self.outputs = [x.detach() for x in self.outputs]
        self.results = [... if isinstance(x, Tensor) else x for x in self.results]

    def replay_forward(self, scope: _context.Scope) -> None:
        self._graphs[0].replay()
        if self._region.told:
            # With no autocast around it, the function has one inside.
            region = scope.region if scope.region and scope.source else Region()
            self._region.retell(region, scope)
            region.needs_grad |= self._region.needs_grad
            if region is not scope.region and region.needs_grad:
                region.update()

    def replay_backward(self, tape: _context.Tape, gradients: list[Tensor]) -> None:
        torch._foreach_copy_(self._given, gradients)
        self._graphs[1].replay()
        if self._pending.told:
            pending, region = Backward.of(tape.thread), tape.outer.region
            pending.reduction = (region and region.reduction) or pending.reduction
            self._pending.retell(pending, tape.outer)
