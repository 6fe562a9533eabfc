"""A module's delayed-scaling state, and how that and its quantized weights are saved and loaded."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from narrowcast.torch import _amaxes
from narrowcast.torch._delayed import fresh_state
from narrowcast.torch._saving import preflight, scales, weights
from narrowcast.torch._tracing import is_tracing
from narrowcast.torch.tensor._tensor import QuantizedTensor, is_quantized, local
from narrowcast_core.numerics.delayed import PAST, TENSORS


def _fitted(state: Tensor, width: int, device: torch.device) -> Tensor:
    """Something may have moved the weights without going through `Module.to`."""
    state = _fresh_like(state, device) if state.is_meta else state.to(device, torch.float32)
    room = state.new_zeros(len(state), max(width - state.shape[1], 0))
    return torch.cat([state[:, :PAST], room, state[:, PAST:]], 1)  # The newest amaxes stay last.


def _fresh_like(state: Tensor, device: torch.device) -> Tensor:
    return fresh_state(device, len(state) // TENSORS)


class Unscaled:
    """A layer that has no scales, and yet follows the rules for its name."""

    _narrowcast_name: str | None = None


class Scaled(torch.nn.Module):
    """A mixin. The state is one fp32 tensor, with three rows for each of the module's products.

    It is saved under `_extra_state`, the key that Transformer Engine's users already filter on, and
    a state dict may lack it. It is no buffer, or DDP would send rank 0's before every pass.
    """

    _scaling: Tensor
    _narrowcast_name: str | None = None
    """Its path in the model, once `convert` or `name_layers` has told it."""
    _is_fsdp_managed_module = False
    _is_grouped = False
    _postponed: Any = None
    """With `delay_wgrad_compute`, a `Queue`."""
    _others = 0, 0
    """For a rank's share of the experts: how many come before and after it in the state."""
    _awaited: frozenset[str] = frozenset()
    """The weights that the loaded scales came without."""
    _output_placement: Any = None
    """For a layer that DTensor splits by rows: the one that its output is going to be given."""

    def _add_state(self, device: torch.device, products: int = 1) -> None:
        self._scaling = fresh_state(device, products)
        _amaxes.register(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        _amaxes.register(self)

    def _first_row(self, product: int) -> int:
        return TENSORS * product

    def _reset_state(self, device: torch.device) -> None:
        """In place where it can be, since a CUDA graph holds the address."""
        own, fresh = self._scaling, _fresh_like(self._scaling, device)
        if (own.device, own.dtype, own.shape) == (fresh.device, fresh.dtype, fresh.shape):
            own.copy_(fresh)
        else:
            self._scaling = fresh

    def _state(self, width: int, device: torch.device) -> Tensor:
        """The state, made to hold `width` columns on `device` if it does not yet."""
        state = self._scaling
        if state.device != device or state.dtype is not torch.float32 or state.shape[1] < width:
            if is_tracing():
                self._scaling = _fitted(state, width, device)
            else:
                with torch.inference_mode(False):
                    self._scaling = _fitted(state, width, device)
            return self._scaling
        return state

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The state follows the module's device, but not its dtype, and is never left empty."""
        state = self._scaling
        device = fn(state.new_empty(0)).device
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._scaling = _fresh_like(state, device) if state.is_meta else state.to(device)
        return self

    def get_extra_state(self) -> Tensor:
        """The delayed-scaling state itself, not a copy."""
        return self._scaling

    def set_extra_state(self, state: Any) -> None:
        """Loads a delayed-scaling state, ours or Transformer Engine's."""
        own = self._scaling
        state = scales.read(scales.KEY, state, len(own), self._is_grouped)
        if state is None:
            self._reset_state(own.device)
        elif state.shape == own.shape and not own.is_meta:
            own.copy_(state.detach())
        else:
            with torch.inference_mode(False):
                device = state.device if own.is_meta else own.device
                self._scaling = state.detach().to(device, torch.float32, copy=True)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            destination[prefix + scales.KEY] = scales.Entry.of(self._scaling)
        for name, weight in self._parameters.items():
            if is_quantized(weight) and not keep_vars:
                destination.update(weights.entries(prefix + name, weight))

    def _read_entries(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Checks its own entries, and joins those of each quantized weight into one tensor."""
        for name, own in self._parameters.items():
            if own is not None and own.is_floating_point():
                preflight.fetch_strays(state_dict, prefix + name)
                weights.join_for(state_dict, prefix + name, own)
        if (key := prefix + scales.KEY) in state_dict:
            scales.read(key, state_dict[key], len(self._scaling), self._is_grouped)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list[str],
        *rest: Any,
    ) -> None:
        preflight.check_running_load(state_dict, prefix)
        given: dict[str, Tensor] = {}
        arrived = set(state_dict)

        def prepare(*_: Any) -> None:
            self._read_entries(state_dict, prefix)
            own = preflight.own_tensors(self, prefix)
            preflight.compare(self, own, state_dict, strict=False)
            given.update((key, state_dict[key]) for key in own if key in state_dict)
            if metadata.get("assign_to_params_buffers"):
                state_dict.update((key, weights.to_assign(own[key], given[key])) for key in given)

        hooks: dict[Any, Any] = self._load_state_dict_pre_hooks
        hooks[prepare] = prepare  # As the last hook, it sees what the user's have renamed.
        try:
            super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, *rest)
        finally:
            del hooks[prepare]
        for key, weight in preflight.own_tensors(self, prefix).items():
            if not isinstance(held := local(weight), QuantizedTensor):
                continue
            if key in missing:
                missing.extend(sorted(weights.entries(key, weight).keys() - arrived - {key}))
            elif key in given and held._initial and not is_quantized(given[key]):
                held._keep_initial(local(given[key]).to(weight.dtype))
        self._follow_weights(state_dict, prefix, metadata)
        if prefix + scales.KEY in missing:
            missing.remove(prefix + scales.KEY)

    def _follow_weights(self, state_dict: dict[str, Any], prefix: str, metadata: Any) -> None:
        """Scales belong to the weights that they were fitted to, and `assign=True` may move those.

        The weights may be those of modules inside, which are loaded later, or lie in later shards.
        """
        names = [name for name, x in self.named_parameters() if "weight" in name or x.dim() > 2]
        loaded = {name: state_dict[prefix + name] for name in names if prefix + name in state_dict}
        if prefix + scales.KEY in state_dict:
            self._awaited = frozenset(names)
        stale = loaded.keys() - self._awaited
        self._awaited = self._awaited.difference(loaded)
        first = next(iter(loaded.values()), None)
        moves = isinstance(first, Tensor) and metadata.get("assign_to_params_buffers")
        device = (first if moves else next(self.parameters())).device  # type: ignore[union-attr]
        if self._scaling.is_meta or stale:
            self._reset_state(device)
        elif moves and device.type != "meta":
            self._state(0, device)
