"""A norm and a linear layer, fused."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from narrowcast.torch import _functional
from narrowcast.torch._host import resolve_device
from narrowcast.torch.module._arguments import check_compatibility, resolve_dtype
from narrowcast.torch.module._normed import Normed
from narrowcast.torch.module._projection import Projection
from narrowcast_core.checks import check_choice, check_defaults, check_size
from narrowcast_core.layers.parallel import COLUMN

__all__ = ["LayerNormLinear"]


class LayerNormLinear(Normed, Projection):
    """`Linear(norm(x))`. When quantized, the norm's output is never written in high precision.

    Args:
        eps: added to the variance.
        normalization: "LayerNorm", or "RMSNorm", whose `layer_norm_bias` is None.
        zero_centered_gamma: `layer_norm_weight` starts at 0, and 1 is added to it in use.
        return_layernorm_output: also returns the norm's output, last.
        return_layernorm_output_gathered: under sequence parallelism, with every rank's rows.
        parallel_mode: None or "column".

    The other arguments are those of `Linear`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        eps: float = 1e-5,
        *,
        normalization: str = "LayerNorm",
        zero_centered_gamma: bool = False,
        return_layernorm_output: bool = False,
        bias: bool = True,
        return_bias: bool = False,
        init_method: Callable[[Tensor], Any] | None = None,
        params_dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        parameters_split: Sequence[str] | Mapping[str, int] | None = None,
        fuse_wgrad_accumulation: bool = False,
        delay_wgrad_compute: bool = False,
        parallel_mode: str | None = None,
        tp_group: Any = None,
        tp_size: int = 1,
        sequence_parallel: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        return_layernorm_output_gathered: bool = False,
        name: str | None = None,
        **compatibility: Any,
    ) -> None:
        check_choice("after a norm, parallel_mode", parallel_mode, (None, COLUMN))
        where = resolve_device(device), resolve_dtype(params_dtype)
        super().__init__(*where, 1, bias, return_bias, fuse_wgrad_accumulation, name)
        self._delay_wgrad(delay_wgrad_compute)
        self._join(tp_group, tp_size, sequence_parallel, get_rng_state_tracker)
        self._set_mode(parallel_mode, compatibility)
        check_compatibility("LayerNormLinear", compatibility)
        self.return_layernorm_output_gathered = bool(return_layernorm_output_gathered)
        size = check_size("in_features", in_features)
        self._add_norm(size, eps, normalization, zero_centered_gamma, return_layernorm_output)
        self._add_product(in_features, out_features, parameters_split, init_method)
        self._finish_building()

    def forward(
        self,
        inp: Tensor,
        is_first_microbatch: bool | None = None,
        fp8_output: bool = False,
        fp8_grad: bool = False,
    ) -> Any:
        if fp8_grad:
            check_defaults("LayerNormLinear", fp8_grad=(fp8_grad, False))
        (x, norm, normed), (weights, biases) = self._start(inp), self._parts()
        added, unadded = (None, biases) if self.return_bias else (biases, None)
        out = _functional.dense(
            self, x, weights, added, norm, first=is_first_microbatch, split=self._split()
        )
        if fp8_output:
            out = _functional.quantized_output(self, out, self._split())
        return self._results(out, _functional.joined(unadded), self._returned(normed))
