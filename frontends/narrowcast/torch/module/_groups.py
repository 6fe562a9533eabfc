"""The parameters of a layer that has a product for each group of rows."""

import string
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from narrowcast.torch._model_init import STORING
from narrowcast.torch.module.base import TransformerEngineBaseModule
from narrowcast_core.checks import UnsupportedError, check_integer
from narrowcast_core.ops.grouped.slabs import MAX_GROUPS

_PLAIN = torch.float32, torch.bfloat16, torch.float16


def check_groups(name: str, groups: object) -> int:
    return check_integer(name, groups, 1, MAX_GROUPS)


class Groups(TransformerEngineBaseModule):
    """A stack is one parameter with a leading axis, or one for each group: `weight0`, `weight1`."""

    num_gemms: int
    single_grouped_weight: bool
    _is_grouped = True

    def _names(self, name: str, single: bool) -> list[str]:
        first = self._others[0]
        return [name] if single else [f"{name}{first + i}" for i in range(self.num_gemms)]

    def _stack(self, name: str, single: bool) -> list[Tensor]:
        return [getattr(self, key) for key in self._names(name, single)]

    def _add_weights(
        self,
        name: str,
        rows: int,
        cols: int,
        init_method: Callable[[Tensor], Any] | None,
        axis: int,
    ) -> None:
        single = self.single_grouped_weight
        if single and STORING.get():
            raise UnsupportedError(
                "quantized weights have scales for each group, and so are stored one by one; "
                "inside quantized_model_init, leave single_grouped_weight=False"
            )
        for key in self._names(name, single):
            self._add_weight(key, rows, cols, init_method, axis + single)
        if single:
            self.register_parameter(name, Parameter(self._empty(self.num_gemms, rows, cols)))

    def _read_entries(self, state_dict: dict[str, Any], prefix: str) -> None:
        """High-precision values load from either form of a stack."""
        for name in dict.fromkeys(key.rstrip(string.digits) for key in self._parameters):
            whole, parts = prefix + name, [prefix + key for key in self._names(name, False)]
            if name in self._parameters:
                given = [state_dict.get(key) for key in parts]
                plain = [x for x in given if isinstance(x, Tensor) and x.dtype in _PLAIN]
                if len(plain) == len(parts) and len({x.shape for x in plain}) == 1:
                    state_dict.setdefault(
                        whole, torch.stack([state_dict.pop(key) for key in parts])
                    )
            elif isinstance(stack := state_dict.get(whole), Tensor) and stack.dim() > 1:
                before, after = self._others
                if len(stack) == before + self.num_gemms + after:
                    state_dict.update(zip(parts, state_dict.pop(whole)[before:], strict=False))
        super()._read_entries(state_dict, prefix)

    def _first_row(self, product: int) -> int:
        stack, group = divmod(product, self.num_gemms)
        before, after = self._others
        return super()._first_row(stack * (before + self.num_gemms + after) + before + group)

    def _split(self) -> None:
        """The caller communicates, and each rank's shards have scales of their own."""
