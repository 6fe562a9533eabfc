"""Loading a quantized checkpoint into a model, to fine-tune it or run it."""

import contextlib
import copy
import re
import threading
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import Module, Parameter

from narrowcast.torch._convert import convert, experts, selection, weights
from narrowcast.torch._convert.binding import binding_of
from narrowcast.torch._host import device_capabilities, dtype_name, resolve_device
from narrowcast.torch._wrappers import own_name
from narrowcast.torch.export import _architecture, _reading
from narrowcast.torch.export._cautions import ExportWarning, some
from narrowcast.torch.export._formats import named_recipe
from narrowcast.torch.export._reading import Reader
from narrowcast.torch.export._source import Location, Source, first_line, read_json
from narrowcast.torch.module._scaled import Scaled
from narrowcast.torch.tensor import QuantizedTensor
from narrowcast.torch.tensor._tensor import is_known
from narrowcast_core.checks import UnsupportedError, check_flag
from narrowcast_core.formats import FLOAT_MAX
from narrowcast_core.host import check_float
from narrowcast_core.layout import Layout
from narrowcast_core.plan import Recipe, Setting
from narrowcast_core.quantized import Quantized, recast

_M = TypeVar("_M", bound=Module)
_COMPUTED = r"\.inv_freq$", r"\.position_ids$", r"_extra_state$"
"""What older releases stored, and models now make for themselves."""


class _Slots:
    """A model's parameters and buffers. A tied one is known by its first name."""

    def __init__(self, model: Module) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.holders: dict[str, list[tuple[Module, str]]] = defaultdict(list)
        self.first: dict[str, str] = {}
        self.unsaved: set[str] = set()
        by_identity: dict[int, str] = {}
        for prefix, module in model.named_modules(remove_duplicate=False):
            for key, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is None:
                    continue
                name = own_name(f"{prefix}.{key}".removeprefix("."))
                first = self.first[name] = by_identity.setdefault(id(tensor), name)
                self.tensors[first] = tensor
                self.holders[first].append((module, key))
                if key in module._non_persistent_buffers_set:
                    self.unsaved.add(first)


def _values(value: Tensor | Quantized) -> Tensor:
    return value.dequantize() if isinstance(value, Quantized) else value


def _read_values(reader: Reader, name: str, dtype: torch.dtype) -> Tensor:
    return _values(reader.read(name)).to(dtype)


def _matches(name: str, *patterns: Any) -> bool:
    return any(re.search(pattern, name) for group in patterns for pattern in group or ())


def _gather(
    model: Module, slots: _Slots, reader: Reader
) -> tuple[dict[str, Tensor | Quantized], dict[str, str]]:
    """A value for each of the model's tensors, on the CPU; and a stored name of each coded one.

    They still are, unless transformers rearranges them, as it does to stack experts.
    """
    rename, found, unexpected = _architecture.Renamer(model), {}, []
    converters: dict[str, Any] = {}
    coded = {}
    ignorable = getattr(model, "_keys_to_ignore_on_load_unexpected", ())
    for stored in sorted(reader.names(), key=_architecture.natural):
        name, converter, pattern = rename(stored)
        if name not in slots.first:
            unexpected += [stored] * (not _matches(stored, _COMPUTED, ignorable))
            continue
        if reader.scale_of(stored):
            coded[slots.first[name]] = stored
        if converter is not None:
            own = converters.get(name) or converters.setdefault(name, copy.deepcopy(converter))
            lazy = partial(_read_values, reader, stored, slots.tensors[slots.first[name]].dtype)
            own.add_tensor(name, stored, pattern, lazy)
        elif slots.first[name] not in slots.unsaved:
            found[name] = reader.read(stored)
    if unexpected:
        raise ValueError(f"the checkpoint has tensors that the model lacks: {some(unexpected)}")
    for name, converter in converters.items():
        try:
            made = converter.convert(name, model=model, config=model.config)
        except RuntimeError as error:
            raise ValueError(f"cannot assemble {name!r}: {first_line(error)}") from error
        found |= {key: each[0] if isinstance(each, list) else each for key, each in made.items()}

    values: dict[str, Tensor | Quantized] = {}
    for name, value in found.items():
        first = slots.first[name]
        if tuple(value.shape) != (shape := tuple(slots.tensors[first].shape)):
            raise ValueError(
                f"{name!r} is {tuple(value.shape)} in the checkpoint, and {shape} in the model"
            )
        if first in values and not torch.equal(_values(values[first]), _values(value)):
            raise ValueError(f"the model ties {name!r} to {first!r}; in the checkpoint they differ")
        values[first] = value
    optional = getattr(model, "_keys_to_ignore_on_load_missing", ())
    for name, tensor in slots.tensors.items():
        if name in slots.unsaved and tensor.is_meta and tensor.numel():
            raise ValueError(
                f"the buffer {name!r} is on 'meta', and in no checkpoint; use from_pretrained"
            )
    if missing := [
        name
        for name, tensor in slots.tensors.items()
        if name not in values and name not in slots.unsaved
        if tensor.is_meta or not _matches(name, optional)
    ]:
        raise ValueError(f"the checkpoint lacks tensors that the model needs: {some(missing)}")
    return values, coded


