"""The operations that have no parameters and no kernels of their own."""

from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from narrowcast.torch import _context, _functional
from narrowcast.torch._autocast import active_key
from narrowcast.torch._host import device_capabilities
from narrowcast.torch._layer_host import refuse_second_derivative
from narrowcast.torch._tracing import is_tracing
from narrowcast.torch.ops._builtin import Affine, Builtin
from narrowcast.torch.ops.op import OperationContext
from narrowcast.torch.tensor._tensor import QuantizedTensor, plain, quantize
from narrowcast_core.checks import check_flag
from narrowcast_core.layout import Layout


class Identity(Affine):
    """Returns its input."""

    def _forward(self, x: Tensor, *extras: Any) -> Tensor:
        return x

    def _backward(self, ctx: OperationContext, g: Tensor, *more: Tensor) -> Sequence[Any]:
        return (g,)


class ConstantScale(Affine):
    """Multiplies by a number."""

    def __init__(self, scale: float) -> None:
        super().__init__()
        if not isinstance(scale, Real):
            raise TypeError(f"scale must be a number; got {scale!r}")
        self.scale: float = scale

    def extra_repr(self) -> str:
        return str(self.scale)

    def _forward(self, x: Tensor, *extras: Any) -> Tensor:
        return plain(x) * self.scale

    def _backward(self, ctx: OperationContext, g: Tensor, *more: Tensor) -> Sequence[Any]:
        return (g * self.scale,)


class AddExtraInput(Affine):
    """Adds its extra input. With `in_place` the sum has that tensor's dtype, but new memory."""

    num_extra_inputs = 1

    def __init__(self, *, in_place: bool = False) -> None:
        super().__init__()
        check_flag("in_place", in_place)
        self._in_place = in_place

    def _forward(self, x: Tensor, *extras: Any) -> Tensor:
        if not isinstance(other := extras[0], Tensor):
            raise TypeError(f"AddExtraInput adds a tensor; got {type(other).__name__}")
        total = plain(x) + plain(other)
        return total.to(other.dtype) if self._in_place else total

    def _saving(self, ctx: OperationContext, x: Tensor, *extras: Any) -> Tensor:
        ctx._input = x.shape, x.dtype
        return self._forward(x, *extras)

    def _backward(self, ctx: OperationContext, g: Tensor, *more: Tensor) -> Sequence[Any]:
        shape, dtype = vars(ctx).get("_input", (g.shape, g.dtype))
        return g.sum_to_size(shape).to(dtype), g


class MakeExtraOutput(Affine):
    """Also returns its input, as an extra output. `in_place` is a hint."""

    num_extra_outputs = 1

    def __init__(self, *, in_place: bool = False) -> None:
        super().__init__()
        check_flag("in_place", in_place)

    def _forward(self, x: Tensor, *extras: Any) -> tuple[Tensor, Tensor]:
        return x, x

    def _backward(self, ctx: OperationContext, g: Tensor, *more: Tensor) -> Sequence[Any]:
        return (g + more[0],)


class Reshape(Builtin):
    """As `torch.reshape`."""

    def __init__(self, shape: Iterable[int]) -> None:
        super().__init__()
        self._shape = tuple(shape)

    def extra_repr(self) -> str:
        return str(self._shape)

    def _forward(self, x: Tensor, *extras: Any) -> Tensor:
        return x.reshape(self._shape)

    def _saving(self, ctx: OperationContext, x: Tensor, *extras: Any) -> Tensor:
        ctx.input_shape = x.shape
        return self._forward(x)

    def _backward(self, ctx: OperationContext, g: Tensor, *more: Tensor) -> Sequence[Any]:
        return (g.reshape(ctx.input_shape),)


class Dropout(Builtin):
    """As `torch.nn.Dropout`."""

    def __init__(self, p: float) -> None:
        super().__init__()
        if not isinstance(p, Real) or not 0 <= float(p) <= 1:
            raise ValueError(f"p must be a probability, from 0 to 1; got {p!r}")
        self.dropout_probability: float = float(p)

    def extra_repr(self) -> str:
        return f"p={self.dropout_probability}"

    def _forward(self, x: Tensor, *extras: Any) -> Tensor:
        return torch.nn.functional.dropout(plain(x), self.dropout_probability, self.training)

    def _saving(self, ctx: OperationContext, x: Tensor, *extras: Any) -> Tensor:
        factors = self._forward(torch.ones_like(x := plain(x)))
        ctx.save_for_backward(factors)
        return x * factors

    def _backward(self, ctx: OperationContext, g: Tensor, *more: Tensor) -> Sequence[Any]:
        if not ctx.saved_tensors:
            raise RuntimeError("a forward fusion must save the factors that Dropout multiplied by")
        return (g * ctx.saved_tensors[0],)


def _rounded(key: str, g: Tensor) -> Tensor:
    """The values that the gradient has once a product's backward has quantized it."""
    plan = device_capabilities(g.device).admit(_context.SETTINGS[key])
    if plan.dgrad is None:
        return g
    return quantize(g, Layout(plan.dgrad.lhs.standalone())).dequantize()


class _RoundGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, key: str) -> Tensor:
        ctx.key = key
        return x.detach()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None]:
        refuse_second_derivative()
        return _rounded(ctx.key, g), None


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _round_gradient(x: Tensor, key: str) -> Tensor:
    return _RoundGradient.apply(x, key)  # type: ignore[no-any-return, no-untyped-call]


class Quantize(Affine):
    """Inside `autocast`, gives a `QuantizedTensor` that a later product takes as it is.

    With `backward`, it rounds the gradient to the recipe's format.
    """

    _narrowcast_name = ""
    """Under a recipe that goes by name, it follows the default."""

    def __init__(self, forward: bool = True, backward: bool = False) -> None:
        super().__init__()
        check_flag("forward", forward)
        check_flag("backward", backward)
        self._passes = forward, backward

    def _product_names(self) -> dict[str, str]:
        return {"": ""}

    def _key(self) -> str | None:
        if (key := active_key()) is None:
            return None
        if not is_tracing():
            _context.remember()  # For a checkpoint that holds no product.
        return _functional.keys_of(self, key)[0]  # type: ignore[arg-type]

    def _forward(self, x: Tensor, *extras: Any) -> Tensor:
        (forward, backward), key = self._passes, self._key()
        y = alias = _round_gradient(x, key) if key and backward and x.requires_grad else x
        if key and forward and not isinstance(x, QuantizedTensor):
            y = _functional.quantized_output(self, y)  # type: ignore[arg-type]
        # Autograd would not see an edit of the alias reach the input.
        return y.clone() if y is alias and y is not x else y

    def _backward(self, ctx: OperationContext, g: Tensor, *more: Tensor) -> Sequence[Any]:
        key = self._key()
        return (_rounded(key, g) if key and self._passes[1] else g,)
