"""What the layers share."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from narrowcast.torch import _context
from narrowcast.torch._delayed import Region
from narrowcast.torch._host import default_device
from narrowcast.torch.module._scaled import Scaled
from narrowcast_core.host import Arrays

__all__ = ["TransformerEngineBaseModule"]


def _eager_region() -> Region | None:
    return None if torch.compiler.is_compiling() else _context.current().region


class Leaf(torch.nn.Module):
    """A layer that can be built on the meta device, and can load Transformer Engine's keys."""

    def _leave_meta(self) -> None:
        """Gives the default device's memory to what has none, keeping ties and attributes."""
        for tensor in *self.parameters(recurse=False), *self.buffers(recurse=False):
            if tensor.is_meta:
                real = torch.empty_like(tensor, device=default_device())
                if isinstance(tensor, torch.nn.Parameter):
                    real = torch.nn.Parameter(real, tensor.requires_grad)
                real.__dict__.update(tensor.__dict__)
                torch.utils.swap_tensors(tensor, real)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Transformer Engine saves an `_extra_state` even for layers that have no scales."""
        if not isinstance(self, Scaled):
            state_dict.pop(f"{prefix}_extra_state", None)  # From `load_state_dict`'s own copy.
        super()._load_from_state_dict(state_dict, prefix, *rest)


class TransformerEngineBaseModule(Scaled, Leaf):
    """The base of the quantized layers, under the name that scripts test for with `isinstance`."""

    def __init__(self, device: torch.device, products: int = 1) -> None:
        super().__init__()
        self._add_state(device, products)
        self._cached: tuple[str, Arrays] | None = None

    def _reset_state(self, device: torch.device) -> None:
        super()._reset_state(device)
        self._cached = None

    def _cached_weight(self, key: str | None, first: bool | None) -> Arrays | None:
        """The codes to reuse, if any. A replay gets those of its original, and changes nothing."""
        kept = self._cached
        if kept is None and first is None:
            return None
        reusable = kept[1] if kept and kept[0] == key and first is not None and not first else None
        if not _context.replaying:
            if kept and reusable is None:
                self._cached = None  # The weight may have moved since.
        elif first is not None and (region := _eager_region()):
            return region.weights.get(id(self), reusable)
        return reusable

    def _keep_weight(self, key: str, codes: Arrays) -> None:
        if not _context.replaying:
            if self._cached is None:
                self._cached = key, codes
            if region := _eager_region():
                region.weights[id(self)] = codes

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._cached = None
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        self._cached = None
        super()._load_from_state_dict(*arguments)