def _holding_codes(
    convertible: set[Module], slots: _Slots, values: dict[str, Any]
) -> dict[str, Quantized]:
    """The quantized values whose layers can run on them."""
    able = {x for x in convertible if isinstance(x, nn.Linear) or selection.is_native(x)}
    return {
        name: value
        for name, value in values.items()
        if isinstance(value, Quantized) and all(owner in able for owner, _ in slots.holders[name])
    }


def _as_weight(q: Quantized, recipe: Recipe, like: Tensor, device: torch.device) -> QuantizedTensor:
    """Its first copy keeps the checkpoint's codes. A recipe says how they are rewritten."""
    layout = q._layout
    for plan in recipe.plan(), _reading.recipe_for(q).plan():
        if plan.fprop is None:
            continue
        fitted = _reading.as_square(q, plan.fprop.rhs) or q
        if fitted._layout.first.storage() == plan.fprop.rhs.storage():
            q, layout = fitted, Layout.of_weight(plan, torch.is_grad_enabled())
            break
    stored = tuple(None if array is None else array.to(device) for array in q._stored)
    q = replace(q, _stored=stored, _spec=q._spec._replace(dtype=dtype_name(like.dtype)))
    return QuantizedTensor._wrap(recast(q, layout.adapted(device_capabilities(device)._fnuz)))


def _load(
    model: Module,
    reader: Reader,
    recipe: Recipe | None,
    dequantize: bool,
    emulate: bool,
    home: torch.device,
) -> None:
    """What is on "meta" goes to `home`. All that may fail comes before the first change."""
    slots = _Slots(model)
    for name, tensor in slots.tensors.items():
        if not is_known(tensor):
            raise UnsupportedError(f"{name!r} is a {type(tensor).__name__}; load before sharding")
    values, coded = _gather(model, slots, reader)
    devices = {name: home if x.is_meta else x.device for name, x in slots.tensors.items()}
    reasons = {} if dequantize else selection.choose(selection.names_in(model), ())
    convertible = {layer for layer, why in reasons.items() if why is None}
    held = _holding_codes(convertible, slots, values)
    widened = sorted(coded.keys() - held.keys())
    if widened and not dequantize:
        warnings.warn(
            f"these weights are held in high precision, since only linear layers that convert "
            f"takes can hold codes: {some(widened)}",
            ExportWarning,
            stacklevel=3,
        )
    stacked = set(filter(experts.is_stacked, convertible))
    stacks = [name for name in widened if slots.holders[name][0][0] in stacked]
    layers = {owner for name in (*held, *stacks) for owner, _ in slots.holders[name]}
    fresh: dict[str, Tensor] = {}
    if layers:
        if recipe is None and (bound := binding_of(model)):
            recipe, emulate = bound.recipe, emulate or bound.emulate
        samples: Any = held.values() or [reader.read(coded[stacks[0]])]
        recipe = recipe or Counter(map(_reading.recipe_for, samples)).most_common(1)[0][0]
        for device in {devices[name] for name in (*held, *stacks)}:
            device_capabilities(device).admit(Setting.of(recipe, emulate))
        for name in list(held):
            del values[name]
            fresh[name] = _as_weight(held.pop(name), recipe, slots.tensors[name], devices[name])
    for name in list(values):
        if (slot := slots.tensors[name]).is_meta or isinstance(slot, QuantizedTensor):
            fresh[name] = _values(values.pop(name)).to(devices[name], slot.dtype)

    if layers:
        convert(model, recipe, lambda name, layer: layer not in layers, emulate=emulate)
    with torch.no_grad():
        for name, value in values.items():
            slots.tensors[name].copy_(_values(value))
    for name, tensor in fresh.items():
        if isinstance(slots.tensors[name], Parameter):
            weights.install(slots.holders[name], tensor)
        else:
            for owner, key in slots.holders[name]:
                setattr(owner, key, tensor)
    for module in model.modules():
        if isinstance(module, Scaled):  # Its scales were fitted to other weights.
            module._reset_state(next(module.parameters()).device)


