"""Layers' names: their own or, failing that, their paths in a model."""

from typing import Any, TypeVar

import torch
from torch.nn import Module

from narrowcast.torch import _context
from narrowcast.torch._wrappers import own_name, unwrapped
from narrowcast.torch.module._scaled import Scaled, Unscaled
from narrowcast_core.rules import needs_name

_M = TypeVar("_M", bound=Module)


def name_layers(model: _M) -> _M:
    """Names each layer that was given no `name` by its path in `model`, and returns the model."""
    for path, layer in layers_in(model, Scaled | Unscaled):
        layer._narrowcast_name = path
    return model


def layers_in(model: Module, kind: Any = Scaled) -> list[tuple[str, Scaled]]:
    """The paths leave out the wrappers of DDP, checkpoints and `torch.compile`."""
    modules = unwrapped(model).named_modules()
    return [(own_name(path), layer) for path, layer in modules if isinstance(layer, kind)]


def product_names(layer: Scaled) -> tuple[str, ...]:
    return tuple(dict.fromkeys(layer._product_names().values()))  # type: ignore[operator]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def needs_names(key: str) -> bool:
    return needs_name(_context.SETTINGS[key])


def is_named(layer: Scaled) -> bool:
    return layer._narrowcast_name is not None or bool(getattr(layer, "name", None))
