"""The parameters of a layer with one product."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from narrowcast.torch.module._arguments import resolve_parts
from narrowcast.torch.module.base import TransformerEngineBaseModule
from narrowcast_core.checks import check_size
from narrowcast_core.layers.parallel import COLUMN, ROW


class Projection(TransformerEngineBaseModule):
    weight: Tensor
    bias: Tensor

    def _add_product(
        self,
        in_features: int,
        out_features: int,
        parameters_split: Sequence[str] | Mapping[str, int] | None,
        init_method: Callable[[Tensor], Any] | None,
    ) -> None:
        self.parallel_mode, by_row = self._mode, self._mode == ROW
        self.in_features = (self._share if by_row else check_size)("in_features", in_features)
        parts = resolve_parts(parameters_split, check_size("out_features", out_features))
        if self._mode == COLUMN:
            label = "the rows of each part of parameters_split" if len(parts) > 1 else ""
            parts = {key: self._share(label or "out_features", n) for key, n in parts.items()}
        self.out_features = sum(parts.values())
        if self.fuse_wgrad_accumulation and len(parts) > 1:
            raise ValueError(
                f"fuse_wgrad_accumulation=True needs one weight; "
                f"drop parameters_split={parameters_split!r}"
            )
        self.weight_names = [f"{prefix}weight" for prefix in parts]
        self.bias_names = [f"{prefix}bias" for prefix in parts]
        for key, rows in zip(self.weight_names, parts.values(), strict=True):
            self._add_weight(key, rows, self.in_features, init_method, int(by_row))
        for key, rows in zip(self.bias_names, parts.values(), strict=True):
            self._add_bias(key, rows, not by_row)

    def _parts(self) -> tuple[list[Tensor], list[Tensor] | None]:
        """Of the weight and of the bias."""
        weights = [getattr(self, name) for name in self.weight_names]
        return weights, [getattr(self, name) for name in self.bias_names] if self.use_bias else None

    def extra_repr(self) -> str:
        return self._describe(f"in_features={self.in_features}, out_features={self.out_features}")
