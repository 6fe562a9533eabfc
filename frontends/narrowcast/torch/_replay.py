"""A graphed callable: it checks that a call is the one that was captured, and replays it."""

import copy
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import keystr, tree_flatten, tree_flatten_with_path, tree_unflatten

from narrowcast.torch import _checkpoints, _context
from narrowcast.torch._capture import Pass
from narrowcast.torch._convert.binding import binding_of, call_bound
from narrowcast.torch._host import default_device
from narrowcast.torch._kept import plain_parts
from narrowcast.torch._layer_host import refuse_second_derivative
from narrowcast.torch.module._microbatches import Microbatched
from narrowcast_core.host import Arrays

FIRST = "is_first_microbatch"


def _layout(x: Tensor) -> Any:
    return getattr(x, "_layout", None)


def _summary(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return x
    kind = f"{type(x).__name__} of " if _layout(x) else ""
    return f"{kind}{x.dtype} {tuple(x.shape)} on {x.device}, requires_grad={x.requires_grad}"


def _autocast_dtype() -> torch.dtype | None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def _label(key: str | None) -> str:
    return _context.SETTINGS[key].label if key else "no recipe"


def _is_input(x: Any) -> bool:
    """The host reads a tensor on the CPU, so a graph is fixed to its values."""
    return isinstance(x, Tensor) and x.device.type == default_device().type


def _place(x: Tensor | None) -> Any:
    if x is None:
        return None
    plain = type(x) is torch.nn.Parameter or type(x) is Tensor
    return x.data_ptr() if plain else [part.data_ptr() for part in plain_parts(x)]


def _contents(layer: Module) -> list[Any]:
    """What its graphs were captured for."""
    own, weights = vars(layer), [w for w in layer._parameters.values() if w is not None]
    held = *layer._buffers.values(), own.get("_scaling"), own.get("_load")
    found = [*layer._modules.values(), *map(_place, held)]
    found += [(id(w), _place(w), w.requires_grad) for w in weights]
    for w in weights if own.get("fuse_wgrad_accumulation") else ():
        found += _place(getattr(w, "main_grad", None)), getattr(w, "overwrite_main_grad", False)
    return found


class Pool:
    """Graphs that share memory. What one keeps may be scratch space to any that came before it."""

    def __init__(self) -> None:
        self.holders: dict[int, Any] = {}
        """By rising index, the calls whose saved tensors are still there."""
        self._round: Any = None
        self._codes: list[tuple[int, Any]] = []

    def overwrite(self, index: int) -> None:
        while self.holders and next(reversed(self.holders)) >= index:
            self.holders.popitem()

    def begin(self, graphed: "Graphed", first: bool | None) -> Any:
        """A forward graph is about to be replayed. Returns its holder."""
        # Each round of captures, forward and backward, reused all that the others had saved.
        self.overwrite(graphed.index if self._round == (graphed.family, first) else 0)
        self._round, serial = (graphed.family, first), graphed.passes[first].serial
        while self._codes and self._codes[-1][0] >= serial:
            for layer, codes in self._codes.pop()[1]:
                if layer._cached is codes:
                    layer._cached = None
        if first:
            self._codes.append((serial, graphed.codes))
            for layer, codes in graphed.codes:
                layer._cached = codes
        return self.holders.setdefault(graphed.index, object())


class Family(NamedTuple):
    """What the callables that were graphed together share."""

    identity: object
    pool: Pool
    retains: bool
    clones: bool
    caches: bool


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphed: "Graphed", first: Any, tape: Any, *tensors: Tensor) -> Arrays:
        ctx.graphed, ctx.first, ctx.narrowcast_tape = graphed, first, tape
        if graphed.inputs:
            torch._foreach_copy_([x.data for x in graphed.inputs], tensors[: len(graphed.inputs)])
        ctx.holder, run = graphed.family.pool.begin(graphed, first), graphed.passes[first]
        run.replay_forward(tape.outer)
        # Whoever saved the last call's results must not take these for them.
        torch.autograd.graph.increment_version([p for x in run.outputs for p in plain_parts(x)])
        outputs = tuple(x.detach() for x in run.outputs)
        pairs = zip(outputs, run.differentiable, strict=True)
        ctx.mark_non_differentiable(*(x for x, wanted in pairs if not wanted))
        return outputs

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> Arrays:
        refuse_second_derivative()
        graphed, (_, pool, retains, clones, _) = ctx.graphed, ctx.graphed.family
        if not graphed.passes or pool.holders.get(graphed.index) is not ctx.holder:
            raise RuntimeError(
                "what this graphed call saved has been overwritten. Call graphed callables in the "
                "order they were given, each once before its backward pass, and with the same "
                f"{FIRST}; a second backward pass needs retain_graph_in_backward=True"
            )
        if not retains:
            pool.overwrite(graphed.index)
        run = graphed.passes[ctx.first]
        pairs = zip(given, run.differentiable, strict=True)
        run.replay_backward(ctx.narrowcast_tape, [g for g, wanted in pairs if wanted])
        for weight in graphed.flagged:
            weight.grad_added_to_main_grad = True
        # A leaf would keep the graph's memory as its `.grad`, even from behind a view or a sum.
        kept = [True] * len(graphed.inputs) + [clones] * len(graphed.weights)
        found = iter(run.gradients)
        gradients = (next(found) if x.requires_grad else None for x in graphed.surface)
        handed = zip(gradients, kept, strict=True)
        own = (g if g is None else g.clone() if copied else g.detach() for g, copied in handed)
        return None, None, None, *own


