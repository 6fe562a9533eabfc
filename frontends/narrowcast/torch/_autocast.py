"""The context that turns quantization on."""

import functools
import gc
from collections.abc import Callable
from types import TracebackType
from typing import Any, ParamSpec, TypeVar

import torch
from torch._guards import TracingContext

from narrowcast.torch import _context
from narrowcast.torch._collectives import as_group
from narrowcast.torch._host import default_device, describe
from narrowcast.torch._tracing import is_tracing, never_compile_alone
from narrowcast_backends import dispatch
from narrowcast_backends.dispatch import Dispatcher
from narrowcast_core.checks import check_flag
from narrowcast_core.plan import Recipe, Setting, check_recipe
from narrowcast_core.recipes import RECIPES

_P = ParamSpec("_P")
_R = TypeVar("_R")

_traced: list[str | None] = []
"""The keys of the contexts that Dynamo has entered while tracing. It is empty at run time."""


def traced_bindings() -> list[tuple[str | None, str]]:
    """The key and the binding's name for each converted module that Dynamo is now inside.

    Only functions that Dynamo calls without tracing touch it, so it is no side effect, and may
    change inside a checkpoint. It ends with the trace.
    """
    return vars(TracingContext.get()).setdefault("narrowcast_bindings", [])  # type: ignore[no-any-return]


@torch.compiler.assume_constant_result
def _traced_binding() -> tuple[str | None, str]:
    return next(reversed(traced_bindings()), (None, ""))


def active_key() -> str | None:
    if _traced and is_tracing():
        return _traced[-1]
    if torch.compiler.is_dynamo_compiling():
        key, name = _traced_binding()
        if name:
            return key  # type: ignore[no-any-return]
    return _context.key  # type: ignore[no-any-return]


def is_idle() -> bool:
    """Whether layers neither quantize nor calibrate."""
    return active_key() is None and _context.calibration is None


def active_source() -> str:
    """Who chose the active key: see `Scope.source`."""
    if _traced and is_tracing():
        return _context.EXPLICIT
    if torch.compiler.is_dynamo_compiling() and (name := _traced_binding()[1]):
        return name  # type: ignore[no-any-return]
    return _context.source  # type: ignore[no-any-return]


@torch.compiler.assume_constant_result
def state_width(key: str) -> int:
    return _state_width(key)


@functools.lru_cache(maxsize=1024)
def _state_width(key: str) -> int:
    return _context.state_width(_context.SETTINGS[key].plan)


@torch.compiler.assume_constant_result
def layer_key(key: str, name: str) -> str:
    """Under a recipe whose key ends with `BY_NAME`."""
    return _layer_key(key, name)


@functools.lru_cache(maxsize=8192)
def _layer_key(key: str, name: str) -> str:
    return _context.register(_context.SETTINGS[key].for_layer(name))


def get_default_recipe() -> Recipe:
    """The recipe for `recipe=None`: MXFP8 where it is native, else current scaling."""
    return _default_recipe(dispatch.current(), default_device())


@functools.lru_cache(maxsize=64)
def _default_recipe(dispatcher: Dispatcher, device: torch.device) -> Recipe:
    return dispatcher.capabilities(describe(device)).default_recipe()


@functools.lru_cache(maxsize=256)
def _lend(dispatcher: Dispatcher, setting: Setting) -> _context.Lease:
    dispatcher.admit_if_forced(setting)
    return _context.lend(setting)


@torch.compiler.assume_constant_result
def _register_traced(identity: int, emulate: bool) -> str:
    """Taking the recipe's `id` makes Dynamo guard on it; PyTorch 2.11 cannot pass the object."""
    recipe = get_default_recipe()
    if identity:
        # After `gc.freeze()` the recipe is not listed, but what Dynamo holds it in is.
        held = (x for holder in gc.get_objects() for x in (holder, *gc.get_referents(holder)))
        recipe = check_recipe(next((x for x in held if id(x) == identity), None))
    dispatch.current().admit_if_forced(setting := Setting.of(recipe, emulate))
    return _context.register(setting)


class autocast:
    """Quantizes the narrowcast layers that run inside it. Wrap the forward pass only.

    Contexts nest, and an inner `enabled=False` exempts its layers. Backward, and the recomputation
    of a checkpoint, use the recipe of their forward pass wherever they run.

    Args:
        enabled: False runs layers in high precision.
        calibrating: fits the inputs' and weights' delayed scales, even with no gradients. With
            `enabled=False` it does so from a pass in high precision.
        recipe: by default, `get_default_recipe()`.
        amax_reduction_group: the ranks over which delayed amaxes are maxed; by default, all.
        emulate: allows a recipe that is not native on this GPU, which otherwise raises.
    """

    def __init__(
        self,
        enabled: bool = True,
        calibrating: bool = False,
        recipe: Recipe | None = None,
        amax_reduction_group: Any = None,
        *,
        emulate: bool = False,
    ) -> None:
        for misplaced in enabled, calibrating:
            if type(misplaced) is not bool and isinstance(misplaced, Recipe):
                raise TypeError(
                    f"a recipe is not the first argument or the second; write recipe={misplaced!r}"
                )
        self._calibrating = bool(calibrating)
        if amax_reduction_group is not None:
            as_group(amax_reduction_group)
        if emulate is not False:
            check_flag("emulate", emulate)
        self._enabled, self._emulate, self._group = bool(enabled), emulate, amax_reduction_group
        self._recipe = None if recipe is None else check_recipe(recipe)

    def __call__(self, function: Callable[_P, _R]) -> Callable[_P, _R]:
        """As a decorator. Dynamo traces a context only if it is made where it is entered."""
        given, emulate = (
            (self._enabled, self._calibrating, self._recipe, self._group),
            self._emulate,
        )

        @functools.wraps(function, updated=())
        def quantized(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            with autocast(*given, emulate=emulate):
                return function(*args, **kwargs)

        return quantized

    def __enter__(self) -> None:
        if is_tracing():
            key = None
            if self._enabled:
                identity = 0 if self._recipe is None else id(self._recipe)
                key = _register_traced(identity, self._emulate)
            if self._calibrating or (key and state_width(key)):
                torch._dynamo.graph_break(
                    msg="delayed scales move as autocast ends: put it around the compiled function"
                )
            _traced.append(key)
            return
        recipe = self._recipe
        if recipe is None and (self._enabled or self._calibrating):
            recipe = get_default_recipe() if self._enabled else RECIPES["delayed"]
        calibrating = self._calibrating and recipe is not None and recipe.plan().delayed
        if recipe is not None and (self._enabled or calibrating):
            lease = _lend(dispatch.current(), Setting.of(recipe, self._emulate))
            how = self._group, calibrating, self._enabled
            _context.enter(lease.key, recipe, _context.EXPLICIT, None, *how, lease)
        else:
            _context.enter(None, None, group=self._group)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if is_tracing():
            _traced.pop()
        else:
            _context.leave(failed=kind is not None)


never_compile_alone(autocast.__enter__, autocast.__exit__)


def fp8_autocast(
    enabled: bool = True,
    calibrating: bool = False,
    fp8_recipe: Recipe | None = None,
    fp8_group: Any = None,
    *,
    emulate: bool = False,
) -> autocast:
    """The older spelling of `autocast`."""
    return autocast(enabled, calibrating, fp8_recipe, fp8_group, emulate=emulate)
