"""The linear layer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from narrowcast.torch import _functional
from narrowcast.torch._host import resolve_device
from narrowcast.torch.module._arguments import check_compatibility, resolve_dtype
from narrowcast.torch.module._projection import Projection
from narrowcast_core.checks import check_choice, check_defaults
from narrowcast_core.layers.parallel import COLUMN, ROW

__all__ = ["Linear"]


class Linear(Projection):
    """`y = x @ weight.T + bias`, quantized inside `autocast` and in high precision outside it.

    Args:
        in_features, out_features: any sizes; what the hardware needs is padded inside.
        bias: without one, the attribute `bias` is an empty tensor.
        return_bias: returns `(y, bias)` with the bias unadded, for the caller to fuse.
        init_method: fills a weight in place; by default, normally with a deviation of 0.023.
        params_dtype: by default, torch's default dtype.
        device: by default, the GPU if there is one. On "meta", call `reset_parameters` later.
        parameters_split: names, or a dict of name to rows. The layer then has `<name>_weight` and
            `<name>_bias` for each, stacked by rows.
        fuse_wgrad_accumulation: adds the weight's gradient into `weight.main_grad`, not `.grad`.
        delay_wgrad_compute: backward leaves the weight's gradient for `backward_dw()`.
        save_original_input: saves the input instead of its codes, for when it is kept anyway.
        parallel_mode: "column" splits the output features over `tp_group`. "row" splits the input
            features, and sums the ranks' outputs. The sizes that are given are those of the whole.
        tp_size: stands for `tp_group` until `set_tensor_parallel_group`.
        sequence_parallel: a column layer's input, and a row layer's output, are split along their
            first axis. See `distributed.sum_sequence_parallel_grads`.
        get_rng_state_tracker: returns the `CudaRNGStatesTracker` whose stream, `rng_tracker_name`
            or its default one, the weight is drawn from.
        name: a label, shown in `repr`.
        **compatibility: the `ub_` arguments, which overlap communication with the products; and
            Transformer Engine's others, at their defaults.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        return_bias: bool = False,
        init_method: Callable[[Tensor], Any] | None = None,
        params_dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        parameters_split: Sequence[str] | Mapping[str, int] | None = None,
        fuse_wgrad_accumulation: bool = False,
        delay_wgrad_compute: bool = False,
        save_original_input: bool = False,
        parallel_mode: str | None = None,
        tp_group: Any = None,
        tp_size: int = 1,
        sequence_parallel: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
        name: str | None = None,
        **compatibility: Any,
    ) -> None:
        check_choice("parallel_mode", parallel_mode, (None, COLUMN, ROW))
        where = resolve_device(device), resolve_dtype(params_dtype)
        super().__init__(*where, 1, bias, return_bias, fuse_wgrad_accumulation, name)
        self._delay_wgrad(delay_wgrad_compute)
        self._join(tp_group, tp_size, sequence_parallel, get_rng_state_tracker)
        self._set_mode(parallel_mode, compatibility)
        check_compatibility("Linear", compatibility)
        self.rng_tracker_name = rng_tracker_name
        self.save_original_input = bool(save_original_input)
        self._add_product(in_features, out_features, parameters_split, init_method)
        self._finish_building()

    def forward(
        self,
        inp: Tensor,
        is_first_microbatch: bool | None = None,
        fp8_output: bool = False,
        fp8_grad: bool = False,
    ) -> Any:
        """`is_first_microbatch`: True quantizes the weight and keeps it, False reuses that, and
        None quantizes it on every call. With fused accumulation, True overwrites `main_grad`.

        `fp8_output`: inside `autocast`, gives a `QuantizedTensor`, ready for the next layer.
        """
        if fp8_grad:
            check_defaults("Linear", fp8_grad=(fp8_grad, False))
        weights, biases = self._parts()
        added, keep = None if self.return_bias else biases, self.save_original_input
        out = _functional.dense(
            self,
            inp,
            weights,
            added,
            keep_input=keep,
            first=is_first_microbatch,
            split=self._split(),
        )
        if fp8_output:
            out = _functional.quantized_output(self, out, self._split())
        return self._results(out, _functional.joined(biases)) if self.return_bias else out
