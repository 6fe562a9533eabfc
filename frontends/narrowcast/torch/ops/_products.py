"""The operations with weights: the linear modules under the ops' names for things, and the bias."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Parameter

from narrowcast.torch import _functional, module
from narrowcast.torch._exchanges import REPLICATE, collective, exchange
from narrowcast.torch._host import HOST, dtype_name, resolve_device
from narrowcast.torch._layer_host import as_rows
from narrowcast.torch.module._arguments import resolve_dtype
from narrowcast.torch.module._parallel import Marked, Membership
from narrowcast.torch.module.base import Leaf
from narrowcast.torch.ops._builtin import Affine, Builtin, autocasts, group_or_world
from narrowcast.torch.ops.op import FusedOperation, FusibleOperation, OperationContext
from narrowcast.torch.tensor._tensor import plain
from narrowcast_core.checks import check_choice, check_defaults, check_size
from narrowcast_core.layers.parallel import COLUMN, ROW

_initialize = functools.partial(torch.nn.init.kaiming_uniform_, a=math.sqrt(5))


def differs(x: Tensor, weight: Tensor) -> bool:
    """Whether `x` must be converted before its product with this weight."""
    floating = isinstance(x, Tensor) and x.is_floating_point()
    return floating and x.dtype != weight.dtype and not autocasts(x)


def like(x: Tensor, weight: Tensor) -> Tensor:
    return plain(x).to(weight.dtype) if differs(x, weight) else x


class BasicLinear(Builtin, module.Linear):  # type: ignore[misc]
    """`x @ weight.T`, quantized inside `autocast`. The arguments are those of `Linear`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        tensor_parallel_mode: str | None = None,
        tensor_parallel_group: dist.ProcessGroup | None = None,
        sequence_parallel: bool = False,
        rng_state_tracker_function: Callable[[], Any] | None = None,
        accumulate_into_main_grad: bool = False,
        userbuffers_options: None = None,
        name: str | None = None,
    ) -> None:
        check_choice("tensor_parallel_mode", mode := tensor_parallel_mode, (None, COLUMN, ROW))
        check_defaults("BasicLinear", userbuffers_options=(userbuffers_options, None))
        group = mode and group_or_world("tensor_parallel_group", tensor_parallel_group)
        super().__init__(
            in_features,
            out_features,
            bias=False,
            init_method=_initialize,
            params_dtype=dtype,
            device=device,
            fuse_wgrad_accumulation=accumulate_into_main_grad,
            parallel_mode=mode,
            tp_group=group,
            sequence_parallel=sequence_parallel,
            get_rng_state_tracker=rng_state_tracker_function,
            name=name,
        )

    def _forward(self, x: Tensor, *extras: Any) -> Tensor:
        return module.Linear.forward(self, like(x, self.weight))  # type: ignore[no-any-return]

    def _saving(self, ctx: OperationContext, x: Tensor, *extras: Any) -> Any:
        y = super()._saving(ctx, x)
        ctx.save_for_backward(x, self.weight)
        return y


