"""The quantized tensor, as users see it."""

from __future__ import annotations

import copy
import textwrap
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from narrowcast.torch import _gathered
from narrowcast.torch._callers import caller
from narrowcast.torch._checks import check_tensors
from narrowcast.torch._host import dtype_name
from narrowcast.torch._layer_host import is_real, own
from narrowcast.torch.tensor import _ddp, _dispatch
from narrowcast.torch.tensor._storage import ARRAYS, KINDS, Initial, Storage, quantize_values
from narrowcast_core.cast import Cast
from narrowcast_core.checks import UnsupportedError
from narrowcast_core.collectives import Group
from narrowcast_core.host import check_float
from narrowcast_core.layout import ABSENT, Layout
from narrowcast_core.quantized import Quantized

OWN_FIELDS = {*ARRAYS, "_layout", "_window", "_initial", "_multiplier", "_place", "_stands_in"}


class _Dequantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Storage, dtype: torch.dtype) -> Tensor:
        return own(x._read(dtype))

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None]:
        return g, None


class _Quantize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, multiplier: Tensor | None, how: tuple[Layout, torch.dtype, Any]
    ) -> Tensor:
        layout, dtype, group = how
        stored = quantize_values(x, layout, multiplier, group)._stored
        return QuantizedTensor._make(layout, stored, dtype, x.shape)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None, None]:
        return g, None, None


def quantize(
    x: Tensor,
    layout: Layout,
    multiplier: Tensor | None = None,
    dtype: torch.dtype | None = None,
    group: Group | None = None,
) -> QuantizedTensor:
    """The gradient passes straight through."""
    if isinstance(x, QuantizedTensor):
        x, dtype = x.dequantize(dtype=torch.float32), dtype or x.dtype
    return _Quantize.apply(x, multiplier, (layout, dtype or x.dtype, group))  # type: ignore[no-any-return, no-untyped-call]


