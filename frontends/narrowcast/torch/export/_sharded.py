"""A sharded model's tensors, gathered one at a time."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module

from narrowcast.torch.export._experts import Part
from narrowcast.torch.module._parallel import SplitLayer
from narrowcast.torch.tensor._tensor import is_quantized, local
from narrowcast_core.checks import UnsupportedError


class Gatherer:
    """Leaves the tensors of a model that is not sharded as they are."""

    def __init__(self, model: Module) -> None:
        for name, module in model.named_modules():
            if isinstance(module, SplitLayer) and module._mode and module.tp_size > 1:
                raise UnsupportedError(
                    f"{name!r} holds only its part of a weight that tp_group splits, which export "
                    "cannot join; split it with parallelize_module"
                )
        self._last: tuple[tuple[int, bool], Tensor] | None = None
        self._dtypes: dict[int, torch.dtype | None] = {}
        if any(getattr(module, "_is_fsdp_managed_module", False) for module in model.modules()):
            from torch.distributed.fsdp import FSDPModule

            from narrowcast.torch.distributed._gather import groups_in

            for module in model.modules():
                if isinstance(module, FSDPModule):
                    module.reshard()
            params = (param for group in groups_in(model) for param in group.fsdp_params)
            self._dtypes = {id(p.sharded_param): p.mp_policy.param_dtype for p in params}
        sharded = any(local(x) is not x for x in model.parameters())
        self.writes = not sharded or dist.get_rank() == 0
        """Whether this is the rank that saves."""

    def _part(self, part: Part, multiplied: bool) -> Tensor:
        """A stack is gathered once, for all its parts in a row."""
        key = id(part.stack), multiplied
        if self._last is None or self._last[0] != key:
            self._last = None
            self._last = key, (self.as_multiplied if multiplied else self.whole)(part.stack)
        return part.of(self._last[1])

    def whole(self, x: Tensor | Part) -> Tensor:
        if isinstance(x, Part):
            return self._part(x, False)
        self._last = None
        if local(x) is x:
            return x.detach()
        from narrowcast.torch._saving import sharded

        return sharded.gathered(x)

    def as_multiplied(self, weight: Tensor | Part) -> Tensor:
        """In the dtype that FSDP gives the layer, which is what it quantizes."""
        if isinstance(weight, Part):
            return self._part(weight, True)
        dtype = None if is_quantized(weight) else self._dtypes.get(id(weight))
        return self.whole(weight if dtype is None else weight.detach().to(dtype))
