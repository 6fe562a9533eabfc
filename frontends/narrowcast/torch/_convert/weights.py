"""Turns the weights of converted layers into codes, one at a time."""

import warnings
from collections import defaultdict
from typing import NamedTuple

from torch import Tensor
from torch.nn import Module, Parameter

from narrowcast.torch._convert.experts import is_stacked
from narrowcast.torch._convert.layers import ConvertedConv1D
from narrowcast.torch._convert.selection import Names, is_native, mixin_for
from narrowcast.torch._model_init import Storing
from narrowcast.torch.module._weights import become
from narrowcast.torch.tensor._tensor import QuantizedTensor, local
from narrowcast_core.checks import UnsupportedError
from narrowcast_core.layout import Layout


class Matrix(NamedTuple):
    layout: Layout
    holders: list[tuple[Module, str]]


def _layouts(layer: Module, name: str, storing: Storing) -> dict[str, Layout | None]:
    """By the name of each of the layer's matrices."""
    device = next(layer.parameters()).device
    if is_native(layer):
        products = layer._product_names()  # type: ignore[operator]
        return {key: storing.layout(product, device) for key, product in products.items()}
    layout = storing.layout(name, device)
    return {
        "weight": layout.flipped() if layout and mixin_for(layer) is ConvertedConv1D else layout
    }


def choose(
    names: Names, chosen: set[Module], storing: Storing
) -> tuple[list[Matrix], dict[str, str]]:
    """The weights to quantize and, by layer, why any other stays in high precision."""
    holders = defaultdict(list)
    for module in names:
        for key, parameter in module._parameters.items():
            holders[id(parameter)].append((module, key))
    matrices, kept = {}, {}
    for layer in filter(chosen.__contains__, names):
        if is_stacked(layer):
            kept[names[layer][0]] = "a stack of experts' weights cannot be held as codes"
            continue
        for key, layout in _layouts(layer, names[layer][0], storing).items():
            weight = layer._parameters.get(key)
            if weight is None:
                kept[names[layer][0]] = "its weight is computed from other parameters"
            elif layout is None:
                kept[names[layer][0]] = "its forward product is in high precision"
            elif local(weight) is not weight:
                raise UnsupportedError(
                    f"the weight of {names[layer][0] or 'the model'} is sharded already; "
                    "convert with quantize_weights=True first, on the meta device if need be"
                )
            elif others := [names[m][0] for m, _ in holders[id(weight)] if m not in chosen]:
                kept[names[layer][0]] = f"its weight is also that of {others[0] or 'the model'}"
            else:
                matrices[id(weight)] = Matrix(layout, holders[id(weight)])
    return list(matrices.values()), kept


def quantize(matrices: list[Matrix], storing: Storing) -> None:
    """Each weight's memory is released before the next one is touched."""
    for layout, holders in matrices:
        weight: Tensor = getattr(*holders[0])
        if isinstance(weight, QuantizedTensor) and weight._layout == layout:
            continue
        grad = weight.grad
        install(holders, _stored(weight, layout, storing)).grad = grad


def _stored(weight: Tensor, layout: Layout, storing: Storing) -> QuantizedTensor:
    """A weight that is codes already starts again from its first values, if it kept them."""
    exact: Tensor | None = weight
    if isinstance(weight, QuantizedTensor):
        exact = weight._initial.values if weight._initial else None
    held = storing.blank(layout, weight.shape, weight.dtype, weight.device)
    held.quantize_(weight if exact is None else exact)
    if exact is not None:
        held._keep_initial(exact)
    return held


def install(holders: list[tuple[Module, str]], value: Tensor) -> Tensor:
    """Makes `value` the parameter that these modules share, and the same object if it can."""
    weight: Tensor = getattr(*holders[0])
    try:
        become(weight, value)
    except RuntimeError:  # A graph or a compiler refers to it.
        warnings.warn(
            "a weight that was in use has been replaced by a new parameter; "
            "make any optimizer again",
            stacklevel=4,
        )
        weight = Parameter(value, weight.requires_grad)
        for module, key in holders:
            setattr(module, key, weight)
    return weight
