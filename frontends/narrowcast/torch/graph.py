"""CUDA graphs of modules' forward and backward passes, which then cost the host one launch each."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from narrowcast.torch import _capture, _context
from narrowcast.torch._autocast import autocast, get_default_recipe
from narrowcast.torch._capture import Pass
from narrowcast.torch._convert.binding import binding_of
from narrowcast.torch._replay import FIRST, Graphed, Pool
from narrowcast.torch.module._microbatches import Microbatched
from narrowcast_core.checks import UnsupportedError, check_defaults, check_integer
from narrowcast_core.plan import Recipe, Setting

__all__ = ["make_graphed_callables"]

_OLD_NAMES = {
    "fp8_enabled": "enabled",
    "fp8_calibrating": "calibrating",
    "fp8_recipe": "recipe",
    "fp8_group": "amax_reduction_group",
    "fp8_weight_caching": "cache_quantized_params",
}
_AT_DEFAULTS_ONLY = {
    "_order": None,
    "_num_layers_per_chunk": None,
    "_reuse_graph_input_output_buffers": False,
    "pre_warmup_hook": None,
    "post_warmup_hook": None,
    "capture_time_hooks": None,
}


def _renamed(options: dict[str, Any], older: dict[str, Any]) -> dict[str, Any]:
    for name, value in older.items():
        if name in _AT_DEFAULTS_ONLY:
            check_defaults("make_graphed_callables", **{name: (value, _AT_DEFAULTS_ONLY[name])})
        elif name not in _OLD_NAMES:
            raise TypeError(f"make_graphed_callables got an unexpected keyword argument {name!r}")
        elif value is not None:
            if options[_OLD_NAMES[name]] is not None:
                raise TypeError(f"{name} is the old name of {_OLD_NAMES[name]}; pass only one")
            options[_OLD_NAMES[name]] = value
    return options


def _each(name: str, given: Any, count: int) -> Sequence[Any]:
    if not isinstance(given, tuple | list) or len(given) != count:
        raise ValueError(f"{name} must be a tuple with an entry for each of the {count} callables")
    return given


def _choice(target: Any, enabled: Any, recipe: Recipe | None, emulate: bool) -> tuple[Any, Any]:
    """The key and the recipe. A converted model keeps its own, unless it is told otherwise."""
    if enabled is None and isinstance(target, torch.nn.Module) and (bound := binding_of(target)):
        return bound.key, bound.recipe
    if not enabled:
        return None, None
    recipe = recipe or get_default_recipe()
    return _context.register(Setting.of(recipe, emulate)), recipe


@contextlib.contextmanager
def _without_a_trace(graphed: list[Graphed]) -> Iterator[None]:
    """Undoes what the trial runs do to buffers, accumulated gradients and the random generators."""
    layers = [layer for each in graphed for layer in each.layers]
    weights: list[Any] = [weight for each in graphed for weight in each.weights]
    changed = [x for layer in layers for x in layer.buffers(recurse=False)]
    changed += [layer._load for layer in layers if isinstance(vars(layer).get("_load"), Tensor)]  # type: ignore[misc]
    changed += [w.main_grad for w in weights if isinstance(getattr(w, "main_grad", None), Tensor)]
    before = [x.detach().clone() for x in changed]
    flags = {w: w.grad_added_to_main_grad for w in weights if hasattr(w, "grad_added_to_main_grad")}
    for weight in flags:
        weight.grad_added_to_main_grad = False
    try:
        with torch.random.fork_rng(
            [torch.cuda.current_device()] if torch.cuda.is_available() else []
        ):
            yield
        for each in graphed:
            each.flagged = [w for w in each.weights if w in flags and w.grad_added_to_main_grad]
    finally:
        for x, was in zip(changed, before, strict=True):
            x.data.copy_(was)
        for weight, flag in flags.items():
            weight.grad_added_to_main_grad = flag
        for layer in layers:
            if isinstance(layer, Microbatched):
                layer._cached = None


def _run(
    graphed: list[Graphed], recipes: Sequence[Any], first: bool | None, context: Any, retain: bool
) -> list[Pass]:
    """In the order of a training step, so that the graphs can share their memory."""
    passes = []
    for each, recipe in zip(graphed, recipes, strict=True):
        passes.append(run := Pass(each.key, recipe, [x for x in each.surface if x.requires_grad]))
        run.forward(functools.partial(each.call, each.eager, *each.samples(), first), context())
    for run in reversed(passes):
        run.backward(context(), retain)
    return passes


def _check_used(each: Graphed, run: Pass) -> None:
    wanted = (x for x in each.surface if x.requires_grad)
    pairs = zip(wanted, run.gradients, strict=True)
    unused = [x for x, gradient in pairs if gradient is None and not hasattr(x, "main_grad")]
    if unused and torch.is_grad_enabled():
        raise ValueError(
            f"an input or a parameter of shape {tuple(unused[0].shape)} gets no gradient from "
            f"callable {each.index}; pass allow_unused_input=True if that is meant"
        )


def _check_capturable(graphed: list[Graphed]) -> None:
    if torch.is_autocast_enabled() and torch.is_autocast_cache_enabled():
        raise ValueError("a graph cannot use torch.autocast's cache; pass it cache_enabled=False")
    for layer in (layer for each in graphed for layer in each.layers):
        if getattr(layer, "delay_wgrad_compute", False):
            raise UnsupportedError("a layer with delay_wgrad_compute=True cannot be graphed")
        if getattr(layer, "_is_fsdp_managed_module", False):
            raise UnsupportedError("FSDP moves parameters at every step, so it cannot be graphed")
        if isinstance(vars(layer).get("forward"), Graphed):
            raise ValueError(f"this {type(layer).__name__} has already been graphed")


def make_graphed_callables(
    modules: Any,
    sample_args: Any,
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    sample_kwargs: Any = None,
    *,
    enabled: bool | Sequence[bool] | None = None,
    calibrating: bool | None = None,
    recipe: Recipe | None = None,
    amax_reduction_group: Any = None,
    cache_quantized_params: bool | None = None,
    pool: Any = None,
    retain_graph_in_backward: bool = False,
    clone_param_grads_on_return: bool = True,
    emulate: bool = False,
    **older: Any,
) -> Any:
    """Has a module or a function, or each of a tuple of them, replay CUDA graphs when called.

    Call them inside an `autocast` with the same recipe, in the order given, and with arguments like
    the samples. A result's memory is reused by the next call. Without a GPU nothing is changed.

    Args:
        sample_args, sample_kwargs: a tuple and a dict; or, for several callables, a tuple of each.
        enabled, recipe, emulate: as for `autocast`. `enabled` may have an entry for each callable.
        amax_reduction_group: a hint. That of the `autocast` around each call is used.
        cache_quantized_params: each call then takes `is_first_microbatch`.
        retain_graph_in_backward: allows a second backward pass, at the cost of memory.
        clone_param_grads_on_return: False saves a copy, but a `.grad` that was None is then the
            graph's own memory, and cannot accumulate.
        **older: `fp8_enabled`, `fp8_recipe` and the other old names.
    """
    given: dict[str, Any] = {
        "enabled": enabled,
        "calibrating": calibrating,
        "recipe": recipe,
        "amax_reduction_group": amax_reduction_group,
        "cache_quantized_params": cache_quantized_params,
    }
    enabled, calibrating, recipe, group, caching = _renamed(given, older).values()
    check_defaults("make_graphed_callables", calibrating=(calibrating or None, None))
    check_integer("num_warmup_iters", num_warmup_iters, 1, 2**31 - 1)
    autocast(recipe=recipe, amax_reduction_group=group, emulate=emulate)  # It checks them.
    alone = not isinstance(modules, tuple | list)
    targets = [modules] if alone else list(modules)
    count = len(targets)
    args = [sample_args] if alone else _each("sample_args", sample_args, count)
    kwargs = [sample_kwargs] * count
    if not alone and sample_kwargs is not None:
        kwargs = list(_each("sample_kwargs", sample_kwargs, count))
    switches = (
        _each("enabled", enabled, count) if isinstance(enabled, Sequence) else [enabled] * count
    )
    if not all(map(callable, targets)) or not all(isinstance(each, tuple | list) for each in args):
        raise TypeError("make_graphed_callables takes callables, each with a tuple of arguments")
    if not _capture.Capturer.available():
        return modules

    choices = [_choice(t, on, recipe, emulate) for t, on in zip(targets, switches, strict=True)]
    shared = Pool(count, bool(retain_graph_in_backward), bool(clone_param_grads_on_return))
    graphed = []
    for i, target in enumerate(targets):
        named = {k: v for k, v in (kwargs[i] or {}).items() if not (caching and k == FIRST)}
        graphed.append(Graphed(target, tuple(args[i]), named, choices[i][0], shared, i))
    _check_capturable(graphed)
    _capture_all(graphed, [each[1] for each in choices], bool(caching), num_warmup_iters, pool)
    for each in graphed if not allow_unused_input else ():
        _check_used(each, next(iter(each.passes.values())))
    for each in graphed:
        if each.module is not None:
            each.module.forward = each
    results = [each if each.module is None else each.module for each in graphed]
    return results[0] if alone else tuple(results)


def _capture_all(
    graphed: list[Graphed], recipes: Sequence[Any], caching: bool, warmups: int, pool: Any
) -> None:
    capturer, retain = _capture.Capturer(pool), graphed[0].pool.retains
    firsts = (True, False) if caching else (None,)
    with _without_a_trace(graphed):
        with capturer.warming_up():
            for first in firsts * warmups:
                _run(graphed, recipes, first, contextlib.nullcontext, False)
        for first in firsts:
            passes = _run(graphed, recipes, first, capturer.capturing, retain)
            for each, run in zip(graphed, passes, strict=True):
                each.passes[first] = run
                keepers = (layer for layer in each.layers if isinstance(layer, Microbatched))
                each.codes = [(layer, layer._cached) for layer in keepers]
