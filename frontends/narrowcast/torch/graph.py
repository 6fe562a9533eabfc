"""CUDA graphs of modules' forward and backward passes, which then cost the host one launch each."""

import contextlib
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from narrowcast.torch import _capture, _context
from narrowcast.torch._accumulation import TICKET
from narrowcast.torch._autocast import autocast, get_default_recipe
from narrowcast.torch._capture import Pass
from narrowcast.torch._convert.binding import binding_of
from narrowcast.torch._host import default_device
from narrowcast.torch._leaves import leaves_behind
from narrowcast.torch._replay import FIRST, Family, Graphed, Pool
from narrowcast.torch.attention.inference import InferenceParams
from narrowcast.torch.module._arguments import check_compatibility
from narrowcast.torch.module._microbatches import Microbatched
from narrowcast_core.checks import UnsupportedError, check_integer
from narrowcast_core.plan import Recipe, Setting
from narrowcast_core.recipes import RECIPES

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
_pools: weakref.WeakValueDictionary[Any, Pool] = weakref.WeakValueDictionary()
"""By the handle that the user gave."""


def _renamed(options: dict[str, Any], older: dict[str, Any]) -> dict[str, Any]:
    check_compatibility("make_graphed_callables", older, _AT_DEFAULTS_ONLY, _OLD_NAMES)
    for old, new in _OLD_NAMES.items():
        if older.get(old) is not None:
            if options[new] is not None:
                raise TypeError(f"{old} is the old name of {new}; pass only one")
            options[new] = older[old]
    return options


def _each(name: str, given: Any, count: int) -> Sequence[Any]:
    if not isinstance(given, tuple | list) or len(given) != count:
        raise ValueError(f"{name} must be a tuple with an entry for each of the {count} callables")
    return given


def _scope(
    target: Any, enabled: Any, calibrating: Any, recipe: Recipe | None, group: Any, emulate: bool
) -> _context.Scope:
    """Converted modules keep their own recipes, unless they are told otherwise."""
    if enabled is None and not calibrating:
        if isinstance(target, Module) and (bound := binding_of(target)):
            return _context.Scope(bound.key, bound.recipe, source=bound.name, group=group)
        return _context.Scope(source="graph", group=group)
    scope = _context.Scope(source=_context.EXPLICIT, group=group)
    recipe = recipe or (get_default_recipe() if enabled else RECIPES["delayed"])
    if not (enabled or (calibrating and recipe.plan().delayed)):
        return scope
    key = _context.register(Setting.of(recipe, emulate))
    scope = scope._replace(recipe=recipe)
    return scope._replace(key=key) if enabled else scope._replace(calibration=key)


@contextlib.contextmanager
def _without_a_trace(graphed: list[Graphed], device: torch.device) -> Iterator[None]:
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
    # A hook on a gradient would run in the graph, and again on what that returns.
    hooks = [(w._backward_hooks, dict(w._backward_hooks)) for w in weights if w._backward_hooks]
    for table, _ in hooks:
        table.clear()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
        for each in graphed:
            each.flagged = [w for w in each.weights if w in flags and w.grad_added_to_main_grad]
    finally:
        for x, was in zip(changed, before, strict=True):
            x.data.copy_(was)
        for table, own in hooks:
            table.update(own)
        for weight, flag in flags.items():
            weight.grad_added_to_main_grad = flag
        for layer in layers:
            if isinstance(layer, Microbatched):
                layer._cached = None


def _run(graphed: list[Graphed], first: bool | None, context: Any, retain: bool) -> list[Pass]:
    """In the order of a training step, so that the graphs can share their memory."""
    passes = []
    for each in graphed:
        passes.append(run := Pass(each.scope, [x for x in each.surface if x.requires_grad]))
        before = [x._version for x in each.inputs if not x.is_inference()]
        run.forward(functools.partial(each.call, each.eager, *each.samples(), first), context())
        if before != [x._version for x in each.inputs if not x.is_inference()]:
            raise ValueError(
                f"callable {each.index} changes an argument in place, and a graph has only a copy"
            )
        _check_reached(each, run)
    for run in reversed(passes):
        run.backward(context(), retain)
    return passes


