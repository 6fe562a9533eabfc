"""Chooses the high-precision weights that FSDP2 is to gather as codes, and says why not others."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from torch.nn import Module

from narrowcast.torch import _context
from narrowcast.torch._agreement import agree
from narrowcast.torch._autocast import get_default_recipe
from narrowcast.torch._collectives import process_group
from narrowcast.torch._convert import llama
from narrowcast.torch._convert.binding import binding_of
from narrowcast.torch._convert.layers import ConvertedConv1D
from narrowcast.torch._host import device_capabilities
from narrowcast.torch.distributed import _gather
from narrowcast.torch.distributed._live import (
    Cohort,
    Live,
    Product,
    place_of_param,
    split_of,
    stacked_places,
)
from narrowcast.torch.module._scaled import Scaled
from narrowcast.torch.tensor._tensor import is_quantized
from narrowcast_core.layout import Layout
from narrowcast_core.numerics.delayed import TENSORS, WEIGHT
from narrowcast_core.plan import Plan, Recipe, Setting


def _setting(module: Module, recipe: Recipe | None, emulate: bool) -> Setting | None:
    if (bound := binding_of(module)) and (recipe is None or bound.recipe is None):
        return Setting.of(bound.recipe, bound.emulate or emulate) if bound.recipe else None
    return Setting.of(recipe or get_default_recipe(), emulate)


def _products(model: Module, recipe: Recipe | None, emulate: bool) -> Iterator[Product]:
    fused: set[Module] = set()
    module: Any
    for name, module in model.named_modules():
        if not isinstance(module, Scaled) or module in fused:
            continue
        if (setting := _setting(module, recipe, emulate)) is None:
            continue
        if isinstance(module, llama.FusedDecoder):
            if not llama.obstacle(module, _context.register(setting)):
                gate, up, down = module.mlp.gate_proj, module.mlp.up_proj, module.mlp.down_proj
                fused |= {gate, up, down}
                path = f"{name}.mlp".lstrip(".")
                yield Product(path, [gate.weight, up.weight], module, WEIGHT, setting)
                yield Product(f"{path}.down_proj", [down.weight], module, TENSORS + WEIGHT, setting)
            continue
        names = module._product_names()  # type: ignore[operator]
        stacks = [module.weight_names] if hasattr(module, "weight_names") else [[k] for k in names]
        keys: Any
        for i, keys in enumerate(stacks):
            weights: Any = [module._parameters.get(key) for key in keys]
            how = setting.for_layer(names[keys[0]]), isinstance(module, ConvertedConv1D)
            path = f"{name}.{keys[0]}".lstrip(".")
            yield Product(path, weights, module, module._first_row(i) + WEIGHT, *how)


def _sharded(model: Module) -> dict[int, Any]:
    """FSDP's record of each parameter, by the parameter's identity."""
    found = {}
    for group in _gather.groups_in(model):
        for param in group.fsdp_params:
            param._together, found[id(param.sharded_param)] = group, param
    if any(param.all_gather_outputs for param in found.values()):
        raise RuntimeError(
            "this model has already been gathered; "
            "call enable_quantized_all_gather before its first forward pass"
        )
    if not found:
        raise ValueError(
            f"this {type(model).__name__} has no parameter that fully_shard has sharded; "
            "call enable_quantized_all_gather after fully_shard"
        )
    return found


def _obstacle(params: Sequence[Any], layout: Layout, plan: Plan) -> str | None:
    if params[0].sharded_param.dim() != 2:
        return "it stacks the matrices of several experts"
    if any(cast.stochastic for cast in layout.casts()):
        return "the recipe rounds weights at random"
    if not plan.dgrad and not plan.dequantize_saved:
        return "the recipe's backward pass reads it in high precision"
    if layout.second and layout.second.delayed != layout.first.delayed:
        return "only one of its copies has a delayed scale"
    kinds = {(p._together, p.sharded_param.dtype, p.sharded_param.placements) for p in params}
    if len(kinds) > 1:
        return "its parts differ in their dtype or their sharding"
    if reason := next(
        filter(None, (_gather.obstacle(p, layout, place_of_param(p)) for p in params)), None
    ):
        return reason
    place, rows = stacked_places(params)[0], sum(param._orig_size[0] for param in params)
    return _gather.uneven(layout, place.shape[0], place.shape[0] // rows) or place.obstacle(layout)


def _agree(model: Module, sharded: dict[int, Any], chosen: list[Any]) -> None:
    """Each group, on the weights that it shares. Beyond it, ranks may hold other experts."""
    matrices = [param for param in sharded.values() if param.sharded_param.dim() == 2]
    groups = [group for param in matrices for group in place_of_param(param).groups]
    splits = filter(None, (split_of(module) for module in model.modules()))
    facts: dict[Any, dict[str, Any]] = {g: {} for g in (*groups, *(each.group for each in splits))}
    for params, product, plan in chosen:
        dtype = params[0].mp_policy.param_dtype or product.weights[0].dtype
        for group in stacked_places(params)[0].groups:
            facts[group] |= {
                f"recipe for {product.name}": product.setting.label,
                f"casts for {product.name}": product.layout(plan),
                f"shape and dtype of {product.name}": [(*w.shape, dtype) for w in product.weights],
            }
    for group, shared in facts.items():
        agree(process_group(group), "enable_quantized_all_gather", shared)


def enable(model: Module, recipe: Recipe | None, emulate: bool) -> None:
    sharded, chosen, left = _sharded(model), [], {}
    for product in _products(model, recipe, emulate):
        params: list[Any] = [sharded.get(id(weight)) for weight in product.weights]
        stored = any(map(is_quantized, product.weights))
        if stored or not all(p and not p._module_info.shared_modules for p in params):
            continue
        plan = device_capabilities(params[0].device).admit(product.setting)
        if plan.fprop is None:
            left[product.name] = "the recipe's forward pass reads it in high precision"
        elif reason := _obstacle(params, product.layout(plan), plan):
            left[product.name] = reason
        else:
            chosen.append((params, product, plan))
    _agree(model, sharded, chosen)
    cohort = Cohort()
    model.register_forward_pre_hook(cohort.forget, prepend=True)
    for params, product, plan in chosen:
        for param in params:
            param.__class__ = _gather.Hooked
        Live(params, product, plan, cohort)
        for param in params:
            param._init_extensions()
    for reason in dict.fromkeys(left.values()):
        names = [name for name, why in left.items() if why == reason]
        more = f" and {len(names) - 1} more" * (len(names) > 1)
        warnings.warn(
            f"{names[0]}{more} will be gathered in high precision: {reason}", stacklevel=3
        )
