"""A live model's codes and scales, for an engine's refit or for a checkpoint."""

import collections
import json
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import Module

from narrowcast.torch import _context
from narrowcast.torch._autocast import active_key, active_source
from narrowcast.torch._convert import experts, llama, selection
from narrowcast.torch._convert.binding import binding_of
from narrowcast.torch._host import HOST, device_capabilities, dtype_name
from narrowcast.torch._wrappers import own_name
from narrowcast.torch.export import _architecture, _choice
from narrowcast.torch.export._choice import Choice, ExportWarning
from narrowcast.torch.export._experts import Layer, Part, Unstacking
from narrowcast.torch.export._formats import Format, check_rounding, named_recipe
from narrowcast.torch.export._output import ShardWriter, check_destination, staged
from narrowcast.torch.export._sharded import Gatherer
from narrowcast.torch.export._source import Location
from narrowcast.torch.module._scaled import Scaled
from narrowcast.torch.tensor import QuantizedTensor
from narrowcast.torch.tensor._storage import some_rows
from narrowcast.torch.tensor._tensor import is_known, local, plain
from narrowcast_core.cast import Cast
from narrowcast_core.checks import UnsupportedError, check_flag
from narrowcast_core.host import Arrays
from narrowcast_core.numerics import recode
from narrowcast_core.numerics.delayed import PAST, TENSORS, WEIGHT
from narrowcast_core.ops.amax import Amax
from narrowcast_core.ops.prologue import PLAIN, Stacked
from narrowcast_core.ops.quantize import Quantize
from narrowcast_core.plan import Plan, Recipe, Setting


class _Product(NamedTuple):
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


def _planned(layers: dict[str, Any], plan: Plan, owner: Scaled, row: int = WEIGHT) -> _Product:
    weight = local(next(iter(layers.values())).weight)
    if isinstance(weight, QuantizedTensor):
        return _Product(layers, weight._layout.first)
    cast = check_rounding(plan._forward.rhs)
    return _Product(
        layers, cast, (owner, row, _context.state_width(plan)) if cast.delayed else None
    )


def _fused(name: str, decoder: Any, recipe: Recipe | None) -> Iterator[_Product]:
    """The two products of a decoder layer's MLP, if it runs as one."""
    setting = _setting(decoder, recipe)
    if setting is None or llama.obstacle(decoder, _context.register(setting)):
        return
    plan = device_capabilities(decoder.mlp.up_proj.weight.device).admit(setting)
    for row, parts in (WEIGHT, ("gate_proj", "up_proj")), (TENSORS + WEIGHT, ("down_proj",)):
        layers = {f"{name}.mlp.{part}".lstrip("."): getattr(decoder.mlp, part) for part in parts}
        yield _planned(layers, plan, decoder, row)


def _alone(name: str, layer: Any, recipe: Recipe | None) -> _Product | None:
    if selection.is_native(layer) and getattr(layer, "weight_names", None) != ["weight"]:
        raise UnsupportedError(
            f"{name!r} is a {type(layer).__name__} with several matrices, which have no names in "
            "a Hugging Face checkpoint; use convert on a stock model"
        )
    if isinstance(held := local(layer._parameters.get("weight")), QuantizedTensor):
        return _Product({name: layer}, held._layout.first)
    if not isinstance(layer, Scaled) or (setting := _setting(layer, recipe)) is None:
        return None
    weight: Any = layer.weight
    setting = setting.for_layer(layer._product_names()["weight"])  # type: ignore[operator]
    if setting.plan.fprop is None:
        return None
    return _planned({name: layer}, device_capabilities(weight.device).admit(setting), layer)


def _refusal(name: str, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"training quantizes {name!r}, but an engine cannot take its codes: {reason}. "
        "Leave it out with convert's skip"
    )


def _grouped(
    name: str, module: Any, recipe: Recipe | None, names: Unstacking
) -> Iterator[_Product]:
    """Each expert's two products. A gate that ends inside a block is quantized on its own."""
    if (setting := _setting(module, recipe)) is None:
        return
    settings = {key: setting.for_layer(label) for key, label in module._product_names().items()}
    precise = [key for key, each in settings.items() if each.plan.fprop is None]
    if len(precise) == len(settings):
        return
    if precise:
        reason = f"it holds experts in one format, and {precise[0]} is in high precision"
        raise _refusal(name, reason)
    for i, key in enumerate(settings):
        if (matrices := names.stacks.get(f"{name}.{key}")) is None:
            raise _refusal(name, _choice.STACKED)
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


