"""Memory that is not to be offloaded. It is known by its storage, so views are covered too."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_marked: weakref.WeakSet[Any] = weakref.WeakSet()


def keep(tensors: Iterable[Tensor | None]) -> None:
    for x in tensors:
        if hasattr(x, "__tensor_flatten__"):
            keep(getattr(x, name) for name in x.__tensor_flatten__()[0])  # type: ignore[union-attr]
        elif isinstance(x, Tensor):
            _marked.add(x.untyped_storage())


def keep_weights(codes: Iterable[Tensor | None]) -> None:
    """Those of weights that outlive a call, if what autograd saves is now going to a hook."""
    if torch._C._autograd._top_saved_tensors_default_hooks(True):
        keep(codes)


def is_kept(x: Tensor) -> bool:
    whole = x if x._base is None else x._base
    return isinstance(whole, torch.nn.Parameter) or x.untyped_storage() in _marked