def _check_reached(each: Graphed, run: Pass) -> None:
    """The backward graph has gradients for the arguments and the module's parameters alone."""
    known = {id(x) for x in (*each.surface, TICKET)}
    for leaf in leaves_behind(run.outputs):
        if leaf.numel() and id(leaf) not in known:
            raise ValueError(
                f"callable {each.index} trains a tensor of shape {tuple(leaf.shape)} that would "
                "get no gradient from its graph; graph a module that has it as a parameter, or "
                "pass it as an argument on the GPU"
            )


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
        if isinstance(layer, DistributedDataParallel):
            raise UnsupportedError("a graph would skip DDP's reduction; graph the module inside it")
        if isinstance(vars(layer).get("forward"), Graphed):
            raise ValueError(f"this {type(layer).__name__} has already been graphed")
    if any(isinstance(x, InferenceParams) for each in graphed for x in each.leaves):
        raise UnsupportedError("the steps of InferenceParams differ, so no graph can replay them")


def _device(graphed: list[Graphed]) -> torch.device:
    found = {x.device for each in graphed for x in (*each.inputs, *each.parameters)}
    if len(found) > 1:
        where = " and ".join(sorted(map(str, found)))
        raise ValueError(f"graphs run on one GPU; got parameters and arguments on {where}")
    if not found and any(isinstance(x, Tensor) for each in graphed for x in each.leaves):
        return torch.device("cpu")
    return found.pop() if found else default_device()


def _reset(module: Module) -> None:
    if isinstance(graphed := vars(module).get("forward"), Graphed):
        graphed.reset()
        module.forward = graphed.eager


def _with_reset(targets: list[Any], alone: bool) -> Any:
    for target in targets:
        if isinstance(target, Module) and not hasattr(target, "reset"):
            vars(target)["reset"] = functools.partial(_reset, target)
    return targets[0] if alone else tuple(targets)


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
    the samples. A result's memory is reused by the next call. Without a GPU they run as before.
    `reset()` on what is returned frees its graphs.

    Args:
        sample_args, sample_kwargs: a tuple and a dict; or, for several callables, a tuple of each.
        enabled, calibrating, recipe, amax_reduction_group, emulate: those of the `autocast` that
            the calls will be in. `enabled` may have an entry for each callable.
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
        return _with_reset(targets, alone)

    shared = Pool() if pool is None else _pools.setdefault(pool, Pool())
    flags = retain_graph_in_backward, clone_param_grads_on_return, caching
    family, graphed = Family(object(), shared, *map(bool, flags)), []
    for i, target in enumerate(targets):
        named = {k: v for k, v in (kwargs[i] or {}).items() if not (caching and k == FIRST)}
        scope = _scope(target, switches[i], calibrating, recipe, group, emulate)
        graphed.append(Graphed(target, tuple(args[i]), named, scope, family, i))
    if (device := _device(graphed)).type != default_device().type:
        return _with_reset(targets, alone)
    _check_capturable(graphed)
    _capture_all(graphed, num_warmup_iters, pool, device)
    for each in graphed if not allow_unused_input else ():
        _check_used(each, next(iter(each.passes.values())))
    for each in graphed:
        if each.module is not None:
            each.module.forward = each
    return _with_reset([each if each.module is None else each.module for each in graphed], alone)


def _capture_all(graphed: list[Graphed], warmups: int, pool: Any, device: torch.device) -> None:
    capturer, family = _capture.Capturer(pool, device), graphed[0].family
    firsts = (True, False) if family.caches else (None,)
    with _without_a_trace(graphed, device):
        with capturer.warming_up():
            for first in firsts * warmups:
                _run(graphed, first, contextlib.nullcontext, False)
        for first in firsts:
            passes = _run(graphed, first, capturer.capturing, family.retains)
            for each, run in zip(graphed, passes, strict=True):
                each.passes[first] = run
                keepers = (layer for layer in each.layers if isinstance(layer, Microbatched))
                each.codes = [(layer, layer._cached) for layer in keepers]
    for each in graphed:
        each.note_contents()
        for run in each.passes.values():
            run.retained = None  # It also ties the parameters' gradients to the capture's stream.
