"""A graphed callable: it checks that a call is the one that was captured, and replays it."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import keystr, tree_flatten, tree_flatten_with_path, tree_unflatten

from narrowcast.torch import _checkpoints, _context
from narrowcast.torch._capture import Pass
from narrowcast.torch._layer_host import refuse_second_derivative
from narrowcast.torch.module._microbatches import Microbatched
from narrowcast_core.host import Arrays

FIRST = "is_first_microbatch"


def _summary(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return x
    return f"{x.dtype} {tuple(x.shape)} on {x.device}, requires_grad={x.requires_grad}"


def _autocast_dtype() -> torch.dtype | None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def _label(key: str | None) -> str:
    return _context.SETTINGS[key].label if key else "no recipe"


class Pool:
    """Callables that share memory. Each one's replay overwrites what the later ones saved."""

    def __init__(self, count: int, retains: bool, clones: bool) -> None:
        self.holders: list[Any] = [None] * count
        """For each callable, the autograd node whose saved tensors are still in the pool."""
        self.retains, self.clones = retains, clones

    def overwrite(self, index: int) -> None:
        self.holders[index:] = [None] * (len(self.holders) - index)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphed: "Graphed", run: Pass, tape: Any, *tensors: Tensor) -> Arrays:
        ctx.graphed, ctx.run, ctx.narrowcast_tape, ctx.token = graphed, run, tape, object()
        ctx.leaves = [x.is_leaf for x in tensors[: len(graphed.inputs)]]
        if graphed.inputs:
            torch._foreach_copy_([x.data for x in graphed.inputs], tensors[: len(graphed.inputs)])
        graphed.pool.overwrite(graphed.index)
        graphed.pool.holders[graphed.index] = ctx.token
        run.replay_forward(tape.outer)
        outputs = tuple(x.detach() for x in run.outputs)
        pairs = zip(outputs, run.differentiable, strict=True)
        ctx.mark_non_differentiable(*(x for x, wanted in pairs if not wanted))
        return outputs

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> Arrays:
        refuse_second_derivative()
        graphed, run, pool = ctx.graphed, ctx.run, ctx.graphed.pool
        if pool.holders[graphed.index] is not ctx.token:
            raise RuntimeError(
                "what this graphed call saved has been overwritten. Call graphed callables in the "
                "order they were given, each once before its backward pass; a second backward pass "
                "needs retain_graph_in_backward=True"
            )
        if not pool.retains:
            pool.overwrite(graphed.index)
        pairs = zip(given, run.differentiable, strict=True)
        run.replay_backward(ctx.narrowcast_tape, [g for g, wanted in pairs if wanted])
        for weight in graphed.flagged:
            weight.grad_added_to_main_grad = True
        # A leaf would keep the graph's own memory as its `.grad`.
        kept, found = ctx.leaves + [pool.clones] * len(graphed.weights), iter(run.gradients)
        gradients = (next(found) if x.requires_grad else None for x in graphed.surface)
        handed = zip(gradients, kept, strict=True)
        own = (g if g is None else g.clone() if copied else g.detach() for g, copied in handed)
        return None, None, None, *own


