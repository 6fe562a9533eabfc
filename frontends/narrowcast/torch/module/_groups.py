"""The parameters of a layer that has a product for each group of rows."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from narrowcast.torch._model_init import STORING
from narrowcast.torch.module.base import TransformerEngineBaseModule
from narrowcast_core.checks import UnsupportedError, check_integer
from narrowcast_core.ops.grouped.slabs import MAX_GROUPS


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

    def _first_row(self, product: int) -> int:
        stack, group = divmod(product, self.num_gemms)
        before, after = self._others
        return super()._first_row(stack * (before + self.num_gemms + after) + before + group)

    def _split(self) -> None:
        """The caller communicates, and each rank's shards have scales of their own."""