class Graphed:
    """Stands for `eager`, and calls it where the graphs do not apply."""

    def __init__(
        self, target: Any, args: Any, kwargs: Any, scope: _context.Scope, family: Family, index: int
    ) -> None:
        self.module = target if isinstance(target, Module) else None
        self.eager: Callable[..., Any] = target.forward if isinstance(target, Module) else target
        self.scope, self.family, self.index = scope, family, index
        paths, self._structure = tree_flatten_with_path((args, dict(sorted(kwargs.items()))))
        self._names = [f"{('args', 'kwargs')[p[0].idx]}{keystr(p[1:])}" for p, _ in paths]  # type: ignore[attr-defined]
        self.leaves = [
            x.detach().clone().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x
            for _, x in paths
        ]
        self._varies = [_is_input(x) for x in self.leaves]
        self.inputs = [x for x in self.leaves if _is_input(x)]
        self.layers = [] if self.module is None else list(self.module.modules())
        self.parameters = [] if self.module is None else list(self.module.parameters())
        self.weights: list[Any] = [weight for weight in self.parameters if weight.requires_grad]
        self.surface: list[Tensor] = [*self.inputs, *self.weights]
        self.flagged: list[Any] = []
        self.passes: dict[bool | None, Pass] = {}
        """By `is_first_microbatch`, which is None without weight caching."""
        self.codes: list[tuple[Microbatched, Any]] = []
        """What the first microbatch's graph leaves in each layer for the others."""
        self._mode, self._dtype = self._current_mode(), _autocast_dtype()
        self._bindings = [found for layer in self.layers if (found := binding_of(layer))]
        self._contents: list[Any] = []

    def samples(self) -> tuple[Any, dict[str, Any]]:
        return tree_unflatten(self.leaves, self._structure)  # type: ignore[no-any-return]

    @property
    def __signature__(self) -> inspect.Signature:
        """Trainers read a module's arguments from its `forward`."""
        return inspect.signature(self.eager)

    def note_contents(self) -> None:
        self._contents = [_contents(layer) for layer in self.layers]

    def reset(self) -> None:
        """Frees the graphs. Later calls run eagerly."""
        for layer, codes in self.codes:
            if layer._cached is codes:
                layer._cached = None
        for held in self.passes, self.codes, self.leaves, self.inputs, self.surface:
            held.clear()

    def _current_mode(self) -> tuple[bool, ...]:
        return torch.is_grad_enabled(), *(layer.training for layer in self.layers)

    def _check_arguments(self, leaves: list[Any], structure: Any) -> None:
        if structure != self._structure:
            raise ValueError(f"this callable was graphed with {', '.join(self._names)}; pass those")
        for name, got, want, varies in zip(
            self._names, leaves, self.leaves, self._varies, strict=True
        ):
            if isinstance(got, Tensor) and isinstance(want, Tensor):
                alike = (got.shape, got.dtype, got.device) == (want.shape, want.dtype, want.device)
                alike = alike and (want.requires_grad or not got.requires_grad)
                alike = alike and _layout(got) == _layout(want)
                if alike and not varies and not torch.equal(got, want):
                    raise ValueError(
                        f"{name} is on the CPU, so the graph is fixed to the sample's values; to "
                        "change them, give both on the GPU"
                    )
            else:
                alike = type(got) is type(want) and bool(got is want or got == want)
            if not alike:
                raise ValueError(
                    f"this callable was graphed with {name} as {_summary(want)}; "
                    f"got {_summary(got)}"
                )

    def _check_setting(self, scope: _context.Scope) -> None:
        key = self.scope.key
        if (scope.key, _autocast_dtype()) != (key, self._dtype):
            raise ValueError(
                f"this callable was graphed under {_label(key)}, with torch.autocast at "
                f"{self._dtype}, and must be called under the same; got {_label(scope.key)} and "
                f"{_autocast_dtype()}, or other options of the recipe"
            )
        alike = (scope.source == _context.EXPLICIT) == (self.scope.source == _context.EXPLICIT)
        if not alike and any(binding.key != key for binding in self._bindings):
            raise ValueError(
                "autocast overrides the recipes of this callable's converted layers, so call it "
                "inside one only if make_graphed_callables was given enabled=, and then always"
            )
        if [_contents(layer) for layer in self.layers] != self._contents:
            raise RuntimeError(
                "a parameter was moved, replaced or frozen after its module was graphed; or a "
                "layer, a buffer, a main_grad or the delayed state was. Call reset(), and graph it "
                "again"
            )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.module is not None and binding_of(self.module):  # A layer has no hook to do this.
            return call_bound(self.module, lambda _: self._choose(args, kwargs), None)  # type: ignore[arg-type]
        return self._choose(args, kwargs)

    def _choose(self, args: Any, kwargs: dict[str, Any]) -> Any:
        first = None
        applies = bool(self.passes) and self._current_mode() == self._mode
        if self.family.caches:
            first, kwargs = kwargs.get(FIRST), {k: v for k, v in kwargs.items() if k != FIRST}
            if applies and first not in (False, True):
                raise ValueError(f"with cache_quantized_params=True, pass {FIRST}=True or False")
            first = None if first is None else bool(first)
        stale = first is False and any(layer._cached is not codes for layer, codes in self.codes)
        recomputed = _context.is_replaying() or _checkpoints.hooked()
        if not applies or stale or recomputed or _context.calibration != self.scope.calibration:
            return self.call(self.eager, args, kwargs, first)
        tape = _context.remember()
        leaves, structure = tree_flatten((args, dict(sorted(kwargs.items()))))
        self._check_arguments(leaves, structure)
        self._check_setting(tape.outer)
        tensors = [x for x, varies in zip(leaves, self._varies, strict=True) if varies]
        outputs = iter(_Replay.apply(self, first, tape, *tensors, *self.weights))  # type: ignore[no-untyped-call]
        run = self.passes[first]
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
        return _same, (self.eager,)


def _same(function: Any) -> Any:
    return function


def _takes_first(function: Callable[..., Any]) -> bool:
    return FIRST in inspect.signature(function).parameters


def _takers(module: Module) -> list[Module]:
    """The outermost inside it."""
    return [
        found
        for child in module.children()
        for found in ([child] if _takes_first(child.forward) else _takers(child))
    ]
