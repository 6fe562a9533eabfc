"""A live model's codes and scales, for an engine's refit or for a checkpoint."""

import collections
import json
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn import Module

from narrowcast.torch._convert import selection
from narrowcast.torch._host import dtype_name
from narrowcast.torch._wrappers import own_name
from narrowcast.torch.export import _architecture, _choice
from narrowcast.torch.export._cautions import ExportWarning, cautions, some, unshared
from narrowcast.torch.export._choice import Choice
from narrowcast.torch.export._experts import Layer, Part, Unstacking
from narrowcast.torch.export._formats import Format, check_rounding, named_recipe
from narrowcast.torch.export._output import ShardWriter, check_destination, staged
from narrowcast.torch.export._products import Product, products_in, refusal
from narrowcast.torch.export._sharded import Gatherer
from narrowcast.torch.export._source import Location
from narrowcast.torch.tensor._tensor import is_known, local, plain
from narrowcast_core.cast import Cast
from narrowcast_core.checks import UnsupportedError, check_flag
from narrowcast_core.plan import Recipe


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
        self.products = products_in(modules, given, names)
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
                    raise refusal(name, reason)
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
            product = Product({name: modules[name]}, cast, None, tuple(map(modules.get, peers)))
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
                f"{some(apart)} are quantized apart, so their codes are not those of "
                "training, where a block spans the end of the gate and the start of up",
            )
        left = self.choice.left
        if halves := [name for name in self.choice.quantized if _choice.fused_with(name, left)]:
            notes += (
                f"vLLM refuses to fuse {some(halves)} with a layer that is left; "
                "give convert's skip all of q, k and v, or both gate and up",
            )
        for note in *notes, *unshared(groups, self.form):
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
    view.warn(*cautions(view.choice, view.form))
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
