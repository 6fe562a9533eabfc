"""Memory that is not to be offloaded. It is known by its storage, so views are covered too."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

_marked: weakref.WeakSet[Any] = weakref.WeakSet()


def plain_parts(x: Any) -> Iterator[Tensor]:
    """The tensors that have its memory: itself, or those that it wraps."""
    if hasattr(x, "__tensor_flatten__"):
        for name in x.__tensor_flatten__()[0]:
            yield from plain_parts(getattr(x, name))
    elif isinstance(x, Tensor):
        yield x


def keep(tensors: Iterable[Tensor | None]) -> None:
    _marked.update(part.untyped_storage() for x in tensors for part in plain_parts(x))


def keep_weights(codes: Iterable[Tensor | None]) -> None:
    """Those of weights that outlive a call, if what autograd saves is now going to a hook."""
    if torch._C._autograd._top_saved_tensors_default_hooks(True):
        keep(codes)


def is_kept(x: Tensor) -> bool:
    whole = x if x._base is None else x._base
    return isinstance(whole, torch.nn.Parameter) or x.untyped_storage() in _marked
