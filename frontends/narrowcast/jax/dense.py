"""The linear layer as a function."""

import math
from collections.abc import Sequence
from typing import Any

from narrowcast.jax import _arrange, _linear, _partition, _state
from narrowcast.jax._operands import as_floats, as_operands, check_bias, check_set, constrained
from narrowcast.jax._quantized import explicit_spec, is_quantized
from narrowcast.jax.quantize import QuantizerSet, noop_quantizer_set
from narrowcast_core.host import Array

__all__ = ["dense"]


def _order(name: str, x: Array, contracted: int | Sequence[int]) -> tuple[list[int], list[int]]:
    """The axes that are kept, and those that are summed."""
    axes = [contracted] if isinstance(contracted, int) else list(contracted)
    summed = [axis % x.ndim for axis in axes if -x.ndim <= axis < x.ndim]
    if len(set(summed)) != len(axes):
        raise ValueError(f"cannot sum {name}, of shape {x.shape}, over axes {contracted}")
    return [axis for axis in range(x.ndim) if axis not in summed], summed


def dense(
    x: Array,
    kernel: Array,
    bias: Array = None,
    contracting_dims: tuple[Sequence[int], Sequence[int]] = ((1,), (0,)),
    *,
    input_axes: tuple[str | None, ...] | None = None,
    kernel_axes: tuple[str | None, ...] | None = None,
    quantizer_set: QuantizerSet = noop_quantizer_set,
    sr_rng: Array = None,
) -> Array:
    """`tensordot(x, kernel, contracting_dims) + bias`, in the dtype of `x`.

    It ignores `autocast`, and quantizes only as `quantizer_set` says. Either operand may be
    quantized already, and its codes are then used as they are.

    Args:
        input_axes, kernel_axes: logical axis names, applied as sharding constraints.
        quantizer_set: from `QuantizerFactory.create_set`. Its gradient is its next value.
        sr_rng: a random key for stochastic rounding. Without one, the seed is a hash of `x`.
    """
    check_set(quantizer_set)
    (x, kernel), (bias,) = as_operands(x=x, kernel=kernel), as_floats(bias=bias)
    x_kept, x_summed = _order("x", x, contracting_dims[0])
    w_kept, w_summed = _order("kernel", kernel, contracting_dims[1])
    summed = [x.shape[axis] for axis in x_summed]
    if summed != [kernel.shape[axis] for axis in w_summed]:
        raise ValueError(
            f"x of shape {x.shape} and kernel of shape {kernel.shape} must agree on "
            f"contracting_dims={contracting_dims}"
        )
    batch, features = [x.shape[axis] for axis in x_kept], [kernel.shape[axis] for axis in w_kept]
    check_bias(bias, tuple(features))
    x, kernel = constrained(x, input_axes), constrained(kernel, kernel_axes)

    def product(x: Array, w: Array, bias: Array, state: Any, rng: Array) -> Array:
        x = _arrange.matrix(x, x_kept, x_summed, transposed=False)
        w = _arrange.matrix(w, w_summed, w_kept, transposed=True)
        bias = None if bias is None else bias.reshape(math.prod(features))
        if quantizer_set._setting or is_quantized(x) or is_quantized(w):
            y = _linear.linear(quantizer_set._setting, x, w, bias, state, rng)
        else:
            y = x @ w.astype(x.dtype)
            y = y if bias is None else y + bias.astype(x.dtype)[None]
        return y.reshape(batch + features)

    out = _partition.product_spec(explicit_spec(x), x_kept, explicit_spec(kernel), w_kept)
    arguments = x, kernel, bias, _state.shared(quantizer_set._state), sr_rng
    return _partition.automatically(product, arguments, out)
