"""A two-layer perceptron for each expert, fused."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from narrowcast.torch import _grouped
from narrowcast.torch._host import resolve_device
from narrowcast.torch.module._arguments import resolve_dtype
from narrowcast.torch.module._groups import Groups, check_groups
from narrowcast_core.checks import check_size
from narrowcast_core.numerics import activations

__all__ = ["GroupedMLP"]


class GroupedMLP(Groups):
    """`fc2(activation(fc1(x)) * probs)` for each expert's rows, with no biases.

    When quantized, the activation's output is never written in high precision. The parameters are
    `fc1_weight0`, ... and `fc2_weight0`, ...; or, with `single_grouped_weight`, `fc1_weight` and
    `fc2_weight`. The other arguments are those of `LayerNormMLP`.
    """

    def __init__(
        self,
        num_gemms: int,
        hidden_size: int,
        ffn_hidden_size: int,
        *,
        activation: str = "swiglu",
        activation_params: Mapping[str, float] | None = None,
        init_method: Callable[[Tensor], Any] | None = None,
        output_layer_init_method: Callable[[Tensor], Any] | None = None,
        params_dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        single_grouped_weight: bool = False,
        fuse_wgrad_accumulation: bool = False,
        name: str | None = None,
    ) -> None:
        where = resolve_device(device), resolve_dtype(params_dtype)
        groups = check_groups("num_gemms", num_gemms)
        products = 2 * (groups + sum(self._others))
        super().__init__(*where, products, False, False, fuse_wgrad_accumulation, name)
        self.num_gemms, self.single_grouped_weight = groups, bool(single_grouped_weight)
        self.hidden_size = outer = check_size("hidden_size", hidden_size)
        self.ffn_hidden_size = inner = check_size("ffn_hidden_size", ffn_hidden_size)
        wide = inner * activations.from_name(activation, activation_params).branches
        self.activation = activation
        self._activation_params = tuple(sorted((activation_params or {}).items()))
        self._add_weights("fc1_weight", wide, outer, init_method, 0)
        self._add_weights("fc2_weight", outer, inner, output_layer_init_method, 1)
        self._finish_building()

    def _product_name(self, weight: str) -> str:
        return ".".join(filter(None, (super()._product_name(weight), weight.partition("_")[0])))

    def extra_repr(self) -> str:
        sizes = f"hidden_size={self.hidden_size}, ffn_hidden_size={self.ffn_hidden_size}"
        return self._describe(
            f"num_gemms={self.num_gemms}, {sizes}, activation={self.activation!r}"
        )

    def forward(
        self,
        inp: Tensor,
        m_splits: Sequence[int] | Tensor,
        probs: Tensor | None = None,
        is_first_microbatch: bool | None = None,
    ) -> Tensor:
        """`m_splits` is as for `GroupedLinear`. `probs` has each row's routing probability."""
        single = self.single_grouped_weight
        weights = [self._stack("fc1_weight", single), self._stack("fc2_weight", single)]
        activation = self.activation, self._activation_params
        return _grouped.grouped(
            self, inp, m_splits, weights, None, probs, activation, first=is_first_microbatch
        )
