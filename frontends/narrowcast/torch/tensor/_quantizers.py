"""Transformer Engine's quantizers. Each is a way to write a pair of Casts."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from narrowcast.torch._checks import check_tensors
from narrowcast.torch._collectives import as_group
from narrowcast.torch._host import device_capabilities, dtype_name, resolve_device
from narrowcast.torch._tracing import is_tracing
from narrowcast.torch.tensor._kinds import FORMATS, DType
from narrowcast.torch.tensor._storage import quantize_values
from narrowcast.torch.tensor._tensor import QuantizedTensor, quantize
from narrowcast_core.cast import Cast
from narrowcast_core.checks import check_choice, check_flag
from narrowcast_core.collectives import Group
from narrowcast_core.custom import CastPair
from narrowcast_core.host import check_float
from narrowcast_core.layout import Layout

_FP8 = DType.kFloat8E4M3, DType.kFloat8E5M2
_PAIRS: dict[str, tuple[Cast, Cast]] = {}
"""By a name, which a compiled graph can hold."""


@functools.lru_cache(maxsize=256)
def _layout(pair: str, rowwise: bool, columnwise: bool, fnuz: bool) -> Layout:
    rows, cols = _PAIRS[pair]
    if not rowwise and not columnwise:
        raise ValueError("a quantizer needs rowwise=True, columnwise=True or both")
    layout = Layout.of(rows, cols if columnwise else None) if rowwise else Layout(cols, None, True)
    return layout.adapted(True) if fnuz else layout


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _quantize(
    x: Tensor,
    how: tuple[str, bool, bool],
    multiplier: Tensor | None,
    dtype: torch.dtype | None,
    group: tuple[str, int] | None,
) -> Tensor:
    layout = _layout(*how, device_capabilities(x.device)._fnuz)
    return quantize(x, layout, multiplier, dtype, group and Group(group[0], int(group[1])))


def _format(name: str, value: DType, choices: Sequence[DType]) -> str:
    check_choice(name, value, choices)
    return FORMATS[value]


def _check_tensor(tensor: Tensor) -> None:
    check_tensors(tensor=tensor)
    check_float("the tensor to quantize", dtype_name(tensor.dtype))


class Quantizer(CastPair):
    """Makes a `QuantizedTensor`. As in a recipe, FP8 becomes FNUZ on a chip that multiplies that.

    Args:
        cast: of the rowwise copy, which the forward product reads.
        columnwise_cast: of the copy of the transpose, which backward reads; by default, `cast`.
        rowwise, columnwise: which copies to make. Where blocks are square, one serves as both.
    """

    with_amax_reduction = False
    amax_reduction_group: Any = None

    def __init__(
        self,
        cast: Cast,
        columnwise_cast: Cast | None = None,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
    ) -> None:
        pair = cast, cast if columnwise_cast is None else columnwise_cast
        if not all(isinstance(each, Cast) for each in pair):
            raise TypeError(f"a Quantizer takes narrowcast.Cast values; got {pair!r}")
        self._pair = repr(pair)
        _PAIRS[self._pair] = self._casts = pair
        self.rowwise_usage = self.columnwise_usage = True
        self.set_usage(rowwise, columnwise)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _PAIRS[self._pair] = self._casts

    def __repr__(self) -> str:
        usage = f"rowwise={self.rowwise_usage}, columnwise={self.columnwise_usage}"
        return f"{type(self).__name__}({self._casts[0]}, {usage})"

    def set_usage(self, rowwise: bool | None = None, columnwise: bool | None = None) -> None:
        """Chooses which copies to make from now on. None changes nothing."""
        for name, value in ("rowwise", rowwise), ("columnwise", columnwise):
            if value is not None:
                check_flag(name, value)
                setattr(self, f"{name}_usage", value)

    def copy(self) -> Self:
        """One whose usage can be set apart. It shares any `scale` and `amax`."""
        return copy.copy(self)

    def _reduce_over(self, wanted: bool, group: Any) -> None:
        check_flag("with_amax_reduction", wanted)
        if group is not None:
            as_group(group)
        self.with_amax_reduction, self.amax_reduction_group = wanted, group

    def _group(self) -> Group | None:
        """Scripts set both attributes after building a quantizer."""
        if not self.with_amax_reduction:
            return None
        if any(cast.amax_block != (0, 0) for cast in self._casts):
            raise ValueError(f"{self} fits no scale to a whole tensor; drop with_amax_reduction")
        if self.amax_reduction_group is None and not torch.distributed.is_initialized():
            raise RuntimeError("with_amax_reduction=True needs init_process_group to come first")
        group: Any = self.amax_reduction_group or torch.distributed.group.WORLD
        return as_group(group)

    def _multiplier(self, tensor: Tensor) -> Tensor | None:
        """What `tensor` is to be multiplied by, if that is not fitted to it."""
        return None

    def _adopt(self, made: QuantizedTensor) -> QuantizedTensor:
        return made

    def __call__(self, tensor: Tensor) -> QuantizedTensor:
        return self.quantize(tensor)

    def quantize(
        self,
        tensor: Tensor,
        *,
        out: QuantizedTensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> QuantizedTensor:
        """The gradient passes straight through. `dtype` is the one that the result says it has."""
        if out is not None:
            if dtype not in (None, getattr(out, "dtype", None)):
                raise ValueError(f"dtype={dtype} is not that of out; give one or the other")
            return self.update_quantized(tensor, out)
        _check_tensor(tensor)
        if dtype is not None:
            check_float("the quantized tensor", dtype_name(dtype))
        how = self._pair, self.rowwise_usage, self.columnwise_usage
        group = self._group()
        made = _quantize(tensor, how, self._multiplier(tensor), dtype, group and tuple(group))
        return self._adopt(made)

    def update_quantized(self, src: Tensor, dst: QuantizedTensor) -> QuantizedTensor:
        """Quantizes `src` into the copies that `dst` has."""
        _check_tensor(src)
        if not isinstance(dst, QuantizedTensor) or dst._window or dst.shape != src.shape:
            raise ValueError(
                f"the destination must be a whole QuantizedTensor of shape {tuple(src.shape)}"
            )
        held = dst._layout
        rows, cols = self._casts[:: -1 if held.transposed else 1]
        fnuz = held.first.element.fnuz
        layout = Layout(rows, held.second and cols, held.transposed).adapted(fnuz)
        if [c.storage() for c in layout.casts()] != [c.storage() for c in held.casts()]:
            raise ValueError(f"{self} cannot write into a tensor that holds {held.first}")
        values = src.detach().to(dst.device)
        values = values.float() if isinstance(values, QuantizedTensor) else values
        dst._set_codes(quantize_values(values, layout, self._multiplier(values), self._group()))
        return dst

    def make_empty(
        self,
        shape: Sequence[int],
        *,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str | int | None = None,
        requires_grad: bool = False,
    ) -> QuantizedTensor:
        """A quantized tensor of zeros, for `update_quantized` to fill."""
        check_float("the quantized tensor", dtype_name(dtype))
        device = resolve_device(device)
        fnuz = device_capabilities(device)._fnuz
        layout = _layout(self._pair, self.rowwise_usage, self.columnwise_usage, fnuz)
        made = QuantizedTensor._blank(layout, shape, dtype, device)
        made.requires_grad = requires_grad
        return self._adopt(made)


class Float8Quantizer(Quantizer):
    """FP8 under the caller's multiplier, `scale`. The tensor's amax is written to `amax`."""

    def __init__(
        self,
        scale: Tensor,
        amax: Tensor,
        fp8_dtype: DType,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
    ) -> None:
        for name, given in ("scale", scale), ("amax", amax):
            if not isinstance(given, Tensor) or given.numel() != 1 or given.dtype != torch.float32:
                raise ValueError(f"{name} must be a float32 tensor of one element; got {given!r}")
        cast = Cast(_format("fp8_dtype", fp8_dtype, _FP8), scale="delayed")
        super().__init__(cast, rowwise=rowwise, columnwise=columnwise)
        self.scale, self.amax, self.dtype = scale, amax, fp8_dtype

    def _multiplier(self, tensor: Tensor) -> Tensor:
        """As in delayed scaling, only finite values count towards the amax."""
        sizes = tensor.detach().abs().nan_to_num_(0.0, 0.0)
        self.amax.copy_(sizes.amax() if sizes.numel() else sizes.sum())
        return self.scale.detach().to(tensor.device)

    def _adopt(self, made: QuantizedTensor) -> QuantizedTensor:
        if not is_tracing():
            made._multiplier = self._multiplier
        return made


class Float8CurrentScalingQuantizer(Quantizer):
    """FP8 with one scale, from the tensor's own amax. It serves any `device`.

    `with_amax_reduction` takes the amax over `amax_reduction_group`, by default the world.
    """

    def __init__(
        self,
        fp8_dtype: DType,
        device: torch.device | str | int | None = None,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
        force_pow_2_scales: bool = False,
        amax_epsilon: float = 0.0,
        with_amax_reduction: bool = False,
        amax_reduction_group: Any = None,
    ) -> None:
        self._reduce_over(with_amax_reduction, amax_reduction_group)
        check_flag("force_pow_2_scales", force_pow_2_scales)
        rule = "pow2" if force_pow_2_scales else "float32"
        cast = Cast(_format("fp8_dtype", fp8_dtype, _FP8), (0, 0), rule, amax_epsilon)
        super().__init__(cast, rowwise=rowwise, columnwise=columnwise)
        self.dtype = fp8_dtype


class Float8BlockQuantizer(Quantizer):
    """FP8 in blocks of 128 values, or of 128 x 128 with `block_scaling_dim=2`."""

    def __init__(
        self,
        fp8_dtype: DType,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
        amax_epsilon: float = 0.0,
        force_pow_2_scales: bool = True,
        block_scaling_dim: int = 2,
    ) -> None:
        check_flag("force_pow_2_scales", force_pow_2_scales)
        check_choice("block_scaling_dim", block_scaling_dim, (1, 2))
        block = 128 if block_scaling_dim == 2 else 1, 128
        rule = "pow2" if force_pow_2_scales else "float32"
        cast = Cast(_format("fp8_dtype", fp8_dtype, _FP8), block, rule, amax_epsilon)
        super().__init__(cast, rowwise=rowwise, columnwise=columnwise)
        self.dtype = fp8_dtype


class MXFP8Quantizer(Quantizer):
    """FP8 in blocks of 32 values, or of 32 x 32, with power-of-two scales."""

    def __init__(
        self,
        fp8_dtype: DType,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
        with_2d_quantization: bool = False,
    ) -> None:
        check_flag("with_2d_quantization", with_2d_quantization)
        block = 32 if with_2d_quantization else 1, 32
        cast = Cast(_format("fp8_dtype", fp8_dtype, _FP8), block, "mx_round_up")
        super().__init__(cast, rowwise=rowwise, columnwise=columnwise)
        self.dtype = fp8_dtype


class NVFP4Quantizer(Quantizer):
    """FP4 in blocks of 16 values, or of 16 x 16.

    `with_rht` gives the columnwise copy a Hadamard transform. Its amax is taken afterwards, so it
    needs `with_post_rht_amax=True`.
    """

    def __init__(
        self,
        fp4_dtype: DType = DType.kFloat4E2M1,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
        with_rht: bool = False,
        with_post_rht_amax: bool = False,
        with_2d_quantization: bool = False,
        stochastic_rounding: bool = False,
        with_random_sign_mask: bool = True,
        with_amax_reduction: bool = False,
        amax_reduction_group: Any = None,
    ) -> None:
        self._reduce_over(with_amax_reduction, amax_reduction_group)
        check_flag("with_rht", with_rht)
        check_flag("with_2d_quantization", with_2d_quantization)
        check_flag("with_random_sign_mask", with_random_sign_mask)
        if with_rht:
            check_choice("with with_rht=True, with_post_rht_amax", with_post_rht_amax, (True,))
        element = _format("fp4_dtype", fp4_dtype, (DType.kFloat4E2M1,))
        block = 16 if with_2d_quantization else 1, 16
        cast = Cast(element, block, "nvfp4", stochastic=stochastic_rounding)
        hadamard = ("signed" if with_random_sign_mask else "plain") if with_rht else None
        turned = replace(cast, hadamard=hadamard)
        super().__init__(cast, turned, rowwise=rowwise, columnwise=columnwise)
        self.dtype = fp4_dtype
