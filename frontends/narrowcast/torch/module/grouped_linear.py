"""A linear layer for each expert, in one call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from narrowcast.torch import _grouped
from narrowcast.torch._host import resolve_device
from narrowcast.torch.module._arguments import check_compatibility, resolve_dtype
from narrowcast.torch.module._groups import Groups, check_groups
from narrowcast_core.checks import check_choice, check_defaults, check_size
from narrowcast_core.layers.parallel import COLUMN, ROW

__all__ = ["GroupedLinear"]


class GroupedLinear(Groups):
    """`num_gemms` linear layers, each on its own run of the input's rows, with its own scales.

    Args:
        return_bias: returns `(y, biases)`, with a list of the unadded biases.
        single_grouped_weight, single_grouped_bias: stores one `weight` `[num_gemms, out, in]`, or
            one `bias` `[num_gemms, out]`, in place of `weight0`, `weight1`, ... or `bias0`, ...
        parallel_mode: gives the weights the shapes of a rank's shards. The layer does not
            communicate: the caller gathers its input and sums its output.
        use_grouped_tensor: a hint, for Transformer Engine's choice of kernels.

    The other arguments are those of `Linear`.
    """

    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        return_bias: bool = False,
        init_method: Callable[[Tensor], Any] | None = None,
        params_dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        single_grouped_weight: bool = False,
        single_grouped_bias: bool = False,
        use_grouped_tensor: bool | None = None,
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
        check_choice("use_grouped_tensor", use_grouped_tensor, (None, False, True))
        where = resolve_device(device), resolve_dtype(params_dtype)
        groups, by_row = check_groups("num_gemms", num_gemms), parallel_mode == ROW
        super().__init__(*where, groups, bias, return_bias, fuse_wgrad_accumulation, name)
        self._delay_wgrad(delay_wgrad_compute)
        self._join(tp_group, tp_size, sequence_parallel, get_rng_state_tracker)
        self._set_mode(parallel_mode, {"ub_name": compatibility.pop("ub_name", None)})
        check_compatibility("GroupedLinear", compatibility)
        if by_row and self.tp_size > 1 and bias and not return_bias:
            raise ValueError(
                "with parallel_mode='row', the sum over the ranks would hold the bias "
                f"{self.tp_size} times; pass bias=False or return_bias=True"
            )
        self.num_gemms, self.parallel_mode = groups, parallel_mode
        self.rng_tracker_name = rng_tracker_name
        self.save_original_input = bool(save_original_input)
        self.single_grouped_weight = bool(single_grouped_weight)
        self.single_grouped_bias = single = bool(single_grouped_bias)
        self.in_features = (self._share if by_row else check_size)("in_features", in_features)
        rows = (self._share if parallel_mode == COLUMN else check_size)(
            "out_features", out_features
        )
        self.out_features = rows
        self._add_weights("weight", rows, self.in_features, init_method, int(by_row))
        for key in self._names("bias", single):
            self._add_bias(key, rows, not by_row)
        if single and self.use_bias:
            self._note_axis("bias", None if by_row else 1)
            self.bias = Parameter(self._empty(groups, rows))
        self._finish_building()

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return self._describe(f"num_gemms={self.num_gemms}, {sizes}")

    def _added(self) -> Tensor | None:
        if not self.use_bias or self.return_bias:
            return None
        biases = self._stack("bias", self.single_grouped_bias)
        return biases[0] if self.single_grouped_bias else torch.stack(biases)

    def forward(
        self,
        inp: Tensor,
        m_splits: Sequence[int] | Tensor,
        is_first_microbatch: bool | None = None,
        out: Tensor | None = None,
        dgrad_out: Tensor | None = None,
    ) -> Any:
        """`m_splits` has each group's count of rows, as a list or as a tensor.

        A tensor on the input's device is not read by the host. It may leave rows over at the end,
        which then count for nothing, and give zeros.
        """
        check_defaults("GroupedLinear", out=(out, None), dgrad_out=(dgrad_out, None))
        single = self.single_grouped_bias
        biases, added = self._stack("bias", single), self._added()
        weights, keep = self._stack("weight", self.single_grouped_weight), self.save_original_input
        y = _grouped.grouped(
            self, inp, m_splits, [weights], added, keep_input=keep, first=is_first_microbatch
        )
        if not self.return_bias:
            return y
        if single:
            biases = list(biases[0].unbind()) if self.use_bias else biases * self.num_gemms
        return y, [each.to(y.dtype) for each in biases]