def _options(recipe: Recipe | str | None, dequantize: bool, emulate: bool) -> Recipe | None:
    check_flag("dequantize", dequantize)
    check_flag("emulate", emulate)
    if dequantize and (recipe is not None or emulate):
        raise ValueError("dequantize=True takes no recipe and no emulate; call convert afterwards")
    return None if recipe is None else named_recipe(recipe)


def load_checkpoint(
    model: _M,
    source: Location,
    recipe: Recipe | str | None = None,
    *,
    dequantize: bool = False,
    emulate: bool = False,
) -> _M:
    """Loads a quantized checkpoint into a model, and returns it. An error leaves it as it was.

    The layers that the checkpoint quantizes, and no others, are converted and hold its very codes.
    Experts that the model stacks are converted too, but hold the codes' values.
    Parameters stay the same objects; those on "meta" get the default device. Under
    `torch.no_grad()` a weight gets only its forward copy.

    Args:
        source: a folder, or a name on the Hugging Face Hub.
        recipe: the one to bind. By default, the model's own or else the checkpoint's.
        dequantize: loads high-precision weights instead, and converts nothing.
        emulate: allows a recipe that is not native on the model's GPU, which otherwise raises.
    """
    chosen, inner = _options(recipe, dequantize, emulate), _architecture.bare_model(model)
    home = resolve_device(None)
    if home.type == "meta":
        raise ValueError("weights cannot be loaded while the default device is 'meta'")
    _load(inner, Reader(Source(source)), chosen, dequantize, emulate, home)
    return model


@contextlib.contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Buffers stay real: some, such as rotary frequencies, are in no checkpoint."""
    thread = threading.get_ident()

    def hook(module: Module, name: str, parameter: Parameter) -> Any:
        if parameter.is_meta or threading.get_ident() != thread:
            return None
        return Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(hook):
        yield


def _stated_dtype(config: dict[str, Any]) -> torch.dtype:
    parts = (part for part in (config, config.get("text_config")) if isinstance(part, dict))
    stated = (str(part.get(key)) for part in parts for key in ("dtype", "torch_dtype"))
    return getattr(torch, next((name for name in stated if name in FLOAT_MAX), "bfloat16"))  # type: ignore[no-any-return]


def from_pretrained(
    source: Location,
    recipe: Recipe | str | None = None,
    *,
    dequantize: bool = False,
    dtype: torch.dtype | None = None,
    device: torch.device | str | int | None = None,
    emulate: bool = False,
    attn_implementation: str | None = None,
) -> Any:
    """Builds the Hugging Face model of a quantized checkpoint, in eval mode, and loads it.

    Its quantized linear layers are never in high precision. The other arguments are those of
    `load_checkpoint`.

    Args:
        dtype: of activations and unquantized weights. By default the config's, else bfloat16.
        device: by default, the GPU if there is one.
        attn_implementation: as in transformers.
    """
    chosen, home = _options(recipe, dequantize, emulate), resolve_device(device)
    if home.type == "meta":
        raise ValueError("device must be one that can hold the weights; got 'meta'")
    files = Source(source)
    reader, dtype = Reader(files), _stated_dtype(files.config) if dtype is None else dtype
    check_float("dtype", dtype_name(dtype))
    with _parameters_on_meta():
        model = _architecture.build(
            files.config, dtype=dtype, attn_implementation=attn_implementation
        )
    wide = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_floating_point() and _matches(name, wide):
            tensor.data = tensor.data.float()
    for buffer_name, buffer in model.named_buffers(remove_duplicate=False):
        path, _, key = buffer_name.rpartition(".")
        setattr(model.get_submodule(path), key, buffer.to(home))
    _load(model, reader, chosen, dequantize, emulate, home)
    model.name_or_path = model.config.name_or_path = str(source)
    if model.can_generate() and (path := files.folder / "generation_config.json").is_file():
        model.generation_config = type(model.generation_config).from_dict(read_json(path))
    return model.eval()