def _as_trained(
    modules: dict[str, Module], recipe: Recipe | None, names: Unstacking
) -> list[_Product]:
    products: list[_Product] = []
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


def _obstacle(name: str, layer: Any, form: Format) -> str | None:
    if not isinstance(layer, nn.Linear | Layer) and not selection.is_native(layer):
        return _choice.CONV1D
    if selection.is_router(name):
        return "engines keep a router in high precision"
    return form.obstacle(layer.weight.shape[1])


class _View:
    """Which of a model's tensors go as codes, and how. It reads no values."""

    def __init__(self, model: Module, recipe: Recipe | str | None, layout: str | None) -> None:
        self.model = model = _architecture.bare_model(model)
        self.gatherer = Gatherer(model)
        given = None if recipe is None else named_recipe(recipe)
        modules = {own_name(name): module for name, module in model.named_modules()}
        names = Unstacking(model)
        self.others = dict(_unstacked(model, names))
        shapes = {name: tuple(tensor.shape) for name, tensor in self.others.items()}
        self.products = _as_trained(modules, given, names)
        if self.products:
            forms = {Format.of(each.cast, layout, "this model") for each in self.products}
            if len(forms) > 1:
                schemes = " and ".join(sorted(form.scheme for form in forms))
                raise UnsupportedError(f"this model mixes {schemes} scales; an engine takes one")
            self.form = forms.pop()
            self.choice = self._describe(modules | names.layers, shapes)
        elif given is None:
            raise ValueError("this model has no recipe and no quantized weight; pass recipe=")
        else:
            cast = check_rounding(given.plan()._forward.rhs).standalone()
            self.form = Format.of(cast, layout, type(given).__name__)
            self.choice = _choice.choose_live(shapes, model, self.form, names.layers)
            self._plan_unconverted(modules | names.layers, cast)
        for name in self.choice.quantized:
            self.others.pop(f"{name}.weight".removeprefix("."), None)
        self.choice = self.choice.as_stored(names)
        self.others = {names.key(name): tensor for name, tensor in self.others.items()}
        self.products = [
            each._replace(layers={names.layer(name): layer for name, layer in each.layers.items()})
            for each in self.products
        ]

    def _describe(self, modules: dict[str, Any], shapes: dict[str, tuple[int, ...]]) -> Choice:
        choice = Choice(left=_choice.stacked_experts(shapes))
        for product in self.products:
            for name, layer in product.layers.items():
                if reason := _obstacle(name, layer, self.form):
                    raise _refusal(name, reason)
                choice.quantized[name] = tuple(layer.weight.shape)
        for name, module in modules.items():
            if name not in choice.quantized and (
                isinstance(module, Layer)
                or selection.is_linear(module)
                or (selection.is_router(name) and f"{name}.weight" in shapes)
            ):
                choice.left[name] = "it is not converted"
        return _choice.listing_experts(choice)

    def _plan_unconverted(self, modules: dict[str, Any], cast: Cast) -> None:
        """As the command would: layers that engines fuse share their tensor scale."""
        names = self.choice.quantized
        if not names:
            raise UnsupportedError("this model has no layer that engines take quantized")
        for name in names:
            peers = _choice.fused_with(name, names) if cast.amax_block == (0, 0) else []
            product = _Product({name: modules[name]}, cast, None, tuple(map(modules.get, peers)))
            self.products.append(product)

    def tensors(self, keep_fnuz: bool = False) -> Iterator[tuple[str, Tensor]]:
        for product in self.products:
            yield from product.tensors(product.stored(self.gatherer), self.form, keep_fnuz)
        for name, tensor in self.others.items():
            yield name, plain(self.gatherer.whole(tensor))

    def config(self) -> dict[str, Any]:
        return self.form.config(self.choice.listed())

    def warn(self, *notes: str) -> None:
        """Of these, and of layers and scales that vLLM will not keep apart."""
        groups = (each.layers for each in self.products if not each.peers)
        if apart := [name for each in self.products if not each.as_trained for name in each.layers]:
            notes += (
                f"{_choice.some(apart)} are quantized apart, so their codes are not those of "
                "training, where a block spans the end of the gate and the start of up",
            )
        left = self.choice.left
        if halves := [name for name in self.choice.quantized if _choice.fused_with(name, left)]:
            notes += (
                f"vLLM refuses to fuse {_choice.some(halves)} with a layer that is left; "
                "give convert's skip all of q, k and v, or both gate and up",
            )
        for note in *notes, *_choice.unshared(groups, self.form):
            warnings.warn(note, ExportWarning, stacklevel=3)