class Graphed:
    """Stands for `eager`, and calls it where the graphs do not apply."""

    def __init__(
        self, target: Any, args: Any, kwargs: Any, key: str | None, pool: Pool, index: int
    ) -> None:
        self.module = target if isinstance(target, Module) else None
        self.eager: Callable[..., Any] = target.forward if isinstance(target, Module) else target
        self.key, self.pool, self.index = key, pool, index
        paths, self._structure = tree_flatten_with_path((args, dict(sorted(kwargs.items()))))
        self._names = [f"{('args', 'kwargs')[p[0].idx]}{keystr(p[1:])}" for p, _ in paths]  # type: ignore[attr-defined]
        self._leaves = [
            x.detach().clone().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x
            for _, x in paths
        ]
        self.inputs = [x for x in self._leaves if isinstance(x, Tensor)]
        self.layers = [] if self.module is None else list(self.module.modules())
        trained = () if self.module is None else self.module.parameters()
        self._parameters = list(trained)
        self.weights: list[Any] = [weight for weight in self._parameters if weight.requires_grad]
        self.surface: list[Tensor] = [*self.inputs, *self.weights]
        self.flagged: list[Any] = []
        self.passes: dict[bool | None, Pass] = {}
        """By `is_first_microbatch`, which is None without weight caching."""
        self.codes: list[tuple[Microbatched, Any]] = []
        """What the first microbatch's graph leaves in each layer for the others."""
        self._mode, self._dtype, self._places = self._current_mode(), _autocast_dtype(), self._lie()

    def samples(self) -> tuple[Any, dict[str, Any]]:
        return tree_unflatten(self._leaves, self._structure)  # type: ignore[no-any-return]

    def _current_mode(self) -> tuple[bool, ...]:
        return torch.is_grad_enabled(), *(layer.training for layer in self.layers)

    def _lie(self) -> list[Any]:
        return [
            (type(w) is torch.nn.Parameter and w.data_ptr(), w.requires_grad)
            for w in self._parameters
        ]

    def _check(self, scope: _context.Scope, leaves: list[Any], structure: Any) -> None:
        if structure != self._structure:
            raise ValueError(f"this callable was graphed with {', '.join(self._names)}; pass those")
        for name, got, want in zip(self._names, leaves, self._leaves, strict=True):
            if isinstance(got, Tensor) and isinstance(want, Tensor):
                alike = (got.shape, got.dtype, got.device) == (want.shape, want.dtype, want.device)
                alike = alike and (want.requires_grad or not got.requires_grad)
            else:
                alike = type(got) is type(want) and bool(got is want or got == want)
            if not alike:
                raise ValueError(
                    f"this callable was graphed with {name} as {_summary(want)}; "
                    f"got {_summary(got)}"
                )
        if (scope.key, _autocast_dtype()) != (self.key, self._dtype):
            raise ValueError(
                f"this callable was graphed under {_label(self.key)}, with torch.autocast at "
                f"{self._dtype}, and must be called under the same; got {_label(scope.key)} and "
                f"{_autocast_dtype()}, or other options of the recipe"
            )
        if self._lie() != self._places:
            raise RuntimeError("a parameter was moved or frozen after its module was graphed")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        run, first, given = self.passes.get(None), None, kwargs
        if run is None:
            if (first := kwargs.get(FIRST)) not in (False, True):
                if self._current_mode() != self._mode:
                    return self.eager(*args, **kwargs)
                raise ValueError(f"with cache_quantized_params=True, pass {FIRST}=True or False")
            run, given = self.passes[first], {k: v for k, v in kwargs.items() if k != FIRST}
        stale = first is False and any(layer._cached is not codes for layer, codes in self.codes)
        recomputed = _context.is_replaying() or _checkpoints.hooked()
        if stale or recomputed or self._current_mode() != self._mode:
            return self.call(self.eager, args, given, first)
        tape, (leaves, structure) = (
            _context.remember(),
            tree_flatten((args, dict(sorted(given.items())))),
        )
        self._check(tape.outer, leaves, structure)
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        outputs = iter(_Replay.apply(self, run, tape, *tensors, *self.weights))  # type: ignore[no-untyped-call]
        for layer, codes in self.codes if first else ():
            layer._cached = codes
        return tree_unflatten(
            [next(outputs) if x is ... else x for x in run.results], run.structure
        )

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any, first: bool | None) -> Any:
        """If `function` has no `is_first_microbatch`, the layers inside it are told."""
        if first is None:
            return function(*args, **kwargs)
        if self.module is None or _takes_first(function):
            return function(*args, **kwargs, **{FIRST: first})

        def tell(_: Module, args: Any, kwargs: Any) -> Any:
            return args, {FIRST: first} | kwargs

        hooks = [
            each.register_forward_pre_hook(tell, with_kwargs=True) for each in _takers(self.module)
        ]
        try:
            return function(*args, **kwargs)
        finally:
            for hook in hooks:
                hook.remove()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy of the module has other parameters, and so no graphs."""
        return copy.deepcopy(self.eager, memo)

    def __reduce__(self) -> Any:
        return self.eager.__reduce__()


def _takes_first(function: Callable[..., Any]) -> bool:
    return FIRST in inspect.signature(function).parameters


def _takers(module: Module) -> list[Module]:
    """The outermost inside it."""
    return [
        found
        for child in module.children()
        for found in ([child] if _takes_first(child.forward) else _takers(child))
    ]
