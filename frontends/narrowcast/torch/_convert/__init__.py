"""Quantizes a model that was written with stock layers."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn
from torch.nn import Module

from narrowcast.torch._autocast import get_default_recipe
from narrowcast.torch._checks import check_model
from narrowcast.torch._convert import experts, layers, llama, selection, weights
from narrowcast.torch._convert.binding import Binding, bind, binding_for, unbind
from narrowcast.torch._convert.layers import Converted
from narrowcast.torch._convert.report import Report
from narrowcast.torch._convert.selection import Names, Skip
from narrowcast.torch._host import device_capabilities
from narrowcast.torch._model_init import Storing
from narrowcast.torch._names import product_names
from narrowcast.torch.module._scaled import Scaled
from narrowcast_core.checks import check_flag
from narrowcast_core.plan import Recipe, Setting, check_recipe
from narrowcast_core.rules import Rules

_M = TypeVar("_M", bound=Module)


def convert(
    model: _M,
    recipe: Recipe | None = None,
    skip: Skip = (),
    *,
    emulate: bool = False,
    quantize_weights: bool = False,
    preserve_high_precision_init_val: bool = False,
    report: bool | Callable[[Report], Any] = False,
) -> _M:
    """Makes a model's linear layers quantize, in place, and returns the model.

    Modules and parameters stay the same objects. No context is needed, but an `autocast`, even a
    disabled one, overrides the recipe. Converting again replaces both the recipe and `skip`.

    Args:
        model: a Hugging Face model's experts are converted too. Its output head and its routers
            are left alone.
        recipe: by default, `get_default_recipe()`.
        skip: the layers to leave: globs such as "down_proj" or "layers.0.*", compiled regular
            expressions, or predicates of `(name)` or `(name, layer)`; one, or several.
        emulate: allows a recipe that is not native on the model's GPU, which otherwise raises.
        quantize_weights: keeps the converted layers' weights only as codes, as
            `quantized_model_init` does. It cannot be undone.
        preserve_high_precision_init_val: with that, also keeps their values on the CPU, for an
            optimizer's master weights to start from.
        report: True prints what was changed, what was left and why. A function gets that report.
    """
    check_model(model)
    recipe = get_default_recipe() if recipe is None else check_recipe(recipe)
    check_flag("emulate", emulate)
    check_flag("quantize_weights", quantize_weights)
    check_flag("preserve_high_precision_init_val", preserve_high_precision_init_val)
    if preserve_high_precision_init_val and not quantize_weights:
        raise ValueError("preserve_high_precision_init_val=True needs quantize_weights=True")
    if not isinstance(report, bool) and not callable(report):
        raise TypeError(f"report must be True, False or a function; got {report!r}")

    # All that may fail comes before the first change.
    names = selection.names_in(model)
    reasons = selection.choose(names, skip)
    chosen = {layer for layer, reason in reasons.items() if reason is None}
    setting = Setting.of(recipe, emulate)
    for device in set(map(layers.device_of, chosen)):
        if device.type != "meta":
            device_capabilities(device).admit(setting)
    binding, above = binding_for(recipe, emulate), _ancestors(names, chosen)
    classes = _classes(names, chosen, above)
    storing = Storing(setting, preserve_high_precision_init_val)
    _name(names)
    if isinstance(recipe, Rules):
        recipe._check_names([name for layer in chosen for name in _known_as(layer, names)])
    matrices, kept = weights.choose(names, chosen if quantize_weights else set(), storing)
    if not reasons:
        warnings.warn(f"convert found no linear layer in {type(model).__name__}", stacklevel=2)

    for module, new in classes.items():
        _reclass(module, new)
    for module in names:
        _rebind(module, binding, module in chosen, module in above)
    _name(names)
    weights.quantize(matrices, storing)
    if report:
        (print if report is True else report)(_report(recipe, names, reasons, kept))
    return model


def _name(names: Names) -> None:
    for module, (path, *_) in names.items():
        if isinstance(module, Scaled):
            module._narrowcast_name = path


def _known_as(layer: Module, names: Names) -> list[str]:
    """To rules, once it is converted. A stack of experts' matrices is a product of its own."""
    if isinstance(layer, Scaled):
        return [*product_names(layer)]
    path = names[layer][0]
    return [*experts.stack_names(path).values()] if experts.is_stacked(layer) else [path]


def _ancestors(names: Names, chosen: set[Module]) -> set[Module]:
    paths = [name.split(".") for layer in chosen for name in names[layer] if name]
    above = {".".join(path[:depth]) for path in paths for depth in range(len(path))}
    return {module for module in names if above.intersection(names[module])}


def _classes(names: Names, chosen: set[Module], above: set[Module]) -> dict[Module, type[Module]]:
    """The new class of each module that is to be converted, or to be converted no longer."""
    classes = {}
    for module in names:
        if module in chosen and not selection.is_native(module):
            classes[module] = layers.class_for(module, selection.mixin_for(module))
        elif llama.is_decoder(module) and module.mlp in above:
            classes[module] = layers.class_for(module, llama.FusedDecoder)
        elif isinstance(module, Converted):
            classes[module] = layers.class_for(module, None)
    return classes


def _reclass(module: Module, new: type[Module]) -> None:
    had_state = isinstance(module, Converted)
    layers.change_class(module, new)
    if not isinstance(module, Converted):
        del module._scaling
    elif not had_state:
        module._add_state(layers.device_of(module), module.products)


def _rebind(module: Module, binding: Binding, chosen: bool, above: bool) -> None:
    unbind(module)
    if chosen or above:
        # Hooks also keep nn.TransformerEncoderLayer off its fast path, which calls no submodule.
        callable_ = type(module).forward is not Module.forward
        bind(module, binding, hooked=callable_ and not isinstance(module, layers.ConvertedLinear))
        if isinstance(module, Scaled):
            module._state(binding.width, module._scaling.device)
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
    elif selection.is_native(module):
        bind(module, binding_for(None), hooked=True)


def _report(
    recipe: Recipe, names: Names, reasons: dict[Module, str | None], kept: dict[str, str]
) -> Report:
    obstacles = {
        names[module][0]: llama.obstacle(module) for module in names if llama.is_decoder(module)
    }
    return Report(
        recipe,
        converted=[names[layer][0] for layer, why in reasons.items() if not why],
        left={names[layer][0]: why for layer, why in reasons.items() if why},
        fused=[name for name, why in obstacles.items() if not why],
        unfused={name: why for name, why in obstacles.items() if why},
        unquantized=kept,
    )
