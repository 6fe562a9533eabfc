"""What a layer keeps from one microbatch to the next: its weights' codes, and their gradients."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from narrowcast.torch import _checkpoints, _context
from narrowcast.torch._accumulation import TICKET, main_grad_of
from narrowcast.torch._delayed import Region
from narrowcast.torch._tracing import is_tracing
from narrowcast.torch.module._scaled import Scaled
from narrowcast_core.host import Arrays


def _eager_region() -> Region | None:
    return None if is_tracing() else _context.current().region


def _accumulation(weight: Tensor | None, first: bool | None) -> tuple[Any, ...] | None:
    """The fields of `Accumulation`."""
    if weight is None or not weight.requires_grad:
        return None
    compiling, training = is_tracing(), torch.is_grad_enabled()
    main_grad, placeholder = None, hasattr(weight, "grad_added_to_main_grad")
    if compiling and training:
        main_grad = main_grad_of(weight)
        if placeholder:
            weight.grad_added_to_main_grad = True  # type: ignore[attr-defined]
    buffer = getattr(weight, "main_grad", None) if first and not _context.replaying else None
    if buffer is not None and (training or (not compiling and _checkpoints.will_replay())):
        buffer.narrowcast_stale = True
    return main_grad, bool(first or getattr(weight, "overwrite_main_grad", False)), placeholder


class Microbatched(Scaled):
    """A mixin, for `is_first_microbatch` and `fuse_wgrad_accumulation`."""

    fuse_wgrad_accumulation: bool
    _cached: tuple[str, Arrays] | None

    def _begin(
        self, key: str | None, first: bool | None, *weights: Tensor | None
    ) -> tuple[tuple[Any, ...] | None, Tensor | None, Arrays | None]:
        """Where the weights' gradients go, the ticket that a compiled call needs, and any codes."""
        if first not in (None, False, True):
            raise ValueError(f"is_first_microbatch must be None, True or False; got {first!r}")
        accumulations, ticket = None, None
        if self.fuse_wgrad_accumulation:
            found = tuple([_accumulation(weight, first) for weight in weights])
            if any(each is not None for each in found):
                accumulations = found
                if is_tracing() and torch.is_grad_enabled():
                    ticket = TICKET
        return accumulations, ticket, self._cached_weights(key, first)

    def _cached_weights(self, key: str | None, first: bool | None) -> Arrays | None:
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

    def _keep_weights(self, key: str, codes: Arrays) -> None:
        if not _context.replaying:
            if self._cached is None:
                self._cached = key, codes
            if region := _eager_region():
                region.weights[id(self)] = codes

    def __getstate__(self) -> dict[str, Any]:
        """A copy quantizes its weights for itself. `pickle` could not load the FP8 codes."""
        return {**super().__getstate__(), "_cached": None}  # type: ignore[no-untyped-call]

    def _reset_state(self, device: torch.device) -> None:
        super()._reset_state(device)
        self._cached = None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._cached = None
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        self._cached = None
        super()._load_from_state_dict(*arguments)