def _saved_tensors(model: Module) -> Iterator[tuple[str, Tensor]]:
    """What a checkpoint would hold: a tied tensor once, and no scaling state."""
    unsaved = {
        f"{prefix}.{key}".removeprefix(".")
        for prefix, module in model.named_modules()
        for key in module._non_persistent_buffers_set
    }
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if name in unsaved:
            continue
        if "parametrizations" in name.split("."):
            raise UnsupportedError(f"{name!r} is a parametrization; remove that first")
        if not is_known(local(tensor)):
            raise UnsupportedError(f"{name!r} is a {type(tensor).__name__}; gather the model first")
        yield own_name(name), tensor


def _unstacked(model: Module, names: Unstacking) -> Iterator[tuple[str, Tensor | Part]]:
    yield from (item for item in _saved_tensors(model) if item[0] not in names.stacks)
    yield from ((f"{name}.weight", layer.weight) for name, layer in names.layers.items())


def _check_real(model: Module) -> None:
    for name, tensor in _saved_tensors(model):
        if tensor.is_meta:
            raise ValueError(f"{name!r} is on 'meta', so it has no values to give")


def named_tensors(
    model: Module,
    recipe: Recipe | str | None = None,
    *,
    layout: str | None = None,
    keep_fnuz: bool = False,
) -> Iterator[tuple[str, Tensor]]:
    """Yields a model's tensors as a checkpoint would hold them, for an engine's refit.

    The codes are those that the next forward pass will use. Each weight is quantized when its turn
    comes, on its own device. A tensor may be the model's own memory: use it before the next step.
    A sharded model is gathered a weight at a time, so all its ranks must take every tensor.

    Args:
        recipe: the one that the model is trained under; by default, the one in force. A model that
            was never converted is quantized as `quantize_checkpoint` would.
        layout: as for `quantize_checkpoint`.
        keep_fnuz: on gfx942, gives the FNUZ codes as they are, and not a checkpoint's OCP ones.
    """
    check_flag("keep_fnuz", keep_fnuz)
    view = _View(model, recipe, layout)
    _check_real(view.model)
    view.warn()
    return view.tensors(keep_fnuz)


def quantization_config(
    model: Module, recipe: Recipe | str | None = None, *, layout: str | None = None
) -> dict[str, Any]:
    """What an engine needs in its config to take `named_tensors` with the same arguments."""
    return _View(model, recipe, layout).config()


def _architecture_of(model: Module) -> str:
    """`fully_shard` gives a model a class of its own."""
    return type(model).__name__.removeprefix("FSDP")


def save_pretrained(
    model: Module,
    out: Location,
    recipe: Recipe | str | None = None,
    *,
    layout: str | None = None,
    tokenizer: Any = None,
    force: bool = False,
) -> None:
    """Writes a Hugging Face model's `named_tensors` as a checkpoint, whole or not at all.

    Every rank of a sharded model calls it, and rank 0 writes.

    Args:
        tokenizer: or a processor, to be saved with it.
        force: as for `quantize_checkpoint`. The folder that the model came from is never replaced.
    """
    check_flag("force", force)
    view = _View(model, recipe, layout)
    inner: Any = view.model
    if not selection.is_pretrained(inner):
        raise TypeError(f"model must be a Hugging Face model; got {type(inner).__name__}")
    _check_real(inner)
    origin = inner.name_or_path
    check_destination(out, force, [Path(origin)] if os.path.isdir(origin) else [])
    view.warn(*_choice.cautions(view.choice, view.form))
    if not view.gatherer.writes:
        collections.deque(view.tensors(), 0)
        return
    with staged(out, force) as folder:
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        if inner.can_generate():
            inner.generation_config.to_json_file(folder / "generation_config.json")
        writer = ShardWriter(folder)
        for item in view.tensors():
            writer.add(*item)
        stated = {"architectures": [_architecture_of(inner)], "dtype": dtype_name(inner.dtype)}
        config = json.loads(inner.config.to_json_string()) | stated
        writer.finish(config | {"quantization_config": view.config()})
