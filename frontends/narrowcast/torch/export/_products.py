"""The matrices that training multiplies, and the codes that its next forward pass gives them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from narrowcast.torch import _context
from narrowcast.torch._autocast import active_key, active_source
from narrowcast.torch._convert import experts, llama, selection
from narrowcast.torch._convert.binding import binding_of
from narrowcast.torch._host import HOST, device_capabilities
from narrowcast.torch.export import _choice
from narrowcast.torch.export._experts import Unstacking
from narrowcast.torch.export._formats import Format, check_rounding
from narrowcast.torch.export._sharded import Gatherer
from narrowcast.torch.module._scaled import Scaled
from narrowcast.torch.tensor import QuantizedTensor
from narrowcast.torch.tensor._storage import some_rows
from narrowcast.torch.tensor._tensor import local
from narrowcast_core.cast import Cast
from narrowcast_core.checks import UnsupportedError
from narrowcast_core.host import Arrays
from narrowcast_core.numerics import recode
from narrowcast_core.numerics.delayed import PAST, TENSORS, WEIGHT
from narrowcast_core.ops.amax import Amax
from narrowcast_core.ops.prologue import PLAIN, Stacked
from narrowcast_core.ops.quantize import Quantize
from narrowcast_core.plan import Plan, Recipe, Setting


class Product(NamedTuple):
    """A matrix as the forward pass sees it: the weights of one layer, or of several stacked."""

    layers: dict[str, Any]
    cast: Cast
    state: tuple[Scaled, int, int] | None = None
    """Of a delayed scale: the module that keeps it, its row, and the columns that it needs."""
    peers: tuple[Any, ...] = ()
    """The layers that its tensor scale spans, if it is not stacked with them."""
    as_trained: bool = True

    def stored(self, gatherer: Gatherer) -> Arrays:
        weight, *more = (gatherer.as_multiplied(layer.weight) for layer in self.layers.values())
        if isinstance(weight, QuantizedTensor):
            return weight._unwrap()._stored[:3]
        state = amax = None
        if self.state:
            owner, row, width = self.state
            # A copy, or the amax that is recorded would move the training's scales.
            state = owner._state(width, weight.device)[row : row + 1, :PAST].clone()
        if self.peers:
            peers = (gatherer.as_multiplied(peer.weight) for peer in self.peers)
            maxima = [HOST.run(Amax(self.cast, None), peer)[0] for peer in peers]
            amax = torch.stack(maxima).amax(0)
        if any(part.dtype != weight.dtype for part in more):
            weight, more = torch.cat([weight, *more]), []
        op = Quantize(self.cast, None, prologue=Stacked() if more else PLAIN)
        return HOST.run(op, weight, state, None, amax, None, *more)[:3]

    def tensors(
        self, stored: Arrays, form: Format, keep_fnuz: bool
    ) -> Iterator[tuple[str, Tensor]]:
        cast, top = self.cast, 0
        if cast.element.fnuz and not keep_fnuz:
            stored = recode.recode(HOST, cast, cast.adapted(False), stored)
        for name, layer in self.layers.items():
            rows, cols = layer.weight.shape
            yield from form.tensors(name, cast, some_rows(cast, stored, top, rows), cols)
            top += rows


def _setting(module: Module, recipe: Recipe | None) -> Setting | None:
    """A recipe that is given overrides an `autocast`'s, and that overrides the bound one."""
    if recipe is None and active_source() == _context.EXPLICIT and (key := active_key()):
        return _context.SETTINGS[key]
    if recipe is None and (bound := binding_of(module)):
        recipe = bound.recipe
    return None if recipe is None else Setting.of(recipe, emulate=True)


def _planned(layers: dict[str, Any], plan: Plan, owner: Scaled, row: int = WEIGHT) -> Product:
    weight = local(next(iter(layers.values())).weight)
    if isinstance(weight, QuantizedTensor):
        return Product(layers, weight._layout.first)
    cast = check_rounding(plan._forward.rhs)
    return Product(layers, cast, (owner, row, _context.state_width(plan)) if cast.delayed else None)


def _fused(name: str, decoder: Any, recipe: Recipe | None) -> Iterator[Product]:
    """The two products of a decoder layer's MLP, if it runs as one."""
    setting = _setting(decoder, recipe)
    if setting is None or llama.obstacle(decoder, _context.register(setting)):
        return
    plan = device_capabilities(decoder.mlp.up_proj.weight.device).admit(setting)
    for row, parts in (WEIGHT, ("gate_proj", "up_proj")), (TENSORS + WEIGHT, ("down_proj",)):
        layers = {f"{name}.mlp.{part}".lstrip("."): getattr(decoder.mlp, part) for part in parts}
        yield _planned(layers, plan, decoder, row)


def _alone(name: str, layer: Any, recipe: Recipe | None) -> Product | None:
    if selection.is_native(layer) and getattr(layer, "weight_names", None) != ["weight"]:
        raise UnsupportedError(
            f"{name!r} is a {type(layer).__name__} with several matrices, which have no names in "
            "a Hugging Face checkpoint; use convert on a stock model"
        )
    if isinstance(held := local(layer._parameters.get("weight")), QuantizedTensor):
        return Product({name: layer}, held._layout.first)
    if not isinstance(layer, Scaled) or (setting := _setting(layer, recipe)) is None:
        return None
    weight: Any = layer.weight
    setting = setting.for_layer(layer._product_names()["weight"])  # type: ignore[operator]
    if setting.plan.fprop is None:
        return None
    return _planned({name: layer}, device_capabilities(weight.device).admit(setting), layer)


def refusal(name: str, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"training quantizes {name!r}, but an engine cannot take its codes: {reason}. "
        "Leave it out with convert's skip"
    )


def _grouped(name: str, module: Any, recipe: Recipe | None, names: Unstacking) -> Iterator[Product]:
    """Each expert's two products. A gate that ends inside a block is quantized on its own."""
    if (setting := _setting(module, recipe)) is None:
        return
    settings = {key: setting.for_layer(label) for key, label in module._product_names().items()}
    precise = [key for key, each in settings.items() if each.plan.fprop is None]
    if len(precise) == len(settings):
        return
    if precise:
        reason = f"it holds experts in one format, and {precise[0]} is in high precision"
        raise refusal(name, reason)
    for i, key in enumerate(settings):
        if (matrices := names.stacks.get(f"{name}.{key}")) is None:
            raise refusal(name, _choice.STACKED)
        plan = device_capabilities(module.down_proj.device).admit(settings[key])
        high = plan._forward.rhs.block[0] or 1
        for expert, layers in enumerate(matrices):
            product = _planned(
                layers, plan, module, TENSORS * (i * len(matrices) + expert) + WEIGHT
            )
            if any(layer.weight.top % high for layer in layers.values()):
                for each, layer in layers.items():
                    yield product._replace(layers={each: layer}, as_trained=False)
            else:
                yield product


def products_in(
    modules: dict[str, Module], recipe: Recipe | None, names: Unstacking
) -> list[Product]:
    products: list[Product] = []
    taken: set[str] = set()
    for name, module in modules.items():
        if isinstance(module, llama.FusedDecoder):
            products += _fused(name, module, recipe)
            taken.update(layer for product in products[-2:] for layer in product.layers)
        elif isinstance(module, experts.ConvertedExperts):
            products += _grouped(name, module, recipe, names)
        elif name not in taken and selection.is_linear(module):
            products += filter(None, [_alone(name, module, recipe)])
    return products