class Bias(Affine, Marked, Leaf):
    """Adds a vector along the last axis. With `tensor_parallel`, each rank has its part of it."""

    _across: Membership | None = None
    """The ranks that each add it to some of the rows, and so sum its gradient."""

    def __init__(
        self,
        size: int,
        *,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        tensor_parallel: bool = False,
        tensor_parallel_group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__()
        self.size = self.local_size = check_size("size", size)
        if tensor_parallel:
            ranks = Membership(group_or_world("tensor_parallel_group", tensor_parallel_group)).size
            if self.size % ranks:
                raise ValueError(f"size={size} must be a multiple of the group's {ranks} ranks")
            self.local_size, self._partition = self.size // ranks, {"bias": 0}
        where: Any = {"dtype": resolve_dtype(dtype), "device": resolve_device(device)}
        self.bias = Parameter(torch.zeros(self.local_size, **where))
        self._mark_parameters()

    def reset_parameters(self) -> None:
        """Zeros the bias. One that is still on "meta" gets the default device."""
        self._leave_meta()
        torch.nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return str(self.local_size)

    def _vector(self) -> Tensor:
        if (ranks := self._across) is None:
            return self.bias
        return exchange(self.bias, REPLICATE, *ranks.group)  # type: ignore[no-any-return]

    def _forward(self, x: Tensor, *extras: Any) -> Tensor:
        _functional.check_input(x, None, self.bias)
        if x.shape[-1] != self.local_size or not x.is_floating_point():
            raise ValueError(
                f"Bias needs floats whose last axis is {self.local_size}; "
                f"got a {x.dtype} tensor of shape {tuple(x.shape)}"
            )
        return plain(x) + self._vector().to(x.dtype)

    def _backward(self, ctx: OperationContext, g: Tensor, *more: Tensor) -> Sequence[Any]:
        db = HOST.column_sums(as_rows(g), dtype_name(self.bias.dtype))
        return g, db if self._across is None else collective("all_reduce", db, self._across.group)


class Linear(FusedOperation):
    """A `BasicLinear` and a `Bias`, which hold `weight` and `bias`.

    The weight starts as `torch.nn.Linear`'s does, and the bias at 0. Outside `torch.autocast`, the
    input is converted to the weight's dtype.

    Args:
        dtype, device: by default, torch's default dtype, and the GPU if there is one.
        tensor_parallel_mode: "column" splits the output features over `tensor_parallel_group`, by
            default all ranks. "row" splits the input features, and sums the ranks' outputs; its
            bias is whole, and is added once. The sizes that are given are those of the whole.
        sequence_parallel: a column op's input, and a row op's output, are split along their first
            axis.
        rng_state_tracker_function: returns the `CudaRNGStatesTracker` that draws the weight.
        accumulate_into_main_grad: adds the weight's gradient into `weight.main_grad`, not `.grad`.
        name: a label, which a `CustomRecipe` is told.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        product = BasicLinear(in_features, out_features, device=device, dtype=dtype, **options)
        ops: list[FusibleOperation] = [product]
        if bias:
            split: Any = {"tensor_parallel_group": product.tp_group}
            split["tensor_parallel"] = product.parallel_mode == COLUMN
            ops.append(vector := Bias(out_features, device=device, dtype=dtype, **split))
            if product.parallel_mode == ROW and product.sequence_parallel:
                vector._across = product._membership
        super().__init__(ops)

    @property
    def weight(self) -> Tensor:
        """That of its `BasicLinear`."""
        return self.basic_ops[0].weight  # type: ignore[no-any-return]

    @property
    def bias(self) -> Tensor | None:
        """That of its `Bias`, or None."""
        return self.basic_ops[1].bias if len(self.basic_ops) > 1 else None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" or (name == "bias" and len(self.basic_ops) > 1 and value is not None):
            setattr(self.basic_ops[int(name == "bias")], name, value)
        elif name != "bias":
            super().__setattr__(name, value)
        elif value is not None or len(self.basic_ops) > 1:
            raise ValueError("a Linear cannot gain or lose its bias; build another")

    def reset_parameters(self) -> None:
        """Initialises the parameters and scales. Those still on "meta" get the default device."""
        for op in self.basic_ops:
            op.reset_parameters()


class GroupedLinear(Builtin, module.GroupedLinear):  # type: ignore[misc]
    """A linear layer for each run of the input's rows. Its extra input has their lengths.

    The arguments are those of `Linear`, and of `narrowcast.torch.GroupedLinear`.
    """

    num_extra_inputs = 1

    def __init__(
        self,
        num_groups: int,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        rng_state_tracker_function: Callable[[], Any] | None = None,
        accumulate_into_main_grad: bool = False,
        single_grouped_weight: bool = False,
        single_grouped_bias: bool = False,
        delay_wgrad_compute: bool = False,
        scale_bias: bool = False,
        name: str | None = None,
    ) -> None:
        check_defaults("GroupedLinear", scale_bias=(scale_bias, False))
        super().__init__(
            num_groups,
            in_features,
            out_features,
            bias=bias,
            init_method=_initialize,
            params_dtype=dtype,
            device=device,
            single_grouped_weight=single_grouped_weight,
            single_grouped_bias=single_grouped_bias,
            fuse_wgrad_accumulation=accumulate_into_main_grad,
            get_rng_state_tracker=rng_state_tracker_function,
            delay_wgrad_compute=delay_wgrad_compute,
            name=name,
        )
        self.num_groups = self.num_gemms

    def _weights(self) -> list[Tensor]:
        return self._stack("weight", self.single_grouped_weight)

    def _forward(self, x: Tensor, *extras: Any) -> Tensor:
        return module.GroupedLinear.forward(self, like(x, self._weights()[0]), extras[0])  # type: ignore[no-any-return]