class QuantizedTensor(Storage):
    """A tensor that is held as codes and scales. Its shape and dtype are the unquantized one's.

    A quantizer makes one, and so does `QuantizedTensor(narrowcast.quantize(x, cast))`.
    """

    @staticmethod
    def __new__(cls: Any, quantized: Quantized) -> Any:
        if not isinstance(quantized, Quantized) or not isinstance(quantized._stored[0], Tensor):
            raise TypeError(
                "QuantizedTensor takes what narrowcast.quantize gives for a torch tensor; "
                f"got {type(quantized).__name__}. A Quantizer makes one from a tensor"
            )
        return cls._wrap(quantized)

    def __init__(self, quantized: Quantized) -> None:
        pass

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _dispatch.run(func, args, kwargs or {})

    # torch.distributed.checkpoint looks up each part of a state dict's key as an attribute.
    header = second_codes = second_scales = second_tensor_scale = None

    @property
    def cast(self) -> Cast:
        """How its first copy was quantized."""
        return self._unwrap().cast

    def _first(self) -> Quantized:
        q = self._unwrap()
        _gathered.supply(q._stored[:3], product=False)
        return q

    def codes(self) -> Tensor:
        """uint8 `[rows, cols]`, one code an element, as `narrowcast.Quantized` gives them."""
        return self._first().codes()  # type: ignore[no-any-return]

    def scales(self) -> Tensor:
        """float32 `[block rows, block columns]`: what each block's values are multiplied by."""
        return self._first().scales()  # type: ignore[no-any-return]

    def tensor_scale(self) -> Tensor | None:
        """float32 `[1]` for NVFP4, which is not folded into `scales`; None otherwise."""
        return self._first().tensor_scale()  # type: ignore[no-any-return]

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """Its values, as a plain tensor. The gradient passes straight through."""
        dtype = self.dtype if dtype is None else dtype
        check_float("the dequantized tensor", dtype_name(dtype))
        return _Dequantize.apply(self, dtype)  # type: ignore[no-any-return, no-untyped-call]

    def quantize_(self, tensor: Tensor) -> Self:
        """Takes the values of `tensor`, in place. Autograd does not see it."""
        if not isinstance(tensor, Tensor) or tensor.shape != self.shape:
            found = tuple(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
            raise ValueError(f"expected a tensor of shape {tuple(self.shape)}; got {found}")
        with torch.no_grad():
            return self.copy_(tensor)  # type: ignore[return-value]

    def update_usage(
        self, rowwise_usage: bool | None = None, columnwise_usage: bool | None = None
    ) -> None:
        """Drops the copy for the forward product, or for the backward ones. None changes nothing.

        Where the blocks are square one copy serves both, and stays.
        """
        layout, arrays = self._layout, self._arrays()
        first, second = (rowwise_usage, columnwise_usage)[:: -1 if layout.transposed else 1]
        has_second = bool(layout.second) or layout.first.mirrors
        if second and not has_second:
            raise UnsupportedError(
                "this tensor lacks that copy, which must come from the original values; "
                "quantize those again with rowwise=True and columnwise=True"
            )
        wants_second = has_second if second is None else second
        if first is not None and not first:
            if not wants_second:
                raise ValueError("a quantized tensor must keep its rowwise or its columnwise copy")
            if layout.second:
                self._hold(Layout(layout.second, None, not layout.transposed), arrays[3:] + ABSENT)
        elif not wants_second:
            self._hold(Layout(layout.first, None, layout.transposed), arrays[:3] + ABSENT)

    def detach(self) -> Tensor:
        if call := caller("torch.distributed.tensor", "distribute_tensor"):
            from narrowcast.torch.distributed import _handover

            return _handover.to_distribute(self, call)
        return super().detach()

    def new_zeros(self, *size: Any, **options: Any) -> Tensor:
        if call := caller("torch.distributed.fsdp._fully_shard", "_init_sharded_param"):
            from narrowcast.torch.distributed import _handover

            return _handover.to_fsdp(self, call["self"], *size)
        return super().new_zeros(*size, **options)

    def float(self) -> Tensor:
        return self.dequantize(torch.float32)

    def bfloat16(self) -> Tensor:
        return self.dequantize(torch.bfloat16)

    def half(self) -> Tensor:
        return self.dequantize(torch.float16)

    def tolist(self) -> Any:
        return self._read(self.dtype).tolist()

    def __format__(self, spec: str) -> str:
        return format(self._read(self.dtype), spec) if self.dim() == 0 else super().__format__(spec)  # type: ignore[no-untyped-call]

    def numpy(self, *, force: bool = False) -> Any:
        return self.dequantize().numpy(force=force)

    def __dlpack__(self, *arguments: Any, **options: Any) -> Any:
        raise BufferError("a quantized tensor has no memory of its dtype; export dequantize()")

    def share_memory_(self) -> Self:
        self._map(Tensor.share_memory_)
        return self

    def is_shared(self) -> bool:
        return bool(self._arrays()[0].is_shared())

    def _set_data(self, value: Tensor) -> None:
        """It stays quantized. A plain tensor's values are quantized as its own were."""
        check_tensors(data=value)
        if caller(_ddp.ZERO, "_build_param_buckets"):
            raise UnsupportedError(
                "a quantized weight cannot be a view of a bucket; "
                "give ZeroRedundancyOptimizer parameters_as_bucket_view=False"
            )
        if not isinstance(value, QuantizedTensor):
            if self._place:
                self.quantize_(value)
                return
            value = quantize(value.detach(), self._layout)
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self.__class__ = type(value)
        self._hold(value._layout, value._arrays())
        self._window, self._place = value._window, value._place
        self._initial = value._initial or (self._initial and Initial())

    data = property(Tensor.data.__get__, _set_data)  # type: ignore[attr-defined]

    def _kept_initial(self) -> Initial:
        if self._initial is None:
            raise AttributeError("this tensor was made without preserve_high_precision_init_val")
        return self._initial

    @property
    def get_high_precision_init_val(self) -> Callable[[], Tensor | None]:
        """What it was initialised with, on the CPU; None once cleared or written to."""
        initial = self._kept_initial()
        return lambda: initial.values

    @property
    def clear_high_precision_init_val(self) -> Callable[[], None]:
        """Frees what `get_high_precision_init_val` gives."""
        initial = self._kept_initial()
        return lambda: setattr(initial, "values", None)

    def _attributes(self) -> dict[str, Any]:
        """What others have hung on it."""
        return {name: value for name, value in vars(self).items() if name not in OWN_FIELDS}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        if not self.is_leaf:
            raise RuntimeError("only a tensor that has no grad_fn can be deep-copied; detach it")
        _gathered.supply(self._arrays(), product=False)
        made = self._with(copy.deepcopy(self._arrays(), memo))
        made.requires_grad = self.requires_grad
        memo[id(self)] = made
        made._initial, made.grad = copy.deepcopy((self._initial, self.grad), memo)
        vars(made).update(copy.deepcopy(self._attributes(), memo))
        return made

    def __reduce_ex__(self, protocol: Any) -> Any:
        from narrowcast.torch.tensor import _pickling

        _gathered.supply(self._arrays(), product=False)
        return _pickling.reduce(self)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        """Its values, as a plain tensor prints them."""
        name, layout = type(self).__name__, self._layout
        shown = f"size={tuple(self.shape)}, dtype={self.dtype}, device={self.device}"
        if is_real(self._arrays()[0]) and not self._stands_in:  # That would take a collective.
            shown = textwrap.indent(repr(self._read(self.dtype)), " " * (len(name) + 1)).lstrip()
        cast = layout.first.transposed() if layout.transposed else layout.first
        notes = [f"format={cast.format!r}, block={cast.block}, scale={cast.scale!r}"]
        notes += ["copies=2"] * bool(layout.second) + ["requires_grad=True"] * self.requires_grad
        return f"{name}({shown}, {', '.join(notes)})"


KINDS.append((lambda cast: True, QuantizedTensor))


def plain(x: Tensor) -> Tensor:
    """A quantized tensor's values, or any other tensor itself."""
    return x.dequantize() if isinstance(x, QuantizedTensor) else x


def local(x: Tensor) -> Tensor:
    """This rank's part of a DTensor, or any other tensor itself."""
    return getattr(x, "_local_tensor", x)


def is_quantized(x: Any) -> bool:
    """Or a DTensor of such."""
    return isinstance(local(x), QuantizedTensor)


def is_known(x: Tensor) -> bool:
    """Whether it is plain or ours, and not a sharded tensor or another library's."""
    return type(x) in (Tensor, torch.nn.Parameter) or isinstance(x, QuantizedTensor)
